"""What the parts that time a training step share: the contenders, and the table of their speeds.

Each measurement has a process of its own, so that its peak memory is its own.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness import Ratio, Runs, cpu_has_bf16, print_rows, script, sluice_bench, threads_per_rank
from turns import Results

OURS = "Sluice"
MODES = {
    "eager": "PyTorch eager",
    "fused": "PyTorch, fused optimizer",
    "channels_last": "PyTorch channels-last",
    "compile": "torch.compile",
}


@dataclass(frozen=True)
class Work:
    model: str  # As pytorch_models.py names it.
    batch: int  # Per rank.
    ranks: int = 1

    def __str__(self) -> str:
        return f"{self.model}, batch {self.batch}" + (f" on {self.ranks} ranks" if self.ranks > 1 else "")


def sluice_step(work: Work, job: Path, steps: int, args: argparse.Namespace, *options: str) -> list[str]:
    batch = work.batch * work.ranks
    settings = {"data.batch": batch, "steps": steps, "device": args.device, "precision": args.precision}
    return sluice_bench(job, settings, f"--nproc-per-node={work.ranks}", *options)


def pytorch_step(work: Work, mode: str, steps: int, args: argparse.Namespace, *more: str) -> list[str]:
    options = {"model": work.model, "mode": mode, "device": args.device, "precision": args.precision}
    options |= {"batch": work.batch, "threads": threads_per_rank(work.ranks), "steps": steps}
    command = script("pytorch_step.py", *(f"--{name}={value}" for name, value in options.items()), *more)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    return (
        [*torchrun, f"--nproc-per-node={work.ranks}", "--no-python", *command] if work.ranks > 1 else command
    )


def contenders(
    work: Work, ours: dict[str, list[str]], steps: int, args: argparse.Namespace, *more: str
) -> dict[str, list[str]]:
    """Ours go among PyTorch's modes, to be near all of them in time."""
    first, *others = ((mode, pytorch_step(work, mode, steps, args, *more)) for mode in args.modes)
    return dict([first, *ours.items(), *others])


def lacks_instructions(args: argparse.Namespace) -> bool:
    return args.precision == "bf16" and args.device == "cpu" and not cpu_has_bf16()


def describe_precision(args: argparse.Namespace) -> str:
    caveat = "; this CPU has no bf16 instructions, so both sides emulate them" * lacks_instructions(args)
    return "f32" if args.precision == "f32" else f"bf16 (autocast in PyTorch{caveat})"


def speedups(runs: dict[str, Runs]) -> dict[str, Ratio]:
    """PyTorch's time over ours. The fastest mode is chosen for the case, and not anew in each round."""
    by_mode = {mode: runs[mode].over(runs[OURS]) for mode in MODES if mode in runs}
    ratios = {"vs eager": by_mode["eager"]} if "eager" in by_mode else {}
    return ratios | {"vs fastest mode": min(by_mode.values(), key=Ratio.median)}


def mean_speedups(results: Results[Work]) -> dict[str, float]:
    ratios = [speedups(runs) for runs in results.values()]
    return {title: statistics.geometric_mean(row[title].median() for row in ratios) for title in ratios[0]}


def print_speeds(results: Results[Work], heading: str, label: Callable[[Work], str], decimals: int) -> None:
    rows = []
    for work, runs in results.items():
        row = {heading: label(work), OURS: runs[OURS].step(decimals)}
        row |= {title: runs[mode].step(decimals) for mode, title in MODES.items() if mode in runs}
        rows.append(row | {title: str(ratio) for title, ratio in speedups(runs).items()})
    means = {title: f"{mean:.2f}x" for title, mean in mean_speedups(results).items()}
    print_rows([*rows, {heading: "Geometric mean", **means}])
