"""Builds the PyTorch models that the benchmark times and exports, with random weights."""

import itertools

import torchvision
from torch import nn

IMAGE = (3, 224, 224)
CLASSES = 1000


def build(name: str) -> tuple[nn.Module, tuple[int, ...], int]:
    """The model, a sample's shape and the classes. The name is torchvision's, timm's, or as mlp-32-16-10."""
    if name.startswith("mlp-"):
        widths = [int(width) for width in name.split("-")[1:]]
        layers = [layer for sizes in itertools.pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())]
        return nn.Sequential(*layers[:-1]), (widths[0],), widths[-1]
    if name in torchvision.models.list_models():
        model = torchvision.models.get_model(name, num_classes=CLASSES)
    else:
        import timm  # Only here, or its memory would count against every model.

        if not timm.is_model(name):
            raise SystemExit(f"neither torchvision nor timm has a model {name}")
        model = timm.create_model(name, num_classes=CLASSES, drop_path_rate=0.0)
    # Stochastic depth cannot be imported, so both sides do without.
    for module in model.modules():
        if isinstance(module, torchvision.ops.StochasticDepth):
            module.p = 0.0
    return model, IMAGE, CLASSES
