"""Runs timm's pretrained ResNet-50 through `./sluice infer` as the built-in ResNet, and compares with timm.

    tools/pytorch test/job/pytorch/check_pretrained.py

Downloads the weights from Hugging Face. Exits with 1 on a mismatch.
"""

import argparse
import json
import pathlib
import subprocess
import sys
import tempfile

import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

MODEL = "resnet50.a1_in1k"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sluice", default=pathlib.Path(__file__).resolve().parents[3] / "sluice")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    weights = hf_hub_download(f"timm/{MODEL}", "model.safetensors")
    model = timm.create_model(MODEL).eval()
    model.load_state_dict(load_file(weights), strict=True)
    # Noise at several scales, which excites the network more like a photograph than white noise does.
    torch.manual_seed(0)
    layers = [torch.randn(3, 3, side, side) for side in (4, 14, 56, 224)]
    images = sum(torch.nn.functional.interpolate(layer, 224, mode="bilinear") for layer in layers) / 1.5
    with torch.no_grad():
        expected = model.double()(images.double())

    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        job = {"model": {"resnet": {"depth": 50}, "weights": weights}, "device": args.device}
        (folder / "job.json").write_text(json.dumps(job))
        save_file({"input": images}, folder / "in.safetensors")
        files = ["--input", folder / "in.safetensors", "--output", folder / "out.safetensors"]
        subprocess.run([args.sluice, "infer", folder / "job.json", *files], check=True)
        actual = load_file(folder / "out.safetensors")["output"]
    error = float((actual - expected).abs().max() / expected.abs().max())
    print(f"logits differ by {error:.1e} of their scale")
    sys.exit(0 if error < 1e-3 else 1)


if __name__ == "__main__":
    main()
