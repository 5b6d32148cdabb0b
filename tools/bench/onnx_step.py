"""Exports ResNet-50, or times ONNX Runtime on it and prints the result as `sluice bench` does."""

import argparse
import json
import sys

import numpy as np
import onnxruntime
from harness import Report, median_step_ms

IMAGE = (3, 224, 224)


def export(args: argparse.Namespace) -> Report:
    import torch  # Not at the top, so that its threads are never beside ONNX Runtime's.
    import torchvision

    model = torchvision.models.resnet50().eval()
    torch.onnx.export(
        model,
        (torch.randn(1, *IMAGE),),
        args.path,
        dynamo=False,
        input_names=["images"],
        output_names=["logits"],
        dynamic_axes={"images": {0: "batch"}, "logits": {0: "batch"}},
    )
    return {"torch": torch.__version__}


def time_steps(args: argparse.Namespace) -> Report:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = args.threads
    options.add_free_dimension_override_by_name("batch", args.batch)  # Sluice too compiles for one size.
    # Sluice's f32 is true f32.
    provider = (
        ("CPUExecutionProvider", {}) if args.device == "cpu" else ("CUDAExecutionProvider", {"use_tf32": 0})
    )
    session = onnxruntime.InferenceSession(args.path, options, providers=[provider])
    if provider[0] not in session.get_providers():
        sys.exit("this ONNX Runtime cannot use a GPU; set SLUICE_PYTHON to a Python with one that can")
    inputs = {"images": np.random.default_rng(0).standard_normal((args.batch, *IMAGE), dtype=np.float32)}
    step_ms = median_step_ms(lambda: session.run(None, inputs), args.steps)
    return {"step_ms": step_ms, "onnxruntime": onnxruntime.__version__}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    actions = parser.add_subparsers(required=True)
    actions.add_parser("export").set_defaults(action=export)
    timing = actions.add_parser("time")
    timing.set_defaults(action=time_steps)
    timing.add_argument("--device", choices=("cpu", "cuda"), required=True)
    for name in ("--batch", "--threads", "--steps"):
        timing.add_argument(name, type=int, required=True)
    args = parser.parse_args()
    print(json.dumps(args.action(args)))


if __name__ == "__main__":
    main()
