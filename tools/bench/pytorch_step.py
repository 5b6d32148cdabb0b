"""Times a step of PyTorch's ResNet-50, and prints the result as `sluice bench` does.

A training step is forward, cross-entropy, backward and SGD with momentum, in float32, on a random batch
that is already on the device. Under torchrun it uses DistributedDataParallel. An inference step takes images
from host memory and leaves its results there, as Sluice's predictor does.
"""

import argparse
import json
import os
import resource
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
import torchvision
from harness import median_step_ms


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


def print_report(step_ms: float, gpu: str | None) -> None:
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"step_ms": step_ms, "peak_rss_mb": peak_mb, "torch": torch.__version__, "gpu": gpu}))


def make_step(mode: str, batch: int, device: torch.device, infer: bool) -> Callable[[], object]:
    layout = torch.contiguous_format if mode == "eager" else torch.channels_last
    model = torchvision.models.resnet50().to(device, memory_format=layout)
    images = torch.randn(batch, 3, 224, 224).contiguous(memory_format=layout)

    def predict() -> object:
        with torch.inference_mode():
            return model(images.to(device)).cpu()

    if infer:
        model.eval()
        return predict

    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, fused=mode != "eager")
    images = images.to(device)
    labels = torch.randint(1000, (batch,), device=device)

    def train() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        if device.type == "cuda":
            torch.cuda.synchronize()

    return train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", choices=("eager", "channels_last"), required=True)
    parser.add_argument("--device", choices=("cpu", "cuda"), required=True)
    parser.add_argument("--infer", action="store_true")
    for name in ("--batch", "--threads", "--steps"):
        parser.add_argument(name, type=int, required=True)
    args = parser.parse_args()

    gpu = use_device(args.device, args.threads)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    step_ms = median_step_ms(
        make_step(args.mode, args.batch, torch.device(args.device), args.infer), args.steps
    )
    if os.environ.get("RANK", "0") == "0":
        print_report(step_ms, gpu)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
