"""Writes a job for ResNet-50 or GPT-2 124M into a folder, with PyTorch's losses in f64 and under autocast.

It has a process of its own, which can be given a deadline and which takes its GPU memory with it.
"""

import argparse
import json
from pathlib import Path

import references
import subjects
import torch
import torchvision
from subjects import STEPS, Keys, Subject
from torch import nn
from torchvision.models.resnet import Bottleneck

# No timed job has these batches, so none inherits kernels that were tuned on a busy GPU.
IMAGES, SEQUENCES = 24, 2

Parts = tuple[nn.Module, Keys, torch.Tensor, torch.Tensor]


def resnet50(quick: bool) -> Parts:
    blocks, side, batch = ([1, 1, 1, 1], 64, 4) if quick else ([3, 4, 6, 3], 224, IMAGES)
    model = torchvision.models.ResNet(Bottleneck, blocks)
    for block in model.modules():
        if isinstance(block, Bottleneck):  # Weak blocks keep rounding errors from growing.
            nn.init.constant_(block.bn3.weight, 0.25)
    keys: Keys = {"resnet": {"depth": 50, "blocks": blocks, "classes": 1000}}
    return model, keys, torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))


def gpt2(quick: bool) -> Parts:
    model, keys = subjects.gpt2_of(*((1, 2, 128, 32, 211) if quick else (12, 12, 768, 1024, 50257)))
    inputs, targets = torch.randint(model.config.vocab_size, (2, SEQUENCES, model.config.n_positions))
    return model, keys, inputs, targets


def main() -> None:
    models = {"ResNet-50": resnet50, "GPT-2 124M": gpt2}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=models)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", required=True)
    parser.add_argument("--quick", action="store_true", help="a few layers, on small inputs")
    args = parser.parse_args()
    torch.manual_seed(0)
    model, keys, inputs, targets = models[args.model](args.quick)
    batch = len(inputs)
    # Every step has the same batch, so the loss falls only if the gradients are right.
    inputs, targets = (torch.cat([rows] * STEPS) for rows in (inputs, targets))
    subjects.write_job(args.folder, model, keys, inputs, targets, {"batch": batch})
    subject = Subject(
        model.to(args.device), inputs.to(args.device), targets.to(args.device), args.folder, batch
    )
    losses = {
        name: references.train(subject, adamw=False, groups=1, low=low).losses
        for name, low in (("truth", None), ("autocast", torch.bfloat16))
    }
    (args.folder / "losses.json").write_text(json.dumps(losses))


if __name__ == "__main__":
    main()
