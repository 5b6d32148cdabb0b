"""The cases of ops.py: each op's operands, and how PyTorch computes it."""

import math
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

Tensors = dict[str, torch.Tensor]

LAYOUTS = ("plain", "channels-last")
MEMBERS = 64
TOLERANCE = 1e-4  # Of a result's largest value.


def numbered(prefix: str, tensors: Sequence[torch.Tensor]) -> Tensors:
    return {f"{prefix}{i}": tensor for i, tensor in enumerate(tensors)}


@dataclass
class Case:
    name: str
    size: str
    ways: list[str]  # The names in time_op.cc of Sluice's op, then of any general path for the same work.
    operands: list[torch.Tensor]
    function: Callable[..., Sequence[torch.Tensor]]
    layout: str = "plain"  # Of the first operand.
    backward: bool = True

    def prepare(self, device: str, path: Path) -> Callable[[], Sequence[torch.Tensor]]:
        """Writes the inputs for Sluice, and returns a step that gives the results, then the gradients."""
        x = [operand.detach().to(device) for operand in self.operands]
        if self.layout == "channels-last":
            x[0] = x[0].movedim(1, -1).contiguous().movedim(-1, 1)
        # On both sides, a result's gradient has the layout that the op gave the result.
        dy = [torch.randn_like(y) for y in self.function(*x)] if self.backward else []
        tensors = numbered("x", x) | numbered("dy", dy)
        save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, path)
        for operand in x:
            operand.requires_grad_(self.backward)

        def step() -> Sequence[torch.Tensor]:
            with torch.inference_mode(not self.backward):
                y = self.function(*x)
            results = [*y, *torch.autograd.grad(y, x, dy)] if self.backward else y
            if device == "cuda":
                torch.cuda.synchronize()
            return results

        return step

    def check(self, results: Sequence[torch.Tensor], path: Path) -> None:
        """Exits unless the file that Sluice wrote has these results."""
        outputs = len(results) - (len(self.operands) if self.backward else 0)
        ours = load_file(path)
        for name, tensor in (numbered("y", results[:outputs]) | numbered("dx", results[outputs:])).items():
            expected = tensor.detach().cpu()
            error = float((ours[name] - expected).abs().max() / expected.abs().max())
            if ours[name].shape != expected.shape or not error <= TOLERANCE:
                sys.exit(f"{self.name} of {self.size}: {name} is off PyTorch's by {error:.2g} of its scale")


def warp(shape: list[int]) -> torch.Tensor:
    """A grid that turns and scales each image a little, and so also reads some padding."""
    axes = len(shape) - 2
    theta = torch.eye(axes, axes + 1) + 0.15 * torch.randn(shape[0], axes, axes + 1)
    sides = torch.tensor(shape[:1:-1])
    pixels = ((functional.affine_grid(theta, shape, align_corners=False) + 1) * sides - 1) / 2
    # The grid's gradient jumps at whole pixels, where rounding alone would decide the comparison.
    pixels = pixels.floor() + (pixels - pixels.floor()).clamp(0.01, 0.99)
    return (2 * pixels + 1) / sides - 1


def sample(mode: str, x: torch.Tensor, grid: torch.Tensor) -> list[torch.Tensor]:
    return [functional.grid_sample(x, grid, mode=mode, align_corners=False)]


def grid_sample() -> Iterator[Case]:
    torch.manual_seed(0)
    for mode, shape in (
        ("bilinear", [32, 3, 64, 64]),
        ("bilinear", [4, 3, 256, 256]),
        ("bilinear", [8, 64, 56, 56]),
        ("bicubic", [8, 16, 64, 64]),
        ("bilinear", [2, 8, 32, 32, 32]),
    ):
        operands = [torch.randn(shape), warp(shape)]
        for layout in LAYOUTS:
            yield Case(f"grid_sample, {mode}", str(shape), [mode], operands, partial(sample, mode), layout)


def upsample() -> Iterator[Case]:
    def double(x: torch.Tensor) -> list[torch.Tensor]:
        return [functional.interpolate(x, scale_factor=2, mode="nearest")]

    ways = ["upsample", "upsample_general"]
    for shape in ([8, 256, 20, 20], [8, 64, 64, 64], [1, 32, 128, 128]):
        for layout in LAYOUTS:
            yield Case("2x nearest upsampling", str(shape), ways, [torch.randn(shape)], double, layout)


def squared_relu() -> Iterator[Case]:
    for shape in ([128, 1024], [512, 3072], [2048, 3072]):
        yield Case(
            "squared ReLU", str(shape), ["squared_relu"], [torch.randn(shape)], lambda x: [x.relu().square()]
        )


def multiply_each(*x: torch.Tensor) -> list[torch.Tensor]:
    return list(map(torch.addmm, x[2 * MEMBERS :], x[:MEMBERS], x[MEMBERS : 2 * MEMBERS]))


def grouped_matmul() -> Iterator[Case]:
    draw = random.Random(0)
    for low, high in ((4, 32), (16, 64), (32, 128)):
        sizes = [[draw.randint(low, high) for _ in range(3)] for _ in range(MEMBERS)]
        operands = [torch.randn(m, k) for m, k, _ in sizes]
        operands += [torch.randn(k, n) / math.sqrt(k) for _, k, n in sizes]
        operands += [torch.randn(n) for _, _, n in sizes]
        for backward in (False, True):
            name = f"{MEMBERS} matmuls with bias{'' if backward else ', forward'}"
            size = f"M, K, N from {low} to {high}"
            yield Case(name, size, ["grouped_matmul"], operands, multiply_each, backward=backward)


CASES = {cases.__name__: cases for cases in (grid_sample, upsample, squared_relu, grouped_matmul)}
