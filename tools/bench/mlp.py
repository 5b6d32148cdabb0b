"""Times the training step of MLPs so small that little but overhead counts."""

import argparse

from harness import HERE
from train_step import OURS, Work, contenders, describe_precision, print_speeds, sluice_step
from turns import describe, take_turns

DEFAULTS = {"modes": ["eager", "fused", "compile"], "precision": "f32", "steps": 5000, "rounds": 3}
WORKS = [Work("mlp-784-128-10", batch=32), Work("mlp-32-32-32-10", batch=8)]


def commands_for(work: Work, args: argparse.Namespace) -> dict[str, list[str]]:
    widths = f"model.mlp.widths=[{', '.join(work.model.split('-')[1:])}]"
    ours = sluice_step(work, HERE / "mlp.yaml", args.steps, args, "--set", widths)
    return contenders(work, {OURS: ours}, args.steps, args)


def run(args: argparse.Namespace) -> None:
    results = take_turns("mlp", {work: commands_for(work, args) for work in WORKS}, args)
    print(f"Training step of small MLPs, {describe_precision(args)}: the median of {args.steps} steps.")
    print(describe(results))
    print_speeds(results, "Model", str, decimals=4)
