"""Times the training step of models that Sluice knows only from their .onnx files."""

import argparse

from harness import PEERS_CACHE, exported_job
from train_step import OURS, Work, contenders, describe_precision, print_speeds, sluice_step
from turns import describe, take_turns

DEFAULTS = {
    "models": ["mobilenet_v2", "densenet121"],
    "exports": PEERS_CACHE / "onnx/training",
    "batch": [8],
    "modes": ["eager", "channels_last"],
    "precision": "f32",
    "steps": 3,
    "rounds": 2,
}


def commands_for(work: Work, args: argparse.Namespace) -> dict[str, list[str]]:
    job = exported_job(work.model, args.exports, "--train")
    return contenders(work, {OURS: sluice_step(work, job, args.steps, args)}, args.steps, args)


def run(args: argparse.Namespace) -> None:
    works = [Work(model, batch) for model in args.models for batch in args.batch]
    results = take_turns("imported", {work: commands_for(work, args) for work in works}, args)
    print(
        f"Training step of imported models, 224x224, {describe_precision(args)}: "
        f"the median of {args.steps} steps.\n{describe(results)}"
    )
    print_speeds(results, "Model", str, decimals=1)
