"""The models that the benchmark imports, and the rows that sum up a ratio for each."""

import argparse
import statistics

from harness import Headline
from train_step import Work

# Their batches. Profiles of the first set have guided work on the kernels; keep the second out of that.
TUNED = {
    "convnext_tiny": 8,
    "efficientnet_b0": 8,
    "regnet_y_800mf": 8,
    "unet": 4,
    "r3d_18": 1,
    "vit_small_patch16_224": 4,
    "mobilenet_v3_large": 8,
    "wav2vec2": 1,
    "dlrm": 2048,
}
HELD_OUT = {
    "resnext50_32x4d": 4,
    "densenet121": 4,
    "swin_t": 4,
    "mnasnet1_0": 8,
    "mobilevit_xs": 4,
    "mixer_s16_224": 4,
    "res2net50_26w_4s": 4,
    "mc3_18": 1,
    "whisper_tiny": 1,
}
BATCHES = TUNED | HELD_OUT
USUAL_BATCH = 8


def chosen(args: argparse.Namespace) -> list[Work]:
    return [
        Work(model, batch)
        for model in args.models
        for batch in args.batch or [BATCHES.get(model, USUAL_BATCH)]
    ]


def headlines(
    work: str, peer: str, ratios: dict[Work, float], mean_target: float, worst_target: float
) -> list[Headline]:
    rows = []
    for name, tuned in (("tuned", True), ("held-out", False)):
        if own := [ratio for each, ratio in ratios.items() if (each.model in TUNED) == tuned]:
            rows.append(
                Headline(f"{work}, {len(own)} {name}", peer, statistics.geometric_mean(own), mean_target)
            )
    worst = min(ratios, key=ratios.__getitem__)
    return [*rows, Headline(f"The worst, {worst.model}", "The same", ratios[worst], worst_target)]
