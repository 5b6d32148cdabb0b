"""Exports a model to an .onnx file, and writes beside it a job that runs that on a random batch."""

import argparse
import json
from pathlib import Path

import onnx
import torch
from pytorch_models import build
from safetensors.torch import save_file

TRAINING_FORM = {"do_constant_folding": False, "training": torch.onnx.TrainingMode.PRESERVE}


def model_keys(model: torch.nn.Module, path: Path) -> dict[str, object]:
    """The file does not say which of its tensors are parameters, so the job does."""
    nodes = onnx.load(path).graph.node
    statistics = {name for node in nodes if node.op_type == "BatchNormalization" for name in node.input[3:]}
    used = {name for node in nodes for name in node.input} - statistics
    return {
        "onnx": {"path": path.name, "train": [name for name, _ in model.named_parameters() if name in used]},
        "freeze": [name for name, _ in model.named_buffers() if name in used],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("job", type=Path)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--train", action="store_true", help="keep batch norm and dropout")
    args = parser.parse_args()

    model = build(args.model)
    inputs, labels = model.batch(args.batch)
    path, data = args.job.with_suffix(".onnx"), args.job.with_suffix(".safetensors")
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        model.module.train(args.train),
        (inputs,),
        path,
        dynamo=False,
        input_names=["input"],
        output_names=["output"],
        **(TRAINING_FORM if args.train else {}),
    )
    save_file({"input": inputs, "target": labels}, data)
    keys = model_keys(model.module, path) if args.train else {"onnx": {"path": path.name}}
    # Last, so that a job stands for a finished export.
    args.job.write_text(
        f"model: {json.dumps(keys)}\n"
        f"data: {{train: {{tensors: {{path: {data.name}}}}}, batch: {args.batch}}}\n"
        "optimizer: {adamw: {lr: 1e-4}}\n"
        "steps: 10\n"
    )


if __name__ == "__main__":
    main()
