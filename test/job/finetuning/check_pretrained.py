"""Classifies photographs with pretrained Hugging Face folders through `./sluice infer`, and compares the top
class and the probabilities with those of timm and transformers.

    tools/pytorch test/job/finetuning/check_pretrained.py PHOTOS [--case resnet18 ...] [--every 10]

PHOTOS is searched for JPEGs. Downloads the weights from Hugging Face. Exits with 1 on a mismatch.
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
from PIL import Image
from safetensors.torch import load_file
from torchvision import transforms

BOUND = 0.01
TIMM = "resnet18.a1_in1k"


def download(name, *files):
    paths = [hf_hub_download(name, file) for file in ("config.json", "model.safetensors", *files)]
    return str(pathlib.Path(paths[0]).parent)


def centre_crop(resize, mean=timm.data.IMAGENET_DEFAULT_MEAN, std=timm.data.IMAGENET_DEFAULT_STD):
    steps = [transforms.Resize(resize), transforms.CenterCrop(224), transforms.ToTensor()]
    return transforms.Compose([*steps, transforms.Normalize(mean, std)])


# Each case gives a job, a model, and the preparation of an image for that model.
def resnet18(_):
    folder = download(f"timm/{TIMM}")
    model = timm.create_model(TIMM).eval()
    model.load_state_dict(load_file(f"{folder}/model.safetensors"), strict=True)
    return {"model": {"resnet": {"depth": 18}, "weights": folder}}, model, centre_crop(256)


def resnet18_as_timm(scratch):
    job, model, _ = resnet18(scratch)
    job["data"] = {"image": {"resize": 235, "interpolation": "bicubic"}}
    return job, model, timm.data.create_transform(**timm.data.resolve_model_data_config(model))


def resnet18_onnx(scratch):
    _, model, prepare = resnet18(scratch)
    # With a fixed batch, which the photographs need not fill.
    torch.onnx.export(model, (torch.zeros(7, 3, 224, 224),), scratch / "net.onnx", dynamo=False)
    return {"model": {"onnx": {"path": "net.onnx"}}}, model, prepare


def from_transformers(name, keys):
    import transformers

    folder = download(name, "preprocessor_config.json")
    model = transformers.AutoModelForImageClassification.from_pretrained(folder).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    return {"model": {**keys, "weights": folder}}, lambda images: model(images).logits, processor


def resnet50(_):
    job, model, processor = from_transformers("microsoft/resnet-50", {"resnet": {"depth": 50}})
    job["data"] = {"image": {"interpolation": "bicubic"}}
    return job, model, lambda image: processor(image, return_tensors="pt").pixel_values[0]


def vit(_):
    job, model, processor = from_transformers("google/vit-base-patch16-224", {"vit": {}})
    # Its own processor stretches the whole image, which Sluice does not.
    return job, model, centre_crop(256, processor.image_mean, processor.image_std)


CASES = {case.__name__: case for case in (resnet18, resnet18_as_timm, resnet18_onnx, resnet50, vit)}


def check(name, photos, args, scratch):
    job, model, prepare = CASES[name](scratch)
    (scratch / "job.json").write_text(json.dumps({**job, "device": args.device}))
    (scratch / "photos").mkdir()
    for index, photo in enumerate(photos):
        (scratch / "photos" / f"{index:08}.jpg").symlink_to(photo.resolve())
    files = ["--input", scratch / "photos", "--output", scratch / "out.safetensors"]
    subprocess.run(
        [args.sluice, "infer", scratch / "job.json", *files], check=True, stdout=subprocess.DEVNULL
    )
    (logits,) = load_file(scratch / "out.safetensors").values()
    with torch.no_grad():
        expected = torch.cat([model(prepare(Image.open(photo).convert("RGB"))[None]) for photo in photos])
    error = float((logits.softmax(1) - expected.softmax(1)).abs().max())
    same = int((logits.argmax(1) == expected.argmax(1)).sum())
    print(
        f"{name}: the same top class for {same} of {len(photos)}; probabilities differ by at most {error:.1e}"
    )
    return same == len(photos) and error <= BOUND


def main():
    parser = argparse.ArgumentParser(description=__doc__.split("\n\n")[0])
    parser.add_argument("photos", type=pathlib.Path)
    parser.add_argument("--case", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--every", type=int, default=1, help="takes only one in so many photographs")
    parser.add_argument("--sluice", default=pathlib.Path(__file__).resolve().parents[3] / "sluice")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    photos = sorted(path for path in args.photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not photos:
        parser.error(f"there are no JPEGs in {args.photos}")
    passed = True
    for name in args.case:
        with tempfile.TemporaryDirectory() as scratch:
            passed &= check(name, photos[:: args.every], args, pathlib.Path(scratch))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
