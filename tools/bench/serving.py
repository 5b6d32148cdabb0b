"""Times the inference of imported models in Sluice, ONNX Runtime and OpenVINO."""

import argparse
from pathlib import Path

import families
from harness import (
    PEERS_CACHE,
    Headline,
    Ratio,
    exported_job,
    print_rows,
    script,
    sluice_bench,
    threads_per_rank,
)
from train_step import OURS
from turns import describe, take_turns

DEFAULTS = {
    "models": list(families.BATCHES),
    "exports": PEERS_CACHE / "onnx",
    "batch": None,
    "precision": "f32",
    "steps": 7,
    "rounds": 2,
}
RUNTIMES = {"ONNX Runtime": "onnxruntime", "OpenVINO": "openvino"}


def runtime_steps(job: Path, steps: int, device: str, precision: str = "f32") -> dict[str, list[str]]:
    """Those runtimes that have the device and the precision."""
    options = [
        f"--device={device}",
        f"--precision={precision}",
        f"--threads={threads_per_rank()}",
        f"--steps={steps}",
    ]
    able = {"onnxruntime": precision == "f32", "openvino": device == "cpu"}
    return {
        title: script("runtime_step.py", name, job.with_suffix(".onnx"), *options)
        for title, name in RUNTIMES.items()
        if able[name]
    }


def run(args: argparse.Namespace) -> list[Headline]:
    if (args.device, args.precision) == ("cuda", "bf16"):
        raise SystemExit("serving has no peer in bf16 on a GPU")
    settings = {"steps": args.steps, "device": args.device, "precision": args.precision}
    cases = {}
    for work in families.chosen(args):
        job = exported_job(work.model, work.batch, args.exports / "inference")
        cases[work] = {OURS: sluice_bench(job, settings, "--infer")}
        cases[work] |= runtime_steps(job, args.steps, args.device, args.precision)
    results = take_turns("serving", cases, args)
    print(
        f"Inference of imported models, {args.precision}: the median of {args.steps} steps.\n"
        f"{describe(results)}"
    )
    rows, ratios = [], {}
    for work, runs in results.items():
        least = min((own.over(runs[OURS]) for name, own in runs.items() if name != OURS), key=Ratio.median)
        ratios[work] = least.median()
        rows.append(
            {
                "Model": str(work),
                **{name: own.step() for name, own in runs.items()},
                "vs the faster": str(least),
            }
        )
    print_rows(rows)
    if args.precision == "bf16":
        return families.headlines("Inference in bf16", "OpenVINO", ratios, 1.2, 1.2)
    return families.headlines(
        "Inference of imported models", "The faster of ONNX Runtime and OpenVINO", ratios, 1.6, 1.2
    )
