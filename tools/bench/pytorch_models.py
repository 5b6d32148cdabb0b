"""Builds the PyTorch models that the benchmark times and exports, with random weights."""

import itertools
from dataclasses import dataclass

import torch
import torchvision
from torch import nn
from torch.nn import functional

CLASSES = 1000
WORDS = 12


@dataclass
class Classifier:
    module: nn.Module
    sample: tuple[int, ...] = (3, 224, 224)
    classes: int = CLASSES
    labels: tuple[int, ...] = ()  # Their shape, for one sample.
    ids: int | None = None  # The input is integers below this.

    def batch(self, size: int) -> tuple[torch.Tensor, torch.Tensor]:
        shape = (size, *self.sample)
        inputs = torch.randint(self.ids, shape) if self.ids else torch.randn(shape)
        return inputs, torch.randint(self.classes, (size, *self.labels))


class UNet(nn.Module):  # type: ignore[misc]
    """As diffusion models have it: group norm, SiLU and nearest upsampling."""

    def __init__(self, widths: list[int], classes: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(self.block(*pair) for pair in itertools.pairwise([3, *widths]))
        self.up = nn.ModuleList(
            self.block(low + high, high) for low, high in itertools.pairwise(widths[::-1])
        )
        self.head = nn.Conv2d(widths[0], classes, 1)

    @staticmethod
    def block(before: int, width: int) -> nn.Module:
        pairs = (
            (nn.Conv2d(n, width, 3, padding=1), nn.GroupNorm(8, width), nn.SiLU()) for n in (before, width)
        )
        return nn.Sequential(*itertools.chain(*pairs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for block in self.up:
            x = block(torch.cat([functional.interpolate(x, scale_factor=2.0), skips.pop()], 1))
        return self.head(x)


class Dlrm(nn.Module):  # type: ignore[misc]
    """A table for each field, the products of their rows in pairs, and an MLP."""

    def __init__(self, fields: int, rows: int, width: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for _ in range(fields))
        self.top = mlp([fields * (fields + width), 512, 256, 2])

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        rows = torch.stack([table(ids[:, field]) for field, table in enumerate(self.tables)], 1)
        return self.top(torch.cat([rows.flatten(1), (rows @ rows.transpose(1, 2)).flatten(1)], 1))


class Listener(nn.Module):  # type: ignore[misc]
    """One of transformers' audio classifiers."""

    def __init__(self, model_type: str, **settings: object) -> None:
        import transformers

        super().__init__()
        # An export would fix one draw of the layers and frames that it drops.
        config = transformers.AutoConfig.for_model(
            model_type, num_labels=WORDS, apply_spec_augment=False, **settings
        )
        self.model = transformers.AutoModelForAudioClassification.from_config(config)

    def forward(self, sound: torch.Tensor) -> torch.Tensor:
        return self.model(sound).logits


class Reader(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(x)[0].mean(1))


def mlp(widths: list[int]) -> nn.Module:
    layers = [layer for sizes in itertools.pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


OTHERS = {
    "unet": lambda: Classifier(UNet([32, 64, 128, 256], 8), (3, 128, 128), 8, labels=(128, 128)),
    "dlrm": lambda: Classifier(Dlrm(16, 20_000, 64), (16,), 2, ids=20_000),
    "wav2vec2": lambda: Classifier(Listener("wav2vec2", layerdrop=0.0), (32_000,), WORDS),
    "whisper_tiny": lambda: Classifier(Listener("whisper"), (80, 3000), WORDS),
}


def build(name: str) -> Classifier:
    """The name is torchvision's, timm's, one of OTHERS, as mlp-32-16-10, or as lstm-WIDTH-STEPS."""
    if name in OTHERS:
        return OTHERS[name]()
    if name.startswith("mlp-"):
        widths = [int(width) for width in name.split("-")[1:]]
        return Classifier(mlp(widths), (widths[0],), widths[-1])
    if name.startswith("lstm-"):
        width, steps = map(int, name.split("-")[1:])
        return Classifier(Reader(width, 10), (steps, width), 10)
    if name in torchvision.models.list_models():
        model = torchvision.models.get_model(name, num_classes=CLASSES)
    else:
        import timm  # Only here, or its memory would count against every model.

        if not timm.is_model(name):
            raise SystemExit(f"neither torchvision nor timm has a model {name}")
        model = timm.create_model(name, num_classes=CLASSES, drop_path_rate=0.0)
    # Both sides do without stochastic depth, as timm's models do here.
    for module in model.modules():
        if isinstance(module, torchvision.ops.StochasticDepth):
            module.p = 0.0
    if name in torchvision.models.list_models(torchvision.models.video):
        return Classifier(model, (3, 8, 112, 112))
    return Classifier(model)
