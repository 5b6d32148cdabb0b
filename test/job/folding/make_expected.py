"""Runs convolutions in PyTorch, in f64, and writes expected.safetensors beside this file.

    tools/pytorch test/job/folding/make_expected.py

Each case stores its geometry, its operands, its result, and the gradients of sum(result * dy).
"""

import pathlib

import torch
from safetensors.torch import save_file
from torch.nn import functional

# name: input shape, weight shape, strides, pads before, pads after, dilations, groups
CASES = {
    "conv1d": ((2, 4, 9), (6, 2, 3), [2], [2], [2], [2], 2),
    "conv1d_causal": ((3, 2, 6), (3, 2, 3), [1], [2], [0], [1], 1),
    "conv2d_lopsided": ((2, 2, 5, 6), (3, 2, 3, 2), [2, 1], [0, 3], [1, 1], [1, 2], 1),
    "conv3d": ((2, 4, 5, 3, 4), (2, 2, 3, 2, 2), [2, 1, 2], [3, 0, 1], [1, 1, 0], [2, 1, 1], 2),
    "transposed1d": ((2, 4, 5), (4, 3, 3), [3], [2], [1], [2], 2),
    "transposed2d": ((2, 4, 3, 2), (4, 1, 3, 3), [2, 2], [1, 1], [0, 0], [1, 1], 2),
    "transposed2d_lopsided": ((1, 2, 3, 4), (2, 3, 2, 3), [3, 1], [-1, 3], [2, -2], [1, 2], 1),
    "transposed3d": ((2, 2, 3, 2, 2), (2, 2, 3, 1, 2), [2, 1, 2], [1, 0, 0], [-2, 0, 1], [1, 1, 1], 2),
}


def convolve(name, x, weight, bias):
    strides, before, after, dilations, groups = CASES[name][2:]
    pads = [pad for pair in reversed(list(zip(before, after, strict=True))) for pad in pair]
    options = {"stride": strides, "dilation": dilations, "groups": groups}
    if name.startswith("conv"):
        return getattr(functional, f"conv{len(strides)}d")(functional.pad(x, pads), weight, bias, **options)
    transposed = getattr(functional, f"conv_transpose{len(strides)}d")
    if min(before) >= 0 and all(0 <= b - a < s for b, a, s in zip(before, after, strides, strict=True)):
        extra = [b - a for b, a in zip(before, after, strict=True)]
        return transposed(x, weight, bias, padding=before, output_padding=extra, **options)
    whole = functional.pad(transposed(x, weight, **options), [-pad for pad in pads])
    return whole + bias.reshape(-1, *[1] * len(strides))


def draw(shape):
    return torch.randn(shape).double().requires_grad_()


def main():
    torch.manual_seed(0)
    tensors = {}
    for name, (x_shape, w_shape, *lists, groups) in CASES.items():
        channels = w_shape[0] if name.startswith("conv") else w_shape[1] * groups
        operands = {"x": draw(x_shape), "weight": draw(w_shape), "bias": draw([channels])}
        y = convolve(name, **operands)
        dy = draw(y.shape)
        (y * dy).sum().backward()
        gradients = {f"d{key}": value.grad for key, value in operands.items()}
        for key, value in {**operands, **gradients, "y": y, "dy": dy}.items():
            tensors[f"{name}.{key}"] = value.detach().float().contiguous()
        tensors[f"{name}.geometry"] = torch.tensor([*lists, [groups] * len(lists[0])])
    save_file(tensors, pathlib.Path(__file__).with_name("expected.safetensors"))


if __name__ == "__main__":
    main()
