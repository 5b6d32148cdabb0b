"""Times PyTorch's ResNet-50 training step, and prints the result as `sluice bench` does.

A step is forward, cross-entropy, backward and SGD with momentum, in float32, on a random batch that is
already on the device. Under torchrun it uses DistributedDataParallel.
"""

import argparse
import json
import os
import resource
import statistics
import time

import torch
import torch.distributed as dist
import torchvision

WARM_UP_STEPS = 3


def median_step_ms(mode: str, batch: int, device: torch.device, steps: int) -> float:
    layout = torch.contiguous_format if mode == "eager" else torch.channels_last
    model = torchvision.models.resnet50().to(device, memory_format=layout)
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, fused=mode != "eager")
    images = torch.randn(batch, 3, 224, 224, device=device).contiguous(memory_format=layout)
    labels = torch.randint(1000, (batch,), device=device)

    times = []
    for _ in range(WARM_UP_STEPS + steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[WARM_UP_STEPS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", choices=("eager", "channels_last"), required=True)
    parser.add_argument("--device", choices=("cpu", "cuda"), required=True)
    for name in ("--batch", "--threads", "--steps"):
        parser.add_argument(name, type=int, required=True)
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    if args.device == "cuda":
        if not torch.cuda.is_available():
            parser.error("this PyTorch sees no GPU; set SLUICE_PYTHON to a Python whose PyTorch does")
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
        torch.backends.cudnn.benchmark = True
        # Sluice's f32 is true f32, and PyTorch's convolutions default to TF32.
        torch.backends.cudnn.allow_tf32 = False
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    step_ms = median_step_ms(args.mode, args.batch, torch.device(args.device), args.steps)
    if os.environ.get("RANK", "0") == "0":
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        gpu = torch.cuda.get_device_name() if args.device == "cuda" else None
        print(
            json.dumps({"step_ms": step_ms, "peak_rss_mb": peak_mb, "torch": torch.__version__, "gpu": gpu})
        )
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
