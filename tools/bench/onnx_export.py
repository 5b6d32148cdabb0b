"""Exports a model to an .onnx file, and writes beside it a job that runs that on synthetic data."""

import argparse
import json
from pathlib import Path

import torch
from pytorch_models import build

TRAINING_FORM = {"do_constant_folding": False, "training": torch.onnx.TrainingMode.TRAINING}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("job", type=Path)
    parser.add_argument("--train", action="store_true", help="keep batch norm and dropout")
    args = parser.parse_args()

    model, sample, _ = build(args.model)
    path = args.job.with_suffix(".onnx")
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        model.train(args.train),
        (torch.randn(2, *sample),),
        path,
        dynamo=False,
        input_names=["input"],
        output_names=["output"],
        dynamic_axes={"input": {0: "batch"}, "output": {0: "batch"}},
        **(TRAINING_FORM if args.train else {}),
    )
    # Last, so that a job stands for a finished export.
    args.job.write_text(
        f"model: {{onnx: {{path: {json.dumps(path.name)}}}}}\n"
        f"data: {{train: {{synthetic: {{shape: {list(sample)}}}}}, batch: 8}}\n"
        "optimizer: {sgd: {lr: 1e-3, momentum: 0.9}}\n"
        "steps: 10\n"
    )


if __name__ == "__main__":
    main()
