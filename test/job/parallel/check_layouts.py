"""Trains a job on many layouts of real processes, and compares each with one rank.

    tools/pytorch test/job/parallel/check_layouts.py JOB [--set KEY=VALUE]...

The job should use SGD and a batch that 6 divides, and have at least 2 layers. Losses and weights must match
to 1e-4. Exits with 1 on a mismatch.
"""

import argparse
import json
import pathlib
import subprocess
import sys
import tempfile

from safetensors.numpy import load_file

LAYOUTS = [
    (4, {}),
    (2, {"tensor": 2}),
    (3, {"tensor": 3}),
    (2, {"pipeline": 2, "micro_batches": 3}),
    (2, {"shard": "optimizer", "recompute": True}),
    (3, {"shard": "gradients", "micro_batches": 2}),
    (5, {"shard": "parameters"}),
    (6, {"tensor": 3, "shard": "optimizer", "micro_batches": 2}),
    (8, {"tensor": 2, "pipeline": 2, "micro_batches": 2, "shard": "parameters", "recompute": True}),
    (4, {"auto": True, "micro_batches": 1}),
]


def train(args, ranks, layout):
    parallel = json.dumps(layout | {"sync_batch_norm": True})
    with tempfile.TemporaryDirectory() as folder:
        out = pathlib.Path(folder) / "out"
        command = [args.sluice, "run", args.job, "--out", out, f"--nproc-per-node={ranks}"]
        command += [f"--set={setting}" for setting in [*args.set, f"parallel={parallel}"]]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode != 0:
            sys.exit(f"{ranks} ranks, {layout}: {result.stderr}")
        rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
        losses = [row.get("loss", row.get("eval_loss")) for row in rows]
        return losses, load_file(out / "model.safetensors")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--sluice", default=pathlib.Path(__file__).resolve().parents[3] / "sluice")
    args = parser.parse_args()

    # Batch norm works on each micro-batch, so the reference has as many.
    references = {count: train(args, 1, {"micro_batches": count}) for count in (1, 2, 3)}
    failures = 0
    for ranks, layout in LAYOUTS:
        expected_losses, expected = references[layout.get("micro_batches", 1)]
        losses, weights = train(args, ranks, layout)
        loss_error = max(abs(a - b) for a, b in zip(losses, expected_losses, strict=True))
        weight_error = max(abs(weights[name] - value).max() for name, value in expected.items())
        matches = loss_error < 1e-4 and weight_error < 1e-4
        errors = f"losses differ by {loss_error:.1e}, weights by {weight_error:.1e}"
        print(f"{'ok  ' if matches else 'FAIL'} {ranks} ranks, {layout}: {errors}", flush=True)
        failures += not matches
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
