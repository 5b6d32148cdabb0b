"""Small models in PyTorch, each with its data and the job that gives Sluice the same."""

import atexit
import functools
import json
import shutil
import tempfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

import timm
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional
from torchvision.models.resnet import Bottleneck

STEPS = 8  # Enough for the later ones to be replayed as graphs.
BATCH = 16
SAMPLES = STEPS * BATCH
CLASSES = 8
SIDE = 32
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

Keys = dict[str, object]


@dataclass(frozen=True, eq=False)
class Subject:
    model: nn.Module
    inputs: torch.Tensor
    targets: torch.Tensor
    folder: Path  # Holds job.json, eval.safetensors, and the input of `sluice infer`.
    batch: int = BATCH
    infer_input: str = "input.safetensors"

    @property
    def evaluated(self) -> slice:
        """The last batch is short."""
        return slice(self.batch + self.batch // 3)


def resnet(folder: Path) -> tuple[nn.Module, Keys]:
    """torchvision's blocks and names, but narrow."""

    def first_block(channels: int, width: int, stride: int) -> nn.Module:
        shortcut = [nn.Conv2d(channels, 4 * width, 1, stride, bias=False), nn.BatchNorm2d(4 * width)]
        return Bottleneck(channels, width, stride, nn.Sequential(*shortcut))

    layers = OrderedDict(
        conv1=nn.Conv2d(3, 16, 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(16),
        pool=nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        layer1=nn.Sequential(first_block(16, 16, 1), Bottleneck(64, 16)),
        layer2=nn.Sequential(first_block(64, 32, 2)),
        mean=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        fc=nn.Linear(128, CLASSES),
    )
    model = nn.Sequential(layers)
    for name, layer in model.named_modules():
        # Large filters turn slowly, and weak blocks add little. Otherwise rounding errors would grow.
        if isinstance(layer, nn.Conv2d):
            nn.init.normal_(layer.weight, std=0.2)
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.constant_(layer.weight, 0.25 if name.endswith("bn3") else 1)
            nn.init.normal_(layer.bias, std=0.1)
            nn.init.normal_(layer.running_mean, std=0.1)
            nn.init.uniform_(layer.running_var, 1, 4)
    return model, {"resnet": {"depth": 50, "blocks": [2, 1], "width": 16, "classes": CLASSES}}


def gpt2_of(layers: int, heads: int, width: int, context: int, vocab: int) -> tuple[nn.Module, Keys]:
    sizes = {"n_layer": layers, "n_head": heads, "n_embd": width, "n_positions": context, "vocab_size": vocab}
    config = transformers.GPT2Config(
        **sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=0, eos_token_id=0, use_cache=False
    )
    keys = dict(zip(("layers", "heads", "width", "context", "vocab"), sizes.values(), strict=True))
    return transformers.GPT2LMHeadModel(config), {"gpt2": keys}


def gpt2(folder: Path) -> tuple[nn.Module, Keys]:
    """Its heads have the 64 columns of GPT-2 124M's, and its vocabulary is odd too."""
    return gpt2_of(layers=2, heads=2, width=128, context=32, vocab=211)


def vit(folder: Path) -> tuple[nn.Module, Keys]:
    model = timm.models.VisionTransformer(SIDE, 8, num_classes=CLASSES, embed_dim=64, depth=2, num_heads=2)
    keys = {"layers": 2, "heads": 2, "width": 64, "image_size": SIDE, "patch": 8, "classes": CLASSES}
    return model, {"vit": keys}


def onnx(folder: Path) -> tuple[nn.Module, Keys]:
    """The ops that the built-in models lack."""

    def warp(self: nn.Module, x: torch.Tensor) -> torch.Tensor:
        x = functional.max_pool2d(functional.silu(self["stem"](x)), 2)
        grid = self["flow"](x).tanh().permute(0, 2, 3, 1)
        sampled = functional.grid_sample(x, grid, mode="bicubic", align_corners=False)
        x = self["grouped"](torch.cat([x, sampled], 1)).relu().square()
        x = functional.interpolate(x, scale_factor=2.0) + self["up"](x)
        return self["head"](x.mean((2, 3)))

    layers = {
        "stem": nn.Conv2d(3, 16, 3, 2, 1),
        "flow": nn.Conv2d(16, 2, 3, padding=1),
        "grouped": nn.Conv2d(32, 32, 3, padding=2, dilation=2, groups=4),
        "up": nn.ConvTranspose2d(32, 32, 2, 2),
        "head": nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, CLASSES)),
    }
    model = type("Warper", (nn.ModuleDict,), {"forward": warp})(layers)
    torch.onnx.export(
        model,
        (torch.randn(2, 3, SIDE, SIDE),),
        folder / "model.onnx",
        dynamo=False,
        opset_version=17,
        do_constant_folding=False,
        input_names=["input"],
        output_names=["output"],
        dynamic_axes={"input": {0: "batch"}, "output": {0: "batch"}},
    )
    return model, {"onnx": {"path": "model.onnx"}}


