"""Times ResNet-50 inference in Sluice, PyTorch and ONNX Runtime, each measurement in a process of its own."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from harness import ROOT, Runs, hardware, measure, print_table, revision, sluice_bench, threads_per_rank

DEFAULTS = {"batch": [1, 16], "steps": None, "rounds": 2}

OURS = "Sluice"
IMPORTED = "Sluice, from the .onnx"
ONNX_RUNTIME = "ONNX Runtime"
EAGER = "PyTorch eager"
# The speed that Sluice should have, relative to each of these.
TARGETS = {ONNX_RUNTIME: 1.0, EAGER: 1.5}

ONNX_STEP = [str(ROOT / "tools/pytorch"), "--onnx", "-B", str(ROOT / "tools/bench/onnx_step.py")]


def steps_for(batch: int, args: argparse.Namespace) -> int:
    return int(args.steps or (max(3, 15 // batch) if args.device == "cpu" else 100))


def export(folder: Path) -> Path:
    """Writes the model as an .onnx file, and beside it a job that runs that."""
    model = folder / "resnet50.onnx"
    measure([*ONNX_STEP, str(model), "export"])
    model.with_suffix(".yaml").write_text(
        f"model: {{onnx: {{path: {json.dumps(str(model))}}}}}\n"
        "data: {train: {synthetic: {shape: [3, 224, 224]}}}\n"
    )
    return model


def commands_for(batch: int, model: Path, args: argparse.Namespace) -> dict[str, list[str]]:
    """Those whose ratio matters most are neighbours."""
    steps, threads = steps_for(batch, args), threads_per_rank()
    settings = {"data.batch": batch, "steps": steps, "device": args.device, "threads": threads}
    built_in = sluice_bench(ROOT / "examples/resnet50.yaml", settings, "--infer")
    options = [f"--device={args.device}", f"--batch={batch}", f"--threads={threads}", f"--steps={steps}"]
    pytorch = [sys.executable, "-B", str(ROOT / "tools/bench/pytorch_step.py"), "--infer", *options]
    return {
        IMPORTED: sluice_bench(model.with_suffix(".yaml"), settings, "--infer"),
        ONNX_RUNTIME: [*ONNX_STEP, str(model), "time", *options],
        OURS: built_in,
        EAGER: [*pytorch, "--mode=eager"],
        "PyTorch channels-last": [*pytorch, "--mode=channels_last"],
        "Sluice without folding": [*built_in, "--disable-pass", "fold"],
    }


def run(args: argparse.Namespace) -> None:
    results: dict[int, dict[str, Runs]] = {batch: {OURS: Runs()} for batch in args.batch}
    with tempfile.TemporaryDirectory() as folder:
        model = export(Path(folder))
        for _ in range(args.rounds):
            for batch, runs in results.items():
                for name, command in commands_for(batch, model, args).items():
                    report = measure(command)
                    runs.setdefault(name, Runs()).reports.append(report)
                    print(f"batch {batch}, {name}: {report['step_ms']:.1f} ms", file=sys.stderr)

    first = results[args.batch[0]]
    pytorch, onnx = first[EAGER].reports[0], first[ONNX_RUNTIME].reports[0]
    steps = ", ".join(f"{steps_for(batch, args)} steps at batch {batch}" for batch in results)
    print(
        f"ResNet-50 inference, 224x224, f32, on {hardware(pytorch['gpu'])}. Threads: {threads_per_rank()}. "
        f"Sluice {revision()}; PyTorch {pytorch['torch']}; ONNX Runtime {onnx['onnxruntime']}.\n"
        "A step goes from images in host memory to results there. "
        f"Times are ms: the median of {steps}, then the median (and range) of {args.rounds} rounds.\n"
    )
    rows = {name: [name] for name in first}
    for runs in results.values():
        for name, own in runs.items():
            rows[name] += [own.step(), "" if name == OURS else runs[OURS].speedup(own, TARGETS.get(name))]
    header = [title for batch in results for title in (f"Batch {batch}", "Sluice's speed")]
    print_table(["", *header], rows.values())
