"""Times the ops that only move memory beside a plain copy, and prints a line of JSON for each.

An op's bytes are those of its operands and results, each counted once. Its values are checked against
PyTorch's. The tensors should be far larger than the caches, and than what a launch's delay could move.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from harness import measure, median_step_ms, threads_per_rank
from ops import FEWEST_STEPS
from pytorch_ops import LAYOUTS, Case
from pytorch_step import use_device

IMAGE = (64, 16, 16)


def copy_gb_per_s(args: argparse.Namespace) -> float:
    source = torch.randn(args.elements, device=args.device)
    copy = torch.empty_like(source)

    def step() -> None:
        copy.copy_(source)
        if args.device == "cuda":
            torch.cuda.synchronize()

    return float(2 * source.nbytes / median_step_ms(step, FEWEST_STEPS, args.milliseconds) / 1e6)


def cases(elements: int) -> Iterator[tuple[Case, int]]:
    """Each with the bytes that it moves. The largest tensor of each has that many elements."""

    def double(x: torch.Tensor) -> list[torch.Tensor]:
        return [torch.nn.functional.interpolate(x, scale_factor=2, mode="nearest")]

    def square(x: torch.Tensor) -> list[torch.Tensor]:
        return [x.relu().square()]

    values = torch.randn(elements)
    images = values[: elements // 4].view(-1, *IMAGE)
    for backward in (False, True):
        passes = "forward and backward" if backward else "forward"
        for layout in LAYOUTS:
            name = f"2x upsampling, {layout}, {passes}"
            case = Case(name, str(list(images.shape)), ["upsample"], [images], double, layout, backward)
            yield case, (10 if backward else 5) * images.nbytes
        case = Case(
            f"Squared ReLU, {passes}", str(elements), ["squared_relu"], [values], square, backward=backward
        )
        yield case, (5 if backward else 2) * values.nbytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("time_op", help="the built //tools/bench:time_op")
    parser.add_argument("--device", choices=("cpu", "cuda"), required=True)
    parser.add_argument("--elements", type=int, default=1 << 27, help="a multiple of 65536")
    parser.add_argument("--milliseconds", type=int, default=200)
    args = parser.parse_args()
    use_device(args.device, threads_per_rank())
    copy = copy_gb_per_s(args)
    with tempfile.TemporaryDirectory() as folder:
        inputs, outputs = Path(folder, "inputs.safetensors"), Path(folder, "outputs.safetensors")
        for case, moved in cases(args.elements):
            step = case.prepare(args.device, inputs)
            words = [case.ways[0], case.layout, args.device, threads_per_rank(), args.milliseconds / 1e3]
            step_ms = measure([args.time_op, *map(str, [*words, inputs, outputs])])["step_ms"]
            case.check(step(), outputs)
            print(json.dumps({"op": case.name, "gb_per_s": moved / step_ms / 1e6, "copy_gb_per_s": copy}))


if __name__ == "__main__":
    main()
