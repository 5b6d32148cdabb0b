"""Times ONNX Runtime on an exported image model, and prints the result as `sluice bench` does."""

import argparse
import json
import sys

import numpy as np
import onnxruntime
from harness import Report, median_step_ms

IMAGE = (3, 224, 224)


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
    inputs = {"input": np.random.default_rng(0).standard_normal((args.batch, *IMAGE), dtype=np.float32)}
    step_ms = median_step_ms(lambda: session.run(None, inputs), args.steps)
    return {"step_ms": step_ms, "onnxruntime": onnxruntime.__version__}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--device", choices=("cpu", "cuda"), required=True)
    for name in ("--batch", "--threads", "--steps"):
        parser.add_argument(name, type=int, required=True)
    print(json.dumps(time_steps(parser.parse_args())))


if __name__ == "__main__":
    main()
