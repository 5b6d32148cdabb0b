"""Writes the inputs of sampling_test.cc, and PyTorch's results in f64, to expected.safetensors beside it.

tools/pytorch test/job/sampling/make_expected.py
"""

import itertools
import pathlib

import torch
from safetensors.torch import save_file
from torch.nn import functional

torch.manual_seed(1)
tensors = {}


def draw(name, *shape, reach=1.0):
    tensors[name] = (torch.rand(shape) * 2 - 1) * reach
    return tensors[name].double().requires_grad_()


def record(name, result, weights, **inputs):
    """The result, and the gradients of its dot product with the weights."""
    tensors[f"{name}.y"] = result.detach().float().contiguous()
    gradients = torch.autograd.grad(result, list(inputs.values()), weights)
    for key, gradient in zip(inputs, gradients, strict=True):
        tensors[f"{name}.{key}"] = gradient.float().contiguous()


for rank, image, points in ((4, (2, 5), (3, 4)), (5, (3, 2, 4), (2, 1, 4))):
    x = draw(f"{rank}.x", 2, 2, *image)
    grid = draw(f"{rank}.grid", 2, *points, rank - 2, reach=1.3)
    # A few points are several reflections away, and one is on a corner, where the padding has a kink.
    for stored in (tensors[f"{rank}.grid"], grid.data):
        stored[1, 0] *= 4
        stored.view(-1)[:2] = torch.tensor([-1.0, 1.0])
    dy = draw(f"{rank}.dy", 2, 2, *points)
    modes = ("bilinear", "nearest", "bicubic") if rank == 4 else ("bilinear", "nearest")
    for mode, padding, aligned in itertools.product(modes, ("zeros", "border", "reflection"), (False, True)):
        y = functional.grid_sample(x, grid, mode, padding, aligned)
        record(f"{rank}.{mode}.{padding}.{aligned:d}", y, dy, x=x, grid=grid)

    theta = draw(f"{rank}.theta", 2, rank - 2, rank - 1)
    dgrid = draw(f"{rank}.dgrid", *grid.shape)
    for aligned in (False, True):
        record(
            f"{rank}.affine.{aligned:d}", functional.affine_grid(theta, dy.shape, aligned), dgrid, theta=theta
        )

save_file(tensors, pathlib.Path(__file__).with_name("expected.safetensors"))
