"""Times the training step of models that Sluice knows only from their .onnx files."""

import argparse

import families
from harness import PEERS_CACHE, Headline, exported_job
from train_step import OURS, Work, contenders, describe_precision, print_speeds, sluice_step, speedups
from turns import describe, take_turns

DEFAULTS = {
    "models": list(families.BATCHES),
    "exports": PEERS_CACHE / "onnx",
    "batch": None,
    "modes": ["fused", "channels_last"],
    "precision": "f32",
    "steps": 3,
    "rounds": 2,
}


def commands_for(work: Work, args: argparse.Namespace) -> dict[str, list[str]]:
    job = exported_job(work.model, work.batch, args.exports / "training", "--train")
    return contenders(work, {OURS: sluice_step(work, job, args.steps, args)}, args.steps, args, "--adamw")


def run(args: argparse.Namespace) -> list[Headline]:
    results = take_turns("imported", {work: commands_for(work, args) for work in families.chosen(args)}, args)
    print(
        f"Training step of imported models, AdamW, {describe_precision(args)}: "
        f"the median of {args.steps} steps.\n{describe(results)}"
    )
    print_speeds(results, "Model", str, decimals=1)
    ratios = {work: speedups(runs)["vs fastest mode"].median() for work, runs in results.items()}
    return families.headlines("Training imported models", "PyTorch's fastest mode", ratios, 2.5, 1.8)