MODELS = {"ResNet": resnet, "GPT-2": gpt2, "ViT": vit, "ONNX model": onnx, "ViT on photographs": vit}


def images_of(labels: torch.Tensor) -> torch.Tensor:
    """Each class has a colour. With nothing to learn, gradients would be mostly rounding errors."""
    return torch.randn(CLASSES, 3, 1, 1)[labels] + 0.3 * torch.randn(len(labels), 3, SIDE, SIDE)


def write_photos(folder: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """In all four formats. Returns what torchvision and Pillow read back."""
    formats = ("jpg", "png", "webp", "bmp")
    images = (128 + 50 * images_of(torch.arange(SAMPLES) % CLASSES)).clamp(0, 255).byte()
    for i, image in enumerate(images):
        path = folder / f"{i % CLASSES}/{i:03}.{formats[i // CLASSES % len(formats)]}"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(path)
    steps = [torchvision.transforms.ToTensor(), torchvision.transforms.Normalize(MEAN, STD)]
    photos = torchvision.datasets.ImageFolder(folder, torchvision.transforms.Compose(steps))
    return torch.stack([image for image, _ in photos]), torch.tensor(photos.targets)


def write_job(
    folder: Path, model: nn.Module, keys: Keys, inputs: torch.Tensor, targets: torch.Tensor, data: Keys
) -> None:
    """job.json, with its weights and its data. `data` has the keys that differ from the usual."""
    save_file({key: value.clone() for key, value in model.state_dict().items()}, folder / "start.safetensors")
    save_file({"input": inputs.clone(), "target": targets.clone()}, folder / "train.safetensors")
    data = {"train": {"tensors": {"path": "train.safetensors"}}, "batch": BATCH, "shuffle": False} | data
    job = {"model": keys | {"weights": "start.safetensors"}, "data": data, "steps": STEPS, "timeout": 100}
    (folder / "job.json").write_text(json.dumps(job | {"optimizer": {"sgd": {}}}))


@functools.cache
def make_subject(name: str) -> Subject:
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    torch.manual_seed(0)
    model, keys = MODELS[name](folder)
    data: Keys = {}
    infer_input = Subject.infer_input
    if name == "GPT-2":
        inputs, targets = torch.randint(model.config.vocab_size, (2, SAMPLES, model.config.n_positions))
    elif name == "ViT on photographs":
        infer_input = "photos"
        inputs, targets = write_photos(folder / infer_input)
        data = {"train": {"image_folder": {"path": infer_input}}, "image": {"size": SIDE, "resize": SIDE}}
    else:
        targets = torch.randint(CLASSES, (SAMPLES,))
        inputs = images_of(targets)
    write_job(folder, model, keys, inputs, targets, data)
    subject = Subject(model, inputs, targets, folder, infer_input=infer_input)
    rows = subject.evaluated
    save_file({"input": inputs[rows].clone(), "target": targets[rows].clone()}, folder / "eval.safetensors")
    save_file({"input": inputs.clone()}, folder / "input.safetensors")
    return subject
