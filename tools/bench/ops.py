"""Times single ops in Sluice and in PyTorch, and checks that both compute the same values.

Sluice's side is time_op.cc. PyTorch's runs in this process, and is imported only then, so that the other
parts measure with no copy of it in memory.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from harness import Report, measure, median_step_ms, print_table, program, threads_per_rank
from turns import Contender, Results, describe, take_turns

if TYPE_CHECKING:
    from pytorch_ops import Case

# With the speed that each should have, relative to PyTorch's.
FAMILIES = {"grid_sample": 1.5, "upsample": 1.5, "squared_relu": 1.5, "grouped_matmul": 2.0}
DEFAULTS = {"only": list(FAMILIES), "rounds": 3, "milliseconds": 120}

FEWEST_STEPS = 5  # As in time_op.cc.
SPIN_SECONDS = 0.25  # PyTorch's idle threads keep their cores for up to 0.2 s.


def contenders(case: "Case", folder: Path, peer: Report, args: argparse.Namespace) -> dict[str, Contender]:
    """PyTorch, and each of the case's ways in Sluice."""
    inputs, outputs = folder / "inputs.safetensors", folder / "outputs.safetensors"
    step = case.prepare(args.device, inputs)
    unchecked = set(case.ways)

    def theirs() -> Report:
        return {"step_ms": median_step_ms(step, FEWEST_STEPS, args.milliseconds), **peer}

    def ours(way: str) -> Report:
        time.sleep(SPIN_SECONDS)
        setting = (args.device, threads_per_rank(), args.milliseconds / 1e3)
        command = program("time_op", way, case.layout, *setting, inputs)
        if way not in unchecked:
            return measure(command)
        report = measure([*command, str(outputs)])
        case.check(step(), outputs)
        unchecked.remove(way)
        return report

    return {"PyTorch": theirs, **{way: partial(ours, way) for way in case.ways}}


def run(args: argparse.Namespace) -> None:
    import pytorch_ops
    import torch
    from pytorch_step import use_device

    peer = {"gpu": use_device(args.device, threads_per_rank()), "torch": torch.__version__}
    results: Results[str] = {}
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for family in args.only:
            for case in pytorch_ops.CASES[family]():
                row = [case.name, case.size, case.layout]
                name = ", ".join(row)
                results |= take_turns("ops", {name: contenders(case, Path(folder), peer, args)}, args)
                theirs, ours, *general = results[name].values()
                row += [ours.step(3), theirs.step(3), ours.speedup(theirs, FAMILIES[family])]
                rows.append([*row, ours.speedup(general[0]) if general else ""])
    print(
        f"Single ops, f32, beside PyTorch eager: the median of {args.milliseconds} ms of runs. "
        "Each is a forward and a backward pass, with the gradients of all operands, unless it says forward.\n"
        f"{describe(results)}"
    )
    print_table(["Op", "Size", "Layout", "Sluice", "PyTorch", "vs PyTorch", "vs our general path"], rows)
