"""Times Sluice beside its peers, and prints Markdown tables.

The contenders do the same work on the same number of threads, and take turns, so that a busy machine slows
them alike. Run it through tools/bench/run. SLUICE_BINARY may name a built bazel-bin/tools/cli/sluice, to use
in place of ./sluice; the targets of tools/bench must then be built too.
"""

import argparse
import sys
import time
from pathlib import Path

import gpt2
import imported
import inference
import language
import layers
import loader
import mlp
import ops
import package
import serving
import tokenizing
import training
from harness import ROOT, Headline, print_table
from train_step import MODES, lacks_instructions

# Each has a `run`, which may return headlines, and the DEFAULTS of the options that it takes.
PARTS = {
    part.__name__: part
    for part in (training, mlp, imported, serving, gpt2, language, loader, inference, ops, layers, package)
}
PARTS["tokenizers"] = tokenizing  # A file of that name would hide Hugging Face's package.
HEADLINES = ["imported", "training", "gpt2", "language", "serving"]
COMMON = {"device": "cpu", "print_only": False}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} must be at least 1")
    return int(text)


def batch_and_length(text: str) -> tuple[int, int]:
    batch, length = text.split("x")
    return positive(batch), positive(length)


def folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text).resolve()


def new_file(text: str) -> Path:
    if Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is a folder")
    return folder(str(Path(text).parent)) / Path(text).name


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tools/bench/run", description=__doc__, argument_default=argparse.SUPPRESS
    )
    add = parser.add_argument
    add(
        "parts",
        nargs="*",
        default=["training"],
        help=f"any of {', '.join(PARTS)}; all; or headlines, for {', '.join(HEADLINES)}. By default training",
    )
    add("--device", choices=("cpu", "cuda"))
    add("--rounds", type=positive, help="turns that each contender gets")
    add("--steps", type=positive, help="all but ops, layers and tokenizers: timed steps in each turn")
    add("--reports", type=new_file, help="the file of raw reports; turns that it has are not taken again")
    add("--print-only", action="store_true", help="measure nothing, and print all the rounds in --reports")
    add("--batch", type=positive, nargs="+", help="training, imported, serving and inference: per rank")
    add(
        "--modes",
        choices=MODES,
        nargs="+",
        help="training, mlp and imported: PyTorch's; only eager is unfused",
    )
    add(
        "--precision",
        choices=("f32", "bf16"),
        help="training, mlp, imported and serving: bf16 is beside autocast",
    )
    add(
        "--ranks",
        type=positive,
        nargs="+",
        help="training: above 1, PyTorch uses DDP; by default 1 2 on a CPU",
    )
    add("--no-floor", action="store_true", help="training: leave out the convolutions alone")
    add("--warm-cache", action="store_true", help="training: only fill torch.compile's cache")
    add("--chart", type=new_file, help="training: also draw the ratios in this SVG file")
    add("--models", nargs="+", help="imported and serving: names from torchvision or timm")
    add("--exports", type=folder, help="imported and serving: where the .onnx files are kept")
    add("--photos", type=folder, help="loader: a folder with a folder of images for each class")
    add("--threads", type=positive, nargs="+", help="loader: Sluice's threads and PyTorch's workers")
    add("--tokens", type=batch_and_length, nargs="+", help="gpt2 and language: batches, as 4x256")
    add("--only", choices=[*ops.FAMILIES, *layers.SIZES], nargs="+", help="ops and layers: time just these")
    add("--milliseconds", type=positive, help="ops and layers: the length of a turn")
    return parser


def main() -> None:
    parser = make_parser()
    given = vars(parser.parse_args())
    everything = [name for name in PARTS if name != "loader" or given.get("device") != "cuda"]
    groups = {"all": everything, "headlines": HEADLINES}
    names = [name for part in given.pop("parts") for name in groups.get(part, [part])]
    if unknown := [name for name in names if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; the parts are {', '.join(PARTS)}, all and headlines")

    def refuse(options: set[str], reason: str) -> None:
        if options:
            parser.error(f"--{min(options).replace('_', '-')} does not apply to {reason}")

    refuse(
        set(given).difference(COMMON, ["reports"], *(PARTS[name].DEFAULTS for name in names)),
        " or ".join(names),
    )
    for name in names:
        if others := set(given.get("only", [])) - set(
            PARTS[name].DEFAULTS.get("only", given.get("only", []))
        ):
            parser.error(f"{name} has no case {min(others)}")
    if "warm_cache" in given:
        refuse(set(given) - {"warm_cache", "batch", "ranks", "device", "precision"}, "--warm-cache")
    if "print_only" in given:
        refuse(set(given) & {"rounds"}, "--print-only")
        if "reports" not in given or not given["reports"].exists():
            parser.error("--print-only needs --reports to name a file that exists")
    if "reports" not in given and "warm_cache" not in given:
        given["reports"] = ROOT / time.strftime("runs/bench/%Y-%m-%d_%H-%M-%S.jsonl")
        print(f"to resume this run or print it again, add --reports {given['reports']}", file=sys.stderr)
    if "precision" in given and lacks_instructions(argparse.Namespace(**(COMMON | given))):
        print(
            "this CPU has no bf16 instructions: both sides will be slow, and there is no floor",
            file=sys.stderr,
        )
    headlines: list[Headline] = []
    for name in names:
        headlines += PARTS[name].run(argparse.Namespace(**(COMMON | PARTS[name].DEFAULTS | given))) or []
    if headlines:
        print_table(["Work", "Peer", "Its time over ours", "Target"], (row.cells() for row in headlines))


if __name__ == "__main__":
    main()
