"""Times training through the Python package: beside the engine alone, and on LSTMs."""

import argparse

import mlp
from harness import script
from train_step import OURS, Work, contenders, print_speeds
from turns import describe, take_turns

DEFAULTS = {"modes": ["fused"], "precision": "f32", "steps": 9, "rounds": 3}
LSTMS = [
    Work("lstm-32-20", batch=8),
    Work("lstm-256-64", batch=32),
    Work("lstm-650-35", batch=20),
    Work("lstm-512-100", batch=64),
]
PYTHON = "through Python"


def python_step(work: Work, steps: int, args: argparse.Namespace) -> list[str]:
    options = [f"--device={args.device}", f"--batch={work.batch}", f"--steps={steps}"]
    return script("python_step.py", work.model, *options, environment="--sluice")


def run(args: argparse.Namespace) -> None:
    tiny, many = mlp.WORKS[-1], argparse.Namespace(**vars(args) | {"steps": 5000})
    both = {OURS: mlp.commands_for(tiny, many)[OURS], PYTHON: python_step(tiny, many.steps, args)}
    runs = take_turns("package", {tiny: both}, args)[tiny]
    print(
        f"A step of {tiny}, in ms: {runs[OURS].step(4)} in `sluice bench`, "
        f"and {runs[PYTHON].step(4)} {PYTHON}.\n"
    )

    commands = {
        work: contenders(work, {OURS: python_step(work, args.steps, args)}, args.steps, args)
        for work in LSTMS
    }
    results = take_turns("package", commands, args)
    print(
        f"Training step of two LSTM layers, {PYTHON}: the median of {args.steps} steps.\n{describe(results)}"
    )
    print_speeds(results, "Width and steps", str, decimals=2)
