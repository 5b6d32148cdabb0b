"""Times an exported model in ONNX Runtime or OpenVINO, and prints the result as `sluice bench` does."""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import median_step_ms
from safetensors.numpy import load_file

Predictor = tuple[Callable[[Any], object], str]  # With the runtime's version.


def open_onnxruntime(args: argparse.Namespace) -> Predictor:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = args.threads
    # Sluice's f32 is true f32.
    provider = (
        ("CPUExecutionProvider", {}) if args.device == "cpu" else ("CUDAExecutionProvider", {"use_tf32": 0})
    )
    session = onnxruntime.InferenceSession(args.path, options, providers=[provider])
    if provider[0] not in session.get_providers():
        sys.exit("this ONNX Runtime cannot use a GPU; set SLUICE_PYTHON to a Python with one that can")
    return lambda inputs: session.run(None, inputs), onnxruntime.__version__


def open_openvino(args: argparse.Namespace) -> Predictor:
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": args.threads,
        "INFERENCE_PRECISION_HINT": args.precision,
    }
    request = openvino.Core().compile_model(args.path, "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True), openvino.__version__.split("-")[0]


RUNTIMES = {"onnxruntime": open_onnxruntime, "openvino": open_openvino}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtime", choices=RUNTIMES)
    parser.add_argument("path", type=Path)
    parser.add_argument("--device", choices=("cpu", "cuda"), required=True)
    parser.add_argument("--precision", choices=("f32", "bf16"), default="f32", help="OpenVINO's")
    for name in ("--threads", "--steps"):
        parser.add_argument(name, type=int, required=True)
    args = parser.parse_args()
    predict, version = RUNTIMES[args.runtime](args)
    inputs = {"input": load_file(args.path.with_suffix(".safetensors"))["input"]}
    print(json.dumps({"step_ms": median_step_ms(lambda: predict(inputs), args.steps), args.runtime: version}))


if __name__ == "__main__":
    main()
