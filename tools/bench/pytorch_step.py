"""Times a step of a model in PyTorch, and prints the result as `sluice bench` does.

A training step is forward, cross-entropy, backward and SGD with momentum or AdamW, on a random batch that is
already on the device. Under torchrun it uses DistributedDataParallel. An inference step takes images from
host memory and leaves its results there, as Sluice's predictor does.
"""

import argparse
import json
import os
import resource
import shutil
import sys
from collections import deque
from collections.abc import Callable

import torch
import torch.distributed as dist
from harness import PEERS_CACHE, ROOT, Report, median_step_ms, output_of
from pytorch_models import build
from train_step import MODES


def use_device(name: str, threads: int) -> str | None:
    """Returns the GPU's name, if it is one."""
    torch.set_num_threads(threads)
    if name == "cpu":
        return None
    if not torch.cuda.is_available():
        sys.exit("this PyTorch sees no GPU; set SLUICE_PYTHON to a Python whose PyTorch does")
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    torch.backends.cudnn.benchmark = True
    # Sluice's f32 is true f32, and PyTorch's convolutions default to TF32.
    torch.backends.cudnn.allow_tf32 = False
    return str(torch.cuda.get_device_name())


def make_pacer(device: str) -> Callable[[], None]:
    """To end each step with. On a GPU the host then stays a step ahead, as Sluice's does."""
    ends: deque[torch.cuda.Event] = deque()

    def wait_for_previous_step() -> None:
        if device != "cuda":
            return
        ends.append(torch.cuda.Event())
        ends[-1].record()
        if len(ends) > 1:
            ends.popleft().synchronize()

    return wait_for_previous_step


def time_steps(step: Callable[[], object], steps: int) -> float:
    """With no steps to time, takes one all the same, to fill caches."""
    if steps > 0:
        return median_step_ms(step, steps)
    step()
    return 0


def print_report(step_ms: float, gpu: str | None, **more: object) -> None:
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    report = {"step_ms": step_ms, "peak_rss_mb": peak_mb, "torch": torch.__version__, "gpu": gpu}
    print(json.dumps(report | more))


def set_up_inductor(threads: int) -> None:
    # Its code has the number of threads built in.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(PEERS_CACHE / f"inductor/{threads}_threads")
    if "CXX" not in os.environ and not shutil.which("g++"):
        environment = output_of([str(ROOT / "tools/bazelw"), "--print-env"]).strip()
        os.environ["CXX"] = f"{environment}/bin/x86_64-conda-linux-gnu-g++"


def compiled_graphs() -> Report:
    counts = torch._dynamo.utils.counters["inductor"]
    new, cached = counts["fxgraph_cache_miss"] + counts["fxgraph_cache_bypass"], counts["fxgraph_cache_hit"]
    if new + cached == 0:
        sys.exit("torch.compile compiled nothing, so this would be the time of eager PyTorch")
    return {"graphs_compiled": new, "graphs_from_cache": cached}


def make_step(args: argparse.Namespace) -> Callable[[], object]:
    device = torch.device(args.device)
    classifier = build(args.model)
    inputs, labels = classifier.batch(args.batch)
    model = classifier.module.to(device)
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(inputs.dim())
    if args.mode in ("channels_last", "compile") and layout is not None:
        inputs, model = inputs.contiguous(memory_format=layout), model.to(memory_format=layout)

    def predict() -> object:
        with torch.inference_mode():
            return model(inputs.to(device)).cpu()

    if args.infer:
        model.eval()
        return predict

    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    fused = args.mode != "eager"
    if args.adamw:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=fused)
    else:
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, fused=fused)
    if args.mode == "compile":
        model = torch.compile(model, dynamic=False, mode="reduce-overhead" if device.type == "cuda" else None)
    inputs, labels = inputs.to(device), labels.to(device)

    def loss() -> torch.Tensor:
        return torch.nn.functional.cross_entropy(model(inputs), labels)

    forward = torch.autocast(device.type, torch.bfloat16)(loss) if args.precision == "bf16" else loss
    pace = make_pacer(args.device)

    def train() -> None:
        optimizer.zero_grad()
        forward().backward()
        optimizer.step()
        pace()

    return train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--mode", choices=MODES, required=True)
    parser.add_argument("--device", choices=("cpu", "cuda"), required=True)
    parser.add_argument("--precision", choices=("f32", "bf16"), default="f32")
    parser.add_argument("--infer", action="store_true")
    parser.add_argument("--adamw", action="store_true")
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True, help="0 takes one step, untimed, to fill caches")
    args = parser.parse_args()
    if args.infer and (args.mode == "compile" or args.precision != "f32"):
        parser.error("--infer is in f32, and not compiled")

    gpu = use_device(args.device, args.threads)
    if args.mode == "compile":
        set_up_inductor(args.threads)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    step_ms = time_steps(make_step(args), args.steps)
    if os.environ.get("RANK", "0") == "0":
        print_report(step_ms, gpu, **(compiled_graphs() if args.mode == "compile" else {}))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
