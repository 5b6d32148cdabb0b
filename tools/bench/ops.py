"""Times single ops in Sluice and in PyTorch, and checks that both compute the same values.

Sluice's side is time_op.cc. PyTorch's runs in this process, and is imported only then, so that the other
parts measure with no copy of it in memory.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

from harness import ROOT, Runs, hardware, measure, median_step_ms, print_table, revision, threads_per_rank

if TYPE_CHECKING:
    from pytorch_ops import Case

# With the speed that each should have, relative to PyTorch's.
FAMILIES = {"grid_sample": 1.5, "upsample": 1.5, "squared_relu": 1.5, "grouped_matmul": 2.0}
DEFAULTS = {"only": list(FAMILIES), "rounds": 3, "milliseconds": 120}

FEWEST_STEPS = 5  # As in time_op.cc.
SPIN_SECONDS = 0.25  # PyTorch's idle threads keep their cores for up to 0.2 s.


def compare(case: "Case", folder: Path, args: argparse.Namespace) -> tuple[Runs, list[Runs]]:
    """PyTorch's runs, and those of each of the case's ways in Sluice."""
    inputs, outputs = folder / "inputs.safetensors", folder / "outputs.safetensors"
    step = case.prepare(args.device, inputs)
    theirs, ours = Runs(), [Runs() for _ in case.ways]
    for turn in range(args.rounds):
        theirs.reports.append({"step_ms": median_step_ms(step, FEWEST_STEPS, args.milliseconds)})
        for way, runs in zip(case.ways, ours, strict=True):
            time.sleep(SPIN_SECONDS)
            command = [str(ROOT / "sluice"), "launch", "--", "//tools/bench:time_op", way, case.layout]
            command += [args.device, str(threads_per_rank()), str(args.milliseconds / 1e3), str(inputs)]
            runs.reports.append(measure([*command, str(outputs)] if turn == 0 else command))
            if turn == 0:
                case.check(step(), outputs)
    return theirs, ours


def run(args: argparse.Namespace) -> None:
    import pytorch_ops
    import torch
    from pytorch_step import use_device

    gpu = use_device(args.device, threads_per_rank())
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for family in args.only:
            for case in pytorch_ops.CASES[family]():
                theirs, (ours, *general) = compare(case, Path(folder), args)
                row = [case.name, case.size, case.layout, ours.step(3), theirs.step(3)]
                row += [ours.speedup(theirs, FAMILIES[family]), ours.speedup(general[0]) if general else ""]
                print(", ".join(filter(None, row)), file=sys.stderr)
                rows.append(row)
    print(
        f"Single ops, f32, on {hardware(gpu)}. Threads: {threads_per_rank()}. "
        f"Sluice {revision()}; PyTorch {torch.__version__}, eager.\n"
        "Each is a forward and a backward pass, with the gradients of all operands, unless it says forward. "
        f"Times are ms: the median of {args.milliseconds} ms of runs, "
        f"then the median (and range) of {args.rounds} rounds.\n"
    )
    print_table(["Op", "Size", "Layout", "Sluice", "PyTorch", "vs PyTorch", "vs our general path"], rows)
