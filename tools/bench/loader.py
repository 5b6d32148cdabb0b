"""Times the image loader with Swin's training transforms, in Sluice and in PyTorch."""

import argparse
import json
import sys
from pathlib import Path

from harness import (
    HERE,
    PEERS_CACHE,
    WARM_UP_STEPS,
    Report,
    measure,
    output_of,
    print_rows,
    script,
    sluice_bench,
)
from turns import Contender, describe, take_turns

DEFAULTS = {"photos": None, "threads": [1, 2], "steps": 40, "rounds": 5}
TARGET = 2.5


def default_photos() -> Path:
    folder = PEERS_CACHE / "photos"
    if not folder.exists():
        print(f"making photographs in {folder}", file=sys.stderr)
        unfinished = folder.with_suffix(".part")
        output_of(script("make_photos.py", unfinished))
        unfinished.rename(folder)
    return folder


def contenders(photos: Path, threads: int, args: argparse.Namespace) -> dict[str, Contender]:
    settings = {"data.train.image_folder.path": json.dumps(str(photos)), "data.threads": threads}

    def ours() -> Report:
        job = HERE / "loader.yaml"
        report = measure(sluice_bench(job, {**settings, "steps": args.steps}, "--data-only"))
        busy = report["total_cpu_ms"]
        return report | {
            "step_cpu_ms": busy / (WARM_UP_STEPS + args.steps),
            "busy_cores": busy / report["total_ms"],
        }

    theirs = script("pytorch_loader.py", photos, f"--workers={threads}", f"--steps={args.steps}")
    return {"Sluice": ours, "PyTorch": theirs}


def run(args: argparse.Namespace) -> None:
    if args.device != "cpu":
        sys.exit("the loader is timed on the CPU alone; leave out --device")
    photos = args.photos or default_photos()
    cases = {f"threads {threads}": contenders(photos, threads, args) for threads in args.threads}
    results = take_turns("loader", cases, args)
    print(
        f"A batch of 32 images with Swin's training transforms: the mean of {args.steps} batches.\n"
        f"{describe(results)}"
        "Processor time is per batch, over all threads and processes; Sluice's is of its whole run.\n"
    )
    rows = []
    for case, runs in results.items():
        row = {"Threads or workers": case.split()[-1], **{name: own.step() for name, own in runs.items()}}
        row["vs PyTorch"] = runs["Sluice"].speedup(runs["PyTorch"], TARGET)
        for name, own in runs.items():
            busy, cores = own.median("step_cpu_ms"), own.median("busy_cores")
            row[f"{name}'s processor time"] = f"{busy:.1f}, on {cores:.2f} cores"
        rows.append(row)
    print_rows(rows)
