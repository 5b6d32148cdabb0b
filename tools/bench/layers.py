"""Times a training step of single layers, losses and optimizers, in Sluice and in PyTorch.

Sluice's side is time_layer.cc. The loss is the mean square of the layer's result, and SGD updates its
input too.
"""

import argparse
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from harness import Report, measure, median_step_ms, print_table, program, threads_per_rank
from ops import FEWEST_STEPS, SPIN_SECONDS
from turns import Contender, Results, describe, take_turns

if TYPE_CHECKING:
    import torch

Sizes = tuple[int, ...]

IMAGES: list[Sizes] = [(4, 32, 14, 14), (16, 64, 56, 56)]
SEQUENCES: list[Sizes] = [(4, 16, 32), (32, 100, 256)]
MASKS: list[Sizes] = [(2, 3, 32, 32), (8, 21, 128, 128)]
MATRICES: list[Sizes] = [(64, 64), (768, 3072)]
SIZES: dict[str, list[Sizes]] = {
    **dict.fromkeys(["silu", "group_norm", "avg_pool", "bilinear", "drop_path", "uniform", "normal"], IMAGES),
    **dict.fromkeys(["lstm", "gru"], SEQUENCES),
    "embedding": [(50_000, 16), (1_000_000, 64)],
    **dict.fromkeys(["l1", "huber", "bce", "weighted_cross_entropy", "dice"], MASKS),
    **dict.fromkeys(["soft_cross_entropy", "adam", "rmsprop", "lamb", "muon"], MATRICES),
}
DEFAULTS = {"only": list(SIZES), "rounds": 3, "milliseconds": 120}


def pytorch_step(name: str, x: "torch.Tensor") -> Callable[[], None]:
    import timm.optim
    import torch
    from torch import nn
    from torch.nn import functional

    def dice(x: torch.Tensor) -> torch.Tensor:
        guess = x.softmax(1)
        truth = torch.zeros_like(x).scatter_(1, x.detach().argmax(1, keepdim=True), 1)
        return (1 - (2 * (guess * truth).sum((2, 3)) + 1) / ((guess + truth).sum((2, 3)) + 1)).mean()

    width = x.shape[-1]
    makers: dict[str, Callable[[], nn.Module]] = {
        "silu": nn.SiLU,
        "group_norm": lambda: nn.GroupNorm(8, x.shape[1]),
        "avg_pool": lambda: nn.AvgPool2d(2),
        "bilinear": lambda: nn.Upsample(scale_factor=2, mode="bilinear"),
        "drop_path": lambda: timm.layers.DropPath(0.1),
        "lstm": lambda: nn.LSTM(width, width, batch_first=True),
        "gru": lambda: nn.GRU(width, width, batch_first=True),
    }
    module = makers.get(name, nn.Identity)().to(x.device)
    weights = torch.full(x.shape[1:2], 2.0, device=x.device)
    functions: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "uniform": lambda x: x + torch.rand_like(x),
        "normal": lambda x: x + torch.randn_like(x),
        "lstm": lambda x: module(x)[0],
        "gru": lambda x: module(x)[0],
        "embedding": lambda x: functional.embedding(
            torch.randint(len(x), (1024,), device=x.device), x, sparse=True
        ),
        "l1": lambda x: functional.l1_loss(x, x.detach() * 0.5),
        "huber": lambda x: functional.huber_loss(x, x.detach() * 0.5),
        "bce": lambda x: functional.binary_cross_entropy_with_logits(x, x.detach() * 0.5),
        "soft_cross_entropy": lambda x: functional.cross_entropy(x, x.detach() * 0.5),
        "weighted_cross_entropy": lambda x: functional.cross_entropy(x, x.detach().argmax(1), weights),
        "dice": dice,
    }
    optimizers: dict[str, Callable[[], torch.optim.Optimizer]] = {
        "embedding": lambda: torch.optim.SGD([x]),
        "adam": lambda: torch.optim.Adam([x], fused=True),
        "rmsprop": lambda: torch.optim.RMSprop([x]),
        "lamb": lambda: timm.optim.Lamb([x]),
        "muon": lambda: torch.optim.Muon([x]),
    }
    optimizer = optimizers.get(name, lambda: torch.optim.SGD([x, *module.parameters()], fused=True))()

    def step() -> None:
        optimizer.zero_grad()
        y = functions.get(name, module)(x)
        loss = (y * y).mean()
        loss.backward()
        optimizer.step()
        loss.item()

    return step


def contenders(name: str, sizes: Sizes, peer: Report, args: argparse.Namespace) -> dict[str, Contender]:
    import torch

    def theirs(layout: torch.memory_format) -> Contender:
        step = pytorch_step(
            name, torch.rand(sizes, device=args.device).to(memory_format=layout).requires_grad_()
        )
        return lambda: {"step_ms": median_step_ms(step, FEWEST_STEPS, args.milliseconds), **peer}

    def ours() -> Report:
        time.sleep(SPIN_SECONDS)
        return measure(
            program("time_layer", name, args.device, threads_per_rank(), args.milliseconds, *sizes)
        )

    both = {"Sluice": ours, "PyTorch": theirs(torch.contiguous_format)}
    return both | ({"channels-last": theirs(torch.channels_last)} if len(sizes) == 4 else {})


def run(args: argparse.Namespace) -> None:
    import torch
    from pytorch_step import use_device

    peer = {"gpu": use_device(args.device, threads_per_rank()), "torch": torch.__version__}
    results: Results[str] = {}
    rows = []
    for name in args.only:
        for sizes in SIZES[name]:
            size = "x".join(map(str, sizes))
            results |= take_turns("layers", {f"{name}, {size}": contenders(name, sizes, peer, args)}, args)
            ours, *theirs = results[f"{name}, {size}"].values()
            fastest = min(theirs, key=lambda runs: runs.median())
            rows.append([name, size, ours.step(3), fastest.step(3), ours.speedup(fastest, 1)])
    print("A training step of one layer or optimizer, f32, beside PyTorch eager in its faster layout.")
    print(describe(results))
    print_table(["Layer", "Size", "Sluice", "PyTorch", "vs PyTorch"], rows)
