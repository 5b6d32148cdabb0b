"""Runs a folder of cases through `sluice infer`, and compares the outputs to 1e-3.

    tools/pytorch --onnx test/job/onnx/check_cases.py FOLDER [--make] [--only PATTERN]

A case is a folder with model.onnx, input.safetensors and output.safetensors. --make first writes the onnx
package's tests into FOLDER in that form, those of
whole models as model_*. Exits with 1 if a case fails; with --allow-unsupported, one
that is refused for its operators, element types or opset is only counted.
"""

import argparse
import collections
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile

import ml_dtypes  # noqa: F401  Gives NumPy bfloat16.
import numpy as np
import onnx
from safetensors.numpy import load_file, save_file

TYPES = {"float32", "float16", "bfloat16", "int64", "int32", "uint8", "bool"}
# Their outputs are what NumPy's generator decided.
RANDOM = re.compile(r"bernoulli|training_dropout(?!_zero_ratio)")
UNSUPPORTED = re.compile(r"unsupported operators|is not supported|its opset is|is a double|Attention node")


def read_tensors(ports, folder, prefix):
    paths = [folder / f"{prefix}_{i}.pb" for i in range(len(ports))]
    return {
        port.name: onnx.numpy_helper.to_array(onnx.load_tensor(path)).copy()
        for port, path in zip(ports, paths, strict=True)
    }


def make_cases(folder):
    for kind in ("node", "pytorch-converted", "pytorch-operator", "simple"):
        for test in (pathlib.Path(onnx.__file__).parent / "backend/test/data" / kind).iterdir():
            name = test.name.removeprefix("test_")
            if not RANDOM.search(name):
                make_case(test, folder / (name if kind == "node" else f"model_{name}"))


def make_case(test, case):
    graph = onnx.load(test / "model.onnx").graph
    if not all(port.type.HasField("tensor_type") for port in [*graph.input, *graph.output]):
        return
    stored = {tensor.name for tensor in graph.initializer}
    fed = [port for port in graph.input if port.name not in stored]
    inputs = read_tensors(fed, test / "test_data_set_0", "input")
    outputs = read_tensors(graph.output, test / "test_data_set_0", "output")
    if all(array.dtype.name in TYPES for array in [*inputs.values(), *outputs.values()]):
        case.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(test / "model.onnx", case / "model.onnx")
        save_file(inputs, case / "input.safetensors")
        save_file(outputs, case / "output.safetensors")


def difference(actual, expected):
    if actual.keys() != expected.keys():
        return f"gives {sorted(actual)}, not {sorted(expected)}"
    for name, want in expected.items():
        got = actual[name]
        if got.shape != want.shape or got.dtype != want.dtype:
            return f"{name} is {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
        if "float" not in want.dtype.name:
            same = np.array_equal(got, want)
        else:
            same = np.allclose(got.astype(float), want.astype(float), rtol=1e-3, atol=1e-5, equal_nan=True)
        if not same:
            return f"{name} differs by {np.abs(got.astype(float) - want.astype(float)).max():.3g}"
    return None


def run_case(args, case, output):
    command = [args.sluice, "infer", case / "model.onnx", "--input", case / "input.safetensors"]
    result = subprocess.run(
        [*command, "--output", output, *args.flags], capture_output=True, text=True, errors="replace"
    )
    if result.returncode != 0:
        return f"status {result.returncode}: {result.stderr.strip()}"
    return difference(load_file(output), load_file(case / "output.safetensors"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--sluice", default=pathlib.Path(__file__).resolve().parents[3] / "sluice")
    parser.add_argument("--make", action="store_true")
    parser.add_argument("--only", default="*")
    parser.add_argument("--allow-unsupported", action="store_true")
    parser.add_argument("--flags", nargs=argparse.REMAINDER, default=[], help="further flags for sluice")
    args = parser.parse_args()
    if args.make:
        make_cases(args.folder)

    counts = collections.Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for model in sorted(args.folder.glob(f"{args.only}/model.onnx")):
            fault = run_case(args, model.parent, pathlib.Path(scratch) / f"{model.parent.name}.safetensors")
            if fault is None:
                counts["passed"] += 1
            elif args.allow_unsupported and UNSUPPORTED.search(fault):
                counts["unsupported"] += 1
            else:
                counts["failed"] += 1
                print(f"{model.parent.name}: {fault}", flush=True)
    print(", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "failed", "unsupported")))
    sys.exit(1 if counts["failed"] or not counts["passed"] else 0)


if __name__ == "__main__":
    main()
