"""Runs published GPT-2 and ViT weights through `./sluice`, and compares with Hugging Face's models.

    tools/pytorch --onnx test/job/transformers/check_pretrained.py [gpt2] [vit]

For each: the logits of `sluice infer`, then the loss of one SGD step of `sluice run`, whose weights PyTorch
must load with strict=True. Downloads the weights from Hugging Face. Exits with 1 on a mismatch.
"""

import argparse
import json
import pathlib
import subprocess
import sys
import tempfile

import timm
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

TEXT = """A sluice is a channel with a gate at its head. When the gate is raised, the water that has gathered
behind it runs down to the mill, and turns the wheel for as long as the pond can feed it."""


def gpt2(_):
    name = "openai-community/gpt2"
    model = transformers.GPT2LMHeadModel.from_pretrained(name)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        logits = model.double().eval()(tokens[:, :-1]).logits
    data = {"input": tokens[:, :-1].clone(), "target": tokens[:, 1:].clone()}
    return hf_hub_download(name, "model.safetensors"), data, logits, model.transformer


def with_timms_names(weights):
    """From those of Hugging Face's ViTForImageClassification, which keeps q, k and v apart."""
    renames = {
        "vit.embeddings.position_embeddings": "pos_embed",
        "vit.embeddings.patch_embeddings.projection": "patch_embed.proj",
        "vit.embeddings.": "",
        "vit.encoder.layer": "blocks",
        "attention.attention.query": "attn.qkv",
        "attention.output.dense": "attn.proj",
        "intermediate.dense": "mlp.fc1",
        "output.dense": "mlp.fc2",
        "layernorm_before": "norm1",
        "layernorm_after": "norm2",
        "vit.layernorm": "norm",
        "classifier": "head",
    }
    renamed = {}
    for stored, tensor in weights.items():
        name = stored
        for old, new in renames.items():
            name = name.replace(old, new)
        if ".query." in stored:
            renamed[name] = torch.cat(
                [weights[stored.replace("query", x)] for x in ("query", "key", "value")]
            )
        elif ".attention.attention." not in stored:
            renamed[name] = tensor
    return renamed


def vit(folder):
    weights = with_timms_names(load_file(hf_hub_download("google/vit-base-patch16-224", "model.safetensors")))
    save_file(weights, folder / "vit.safetensors")
    model = timm.create_model("vit_base_patch16_224")
    model.load_state_dict(weights, strict=True)
    torch.manual_seed(0)
    images = torch.nn.functional.interpolate(torch.rand(2, 3, 14, 14) * 2 - 1, 224, mode="bicubic")
    with torch.no_grad():
        logits = model.double().eval()(images.double())
    return folder / "vit.safetensors", {"input": images, "target": torch.tensor([1, 2])}, logits, model


MODELS = {"gpt2": gpt2, "vit": vit}


def check(name, args, folder):
    weights, data, expected, module = MODELS[name](folder)
    job = {
        "model": {name: {}, "weights": str(weights)},
        "data": {"train": {"tensors": {"path": "data.safetensors"}}, "batch": len(expected)},
        "optimizer": {"sgd": {}},
        "steps": 1,
        "device": args.device,
    }
    (folder / "job.json").write_text(json.dumps(job))
    save_file(data, folder / "data.safetensors")
    files = ["--input", folder / "data.safetensors", "--output", folder / "logits.safetensors"]
    subprocess.run([args.sluice, "infer", folder / "job.json", *files], check=True)
    logits = load_file(folder / "logits.safetensors")["output"]
    error = float((logits - expected).abs().max() / expected.abs().max())

    subprocess.run([args.sluice, "run", folder / "job.json", "--out", folder / "out"], check=True)
    module.load_state_dict(load_file(folder / "out/model.safetensors"), strict=True)
    loss = json.loads((folder / "out/metrics.jsonl").read_text())["loss"]
    expected_loss = float(
        torch.nn.functional.cross_entropy(expected.flatten(0, -2), data["target"].flatten())
    )
    print(
        f"{name}: logits differ by {error:.1e} of their scale; the loss is {loss:.6f} for {expected_loss:.6f}"
    )
    return error < 1e-4 and abs(loss - expected_loss) < 1e-3


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", choices=MODELS)
    parser.add_argument("--sluice", default=pathlib.Path(__file__).resolve().parents[3] / "sluice")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    passed = True
    for name in args.models or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            passed &= check(name, args, pathlib.Path(folder))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
