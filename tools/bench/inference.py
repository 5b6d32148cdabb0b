"""Times ResNet-50 inference in Sluice, PyTorch, ONNX Runtime and OpenVINO."""

import argparse

from harness import PEERS_CACHE, ROOT, exported_job, print_table, script, sluice_bench, threads_per_rank
from serving import runtime_steps
from turns import describe, take_turns

DEFAULTS = {"batch": [1, 16], "steps": None, "rounds": 2}

OURS = "Sluice"
IMPORTED = "Sluice, from the .onnx"
EAGER = "PyTorch eager"
# The speed that Sluice should have, relative to each of these.
TARGETS = {"ONNX Runtime": 1.0, EAGER: 1.5}


def steps_for(batch: int, args: argparse.Namespace) -> int:
    return int(args.steps or (max(3, 15 // batch) if args.device == "cpu" else 100))


def commands_for(batch: int, args: argparse.Namespace) -> dict[str, list[str]]:
    """Those whose ratio matters most are neighbours."""
    steps, threads = steps_for(batch, args), threads_per_rank()
    job = exported_job("resnet50", batch, PEERS_CACHE / "onnx/inference")
    settings = {"data.batch": batch, "steps": steps, "device": args.device, "threads": threads}
    built_in = sluice_bench(ROOT / "examples/resnet50.yaml", settings, "--infer")
    options = [f"--device={args.device}", f"--batch={batch}", f"--threads={threads}", f"--steps={steps}"]
    pytorch = script("pytorch_step.py", "--infer", *options)
    return {
        IMPORTED: sluice_bench(job, settings, "--infer"),
        **runtime_steps(job, steps, args.device),
        OURS: built_in,
        EAGER: [*pytorch, "--mode=eager"],
        "PyTorch channels-last": [*pytorch, "--mode=channels_last"],
        "Sluice without folding": [*built_in, "--disable-pass", "fold"],
    }


def run(args: argparse.Namespace) -> None:
    cases = {f"Batch {batch}": commands_for(batch, args) for batch in args.batch}
    results = take_turns("inference", cases, args)
    steps = ", ".join(f"{steps_for(batch, args)} steps at batch {batch}" for batch in args.batch)
    print(
        "ResNet-50 inference, 224x224, f32, from images in host memory to results there: "
        f"the median of {steps}.\n{describe(results)}"
    )
    rows = {OURS: [OURS]}
    for runs in results.values():
        for name, own in runs.items():
            speed = "" if name == OURS else runs[OURS].speedup(own, TARGETS.get(name))
            rows.setdefault(name, [name]).extend([own.step(), speed])
    header = [title for case in results for title in (case, "Sluice's speed")]
    print_table(["", *header], rows.values())
