"""Times PyTorch's DataLoader with Swin's training transforms, and prints the result as `sluice bench` does.

They are a bicubic random resized crop to 224, a flip, RandAugment, ImageNet's normalisation and random
erasing with noise, in shuffled batches of 32.
"""

import argparse
import json
import multiprocessing
import os
import time
from pathlib import Path

import PIL
import timm.data
import torch
import torchvision

BATCH = 32
WARM_UP_BATCHES = 4  # As many as two workers load ahead.


def processor_seconds() -> float:
    """Of this process and its workers, which `getrusage` counts only once they have ended."""
    ticks = 0
    for worker in multiprocessing.active_children():
        user, system = Path(f"/proc/{worker.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        ticks += int(user) + int(system)
    return time.process_time() + ticks / os.sysconf("SC_CLK_TCK")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--workers", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    args = parser.parse_args()

    transform = timm.data.create_transform(
        224,
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="bicubic",
        re_prob=0.25,
        re_mode="pixel",
    )
    images = torchvision.datasets.ImageFolder(args.folder, transform)
    sampler = torch.utils.data.RandomSampler(images, num_samples=BATCH * (WARM_UP_BATCHES + args.steps))
    batches = iter(torch.utils.data.DataLoader(images, BATCH, sampler=sampler, num_workers=args.workers))
    for _ in range(WARM_UP_BATCHES):
        next(batches)
    busy = processor_seconds()
    start = time.perf_counter()
    for _ in range(args.steps):
        next(batches)
    seconds = {"step_ms": time.perf_counter() - start, "step_cpu_ms": processor_seconds() - busy}
    report = {name: 1e3 * total / args.steps for name, total in seconds.items()}
    report["busy_cores"] = report["step_cpu_ms"] / report["step_ms"]
    print(
        json.dumps(
            {**report, "torch": torch.__version__, "timm": timm.__version__, "pillow": PIL.__version__}
        )
    )


if __name__ == "__main__":
    main()
