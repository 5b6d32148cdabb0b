"""Times Sluice beside PyTorch and ONNX Runtime, and prints Markdown tables.

The contenders do the same work on the same number of threads, and take turns, so that a busy machine slows
them alike. Run it through tools/bench/run.
"""

import argparse

import gpt2
import inference
import ops
import training

# Each has a `run`, and the DEFAULTS of the options that it takes.
PARTS = {"training": training, "gpt2": gpt2, "inference": inference, "ops": ops}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} must be at least 1")
    return int(text)


def batch_and_length(text: str) -> tuple[int, int]:
    batch, length = text.split("x")
    return positive(batch), positive(length)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="tools/bench/run", description=__doc__, argument_default=argparse.SUPPRESS
    )
    parser.add_argument(
        "parts",
        nargs="*",
        default=["training"],
        help=f"any of {', '.join(PARTS)}, or all; by default training",
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rounds", type=positive, help="turns that each contender gets")
    parser.add_argument("--batch", type=positive, nargs="+", help="training and inference: per rank")
    parser.add_argument("--steps", type=positive, help="all but ops: timed steps in each turn")
    parser.add_argument(
        "--ranks",
        type=positive,
        nargs="+",
        help="training: above 1, PyTorch uses DDP; several give the scaling",
    )
    parser.add_argument("--tokens", type=batch_and_length, nargs="+", help="gpt2: batches, as 4x256")
    parser.add_argument("--only", choices=ops.FAMILIES, nargs="+", help="ops: time just these")
    parser.add_argument("--milliseconds", type=positive, help="ops: the length of a turn")
    given = vars(parser.parse_args())

    names = [name for part in given.pop("parts") for name in (PARTS if part == "all" else [part])]
    if unknown := [name for name in names if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; the parts are {', '.join(PARTS)} and all")
    if unused := set(given).difference(["device"], *(PARTS[name].DEFAULTS for name in names)):
        parser.error(f"--{min(unused)} does not apply to {' or '.join(names)}")
    for name in names:
        PARTS[name].run(argparse.Namespace(**{**PARTS[name].DEFAULTS, **given}))


if __name__ == "__main__":
    main()
