"""Runs `./sluice run` and PyTorch on the same ResNet, weights and batches, and compares every weight.

    tools/pytorch test/job/pytorch/check_command.py --depth 50 --size 224 224 --batch 5 --ranks 2

PyTorch trains in f64, and loads Sluice's result with strict=True. Exits with 1 on a mismatch.
"""

import argparse
import json
import pathlib
import subprocess
import sys
import tempfile

import torch
import torchvision
from safetensors.torch import load_file, save_file

STEPS = 3
SGD = {"lr": 0.002, "momentum": 0.9, "weight_decay": 1e-4}


def run_sluice(args, folder, weights, data):
    save_file(weights, folder / "start.safetensors")
    save_file(data, folder / "data.safetensors")
    job = {
        "model": {"resnet": {"depth": args.depth, "classes": 10}, "weights": "start.safetensors"},
        "data": {"train": {"tensors": {"path": "data.safetensors"}}, "batch": args.batch, "shuffle": False},
        "optimizer": {"sgd": SGD},
        "steps": STEPS,
        "device": args.device,
        "launch": {"nproc_per_node": args.ranks},
        "parallel": {"sync_batch_norm": True},
    }
    (folder / "job.json").write_text(json.dumps(job))
    subprocess.run([args.sluice, "run", folder / "job.json", "--out", folder / "out"], check=True)
    rows = map(json.loads, (folder / "out/metrics.jsonl").read_text().splitlines())
    return [row["loss"] for row in rows], load_file(folder / "out/model.safetensors")


def run_pytorch(model, data):
    optimizer = torch.optim.SGD(model.double().parameters(), **SGD)
    losses = []
    for images, labels in zip(data["input"].chunk(STEPS), data["target"].chunk(STEPS), strict=True):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images.double()), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, {name: value.clone() for name, value in model.state_dict().items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sluice", default=pathlib.Path(__file__).resolve().parents[3] / "sluice")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--depth", type=int, default=18)
    parser.add_argument("--size", type=int, nargs=2, default=[64, 64])
    parser.add_argument("--batch", type=int, default=7)
    parser.add_argument("--ranks", type=int, default=1)
    args = parser.parse_args()

    torch.manual_seed(0)
    model = getattr(torchvision.models, f"resnet{args.depth}")(num_classes=10, zero_init_residual=True)
    start = {name: value.clone() for name, value in model.state_dict().items()}
    count = STEPS * args.batch
    data = {"input": torch.randn(count, 3, *args.size), "target": torch.randint(10, (count,))}
    with tempfile.TemporaryDirectory() as folder:
        losses, weights = run_sluice(args, pathlib.Path(folder), start, data)
    expected_losses, expected = run_pytorch(model, data)
    model.load_state_dict(weights, strict=True)

    loss_error = max(abs(a - b) for a, b in zip(losses, expected_losses, strict=True))
    # Rounding to f32 is no error, even where it is much of a tiny update.
    errors = {
        name: float(
            ((weights[name] - value).double().norm() - 2e-7 * value.double().norm()).clamp(min=0)
            / (value - start[name]).double().norm().clamp(min=1e-30)
        )
        for name, value in expected.items()
    }
    worst = max(errors, key=errors.get)
    print(
        f"losses differ by {loss_error:.1e}; weights by {errors[worst]:.3%} of the update at most, in {worst}"
    )
    sys.exit(0 if loss_error < 1e-3 and errors[worst] < 0.02 else 1)


if __name__ == "__main__":
    main()
