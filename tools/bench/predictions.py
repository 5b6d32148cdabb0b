"""Prints the planner's predicted step times beside measured ones, on 1 and 2 ranks.

It first calibrates, into a folder of its own, so your saved rates stay as they are.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import ROOT, cpu_name, measure, print_table, revision

OPTIMIZER = "optimizer: {sgd: {lr: 1e-3, momentum: 0.9}}\nsteps: 7\n"
# The model, one sample's shape, and the batch.
JOBS = {
    "MLP, 4 layers of 2048": ("mlp: {widths: [2048, 2048, 2048, 2048, 2048]}", [2048], 256),
    "ResNet-18": ("resnet: {depth: 18, classes: 1000}", [3, 224, 224], 8),
    "GPT-2, 4 layers of 512": (
        "gpt2: {layers: 4, heads: 8, width: 512, context: 256, vocab: 8192}",
        [256],
        8,
    ),
}
LAYOUTS = [
    (1, "{}"),
    (1, "{micro_batches: 4, recompute: true}"),
    (2, "{}"),
    (2, "{shard: parameters}"),
    (2, "{tensor: 2}"),
    (2, "{pipeline: 2, micro_batches: 4}"),
]


def compare(sluice: str, job: Path, ranks: int, layout: str, rounds: int) -> list[str]:
    words = [str(job), "--set", f"parallel={layout}"]
    predicted = measure([sluice, "plan", *words, "--json", f"--ranks={ranks}"])["predicted_step_ms"]
    bench = [sluice, "bench", *words, f"--nproc-per-node={ranks}"]
    measured = statistics.median(measure(bench)["step_ms"] for _ in range(rounds))
    return [str(ranks), f"`{layout}`", f"{predicted:.1f}", f"{measured:.1f}", f"{predicted / measured:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3, help="the median is shown")
    parser.add_argument(
        "--sluice", default=str(ROOT / "bazel-bin/tools/cli/sluice"), help="the built command"
    )
    args = parser.parse_args()
    if not os.access(args.sluice, os.X_OK):
        parser.error(f"there is no {args.sluice}; run tools/bazelw build //tools/cli:sluice")

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SLUICE_CACHE"] = folder
        doctor = [args.sluice, "doctor", "--calibrate", "--device", args.device, "--nproc-per-node=2"]
        if subprocess.run(doctor, stdout=sys.stderr, check=False).returncode != 0:
            sys.exit("calibration failed")
        job = Path(folder) / "job.yaml"
        for name, (model, shape, batch) in JOBS.items():
            data = f"data: {{train: {{synthetic: {{shape: {shape}}}}}, batch: {batch}}}"
            job.write_text(f"model: {{{model}}}\n{data}\ndevice: {args.device}\n{OPTIMIZER}")
            for ranks, layout in LAYOUTS:
                rows.append(
                    [f"{name}, batch {batch}", *compare(args.sluice, job, ranks, layout, args.rounds)]
                )
                print(*rows[-1], file=sys.stderr)
    print(f"Sluice {revision()} with device {args.device}, on {cpu_name()}. Times are ms.\n")
    print_table(["Job", "Ranks", "`parallel`", "Predicted", "Measured", "Ratio"], rows)


if __name__ == "__main__":
    main()
