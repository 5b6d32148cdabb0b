"""What PyTorch gives for a subject, on the device where that lies, and how far Sluice may be from that.

The truth is f64. In a lower precision, Sluice may be a few times as far from it as PyTorch's autocast is.
"""

import copy
import functools
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from subjects import STEPS, Subject
from torch import nn
from torch.nn import functional

Tensors = dict[str, torch.Tensor]

# The rate changes at first, which a replayed graph must follow.
WARM_UP_STEPS = 6
SGD = {"lr": 0.002, "momentum": 0.9, "weight_decay": 1e-3}
# With the usual eps, a gradient that is 0 but for rounding would move its weight at full speed.
ADAMW = {"lr": 0.001, "eps": 1e-3}
CLIP_NORM = 0.25  # With AdamW.
# tf32 has the mantissa of f16.
AUTOCAST_TYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "tf32": torch.float16}
F16_SCALE = 1024

# What f32 is allowed, and by how many times autocast's error may be exceeded. Maxima vary more than sums.
ALLOWANCES = {
    "a loss": (1e-3, 4),
    "all parameters": (1e-2, 2),
    "one tensor": (2e-2, 3),
    "the logits": (1e-4, 2),
}


@dataclass(frozen=True)
class Outcome:
    losses: list[float]
    evaluation: float | None
    weights: Tensors

    @staticmethod
    def of_run(folder: Path) -> "Outcome":
        rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        if len({row["loss_scale"] for row in rows if "loss_scale" in row}) > 1:
            raise RuntimeError("a gradient overflowed f16, and its step was skipped")
        losses = [float(row["loss"]) for row in rows if "loss" in row]
        return Outcome(losses, rows[-1].get("eval_loss"), load_file(folder / "model.safetensors"))

    def equals(self, other: "Outcome") -> bool:
        same = (torch.equal(value, other.weights[name]) for name, value in self.weights.items())
        return self.losses == other.losses and all(same)


def optimizer_setting(adamw: bool) -> str:
    keys = {"adamw": ADAMW, "clip_norm": CLIP_NORM} if adamw else {"sgd": SGD}
    return "optimizer=" + json.dumps(keys | {"schedule": {"constant": {"warmup_steps": WARM_UP_STEPS}}})


def copy_of(subject: Subject, low: torch.dtype | None) -> nn.Module:
    return copy.deepcopy(subject.model).to(torch.float32 if low else torch.float64)


def forward(subject: Subject, model: nn.Module, rows: slice, low: torch.dtype | None) -> torch.Tensor:
    inputs = subject.inputs[rows]
    with torch.autocast(inputs.device.type, low or torch.bfloat16, enabled=low is not None):
        result = model(inputs.double() if inputs.is_floating_point() and not low else inputs)
    return getattr(result, "logits", result)


def loss_of(subject: Subject, model: nn.Module, rows: slice, low: torch.dtype | None) -> torch.Tensor:
    logits = forward(subject, model, rows, low).double()
    return functional.cross_entropy(logits.flatten(0, -2), subject.targets[rows].flatten())


@functools.cache
def train(subject: Subject, adamw: bool, groups: int, low: torch.dtype | None = None) -> Outcome:
    """Batch norm takes each of a batch's `groups` by itself, and moves its statistics to their mean."""
    model = copy_of(subject, low).train()
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights, **ADAMW) if adamw else torch.optim.SGD(weights, **SGD)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / WARM_UP_STEPS, 1))
    losses, batch = [], subject.batch
    for step in range(STEPS):
        optimizer.zero_grad()
        losses.append(0.0)
        before, afters = [buffer.clone() for buffer in model.buffers()], []
        for first in range(step * batch, (step + 1) * batch, batch // groups):
            for buffer, value in zip(model.buffers(), before, strict=True):
                buffer.copy_(value)
            loss = loss_of(subject, model, slice(first, first + batch // groups), low) / groups
            (loss * F16_SCALE).backward()
            losses[-1] += loss.item()
            afters.append([buffer.clone() for buffer in model.buffers()])
        for buffer, *values in zip(model.buffers(), *afters, strict=True):
            buffer.copy_(torch.stack(values).double().mean(0))
        for weight in weights:
            weight.grad /= F16_SCALE
        if adamw:
            nn.utils.clip_grad_norm_(weights, CLIP_NORM)
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        evaluation = loss_of(subject, model.eval(), subject.evaluated, low).item()
    return Outcome(losses, evaluation, model.state_dict())


def loss_error(pairs: Iterable[tuple[float, float]]) -> dict[str, float]:
    """The worst, which is NaN if any is."""
    return {"a loss": float(torch.tensor([ours - theirs for ours, theirs in pairs]).abs().max())}


def training_errors(subject: Subject, found: Outcome, truth: Outcome) -> dict[str, float]:
    """Those of weights are shares of how far training moved them."""
    if found.weights.keys() != truth.weights.keys():
        raise RuntimeError(
            f"the weights' names differ: {sorted(found.weights.keys() ^ truth.weights.keys())}"
        )
    losses = list(zip(found.losses, truth.losses, strict=True))
    if found.evaluation is not None and truth.evaluation is not None:
        losses.append((found.evaluation, truth.evaluation))
    start = subject.model.state_dict()

    def error_of(*names: str) -> torch.Tensor:
        ours, theirs, before = (
            torch.cat([weights[name].double().flatten() for name in names])
            for weights in (found.weights, truth.weights, start)
        )
        # Rounding to f32 is no error, even where it is much of a tiny update.
        wrong = ((ours - theirs).norm() - 2e-7 * theirs.norm()).clamp(min=0)
        return wrong / (theirs - before).norm().clamp(min=1e-30)

    return {
        **loss_error(losses),
        # Batch norm's statistics move so far that they would hide the others.
        "all parameters": float(error_of(*dict(subject.model.named_parameters()))),
        "one tensor": float(torch.stack([error_of(name) for name in start]).max()),
    }


def autocast_errors(subject: Subject, adamw: bool, groups: int, precision: str) -> dict[str, float]:
    if precision == "f32":
        return {}
    rounded = train(subject, adamw, groups, AUTOCAST_TYPES[precision])
    return training_errors(subject, rounded, train(subject, adamw, groups))


def inference_errors(subject: Subject, output: Path, precision: str) -> list[dict[str, float]]:
    """Sluice's, and autocast's."""

    def predict(low: torch.dtype | None) -> torch.Tensor:
        with torch.no_grad():
            return forward(subject, copy_of(subject, low).eval(), slice(None), low)

    truth = predict(None)

    def errors(logits: torch.Tensor) -> dict[str, float]:
        return {"the logits": float((logits.reshape_as(truth) - truth).norm() / truth.norm())}

    rounded = {} if precision == "f32" else errors(predict(AUTOCAST_TYPES[precision]))
    return [errors(load_file(output)["output"]), rounded]


def judge(errors: dict[str, float], of_autocast: dict[str, float]) -> tuple[bool, str]:
    """Whether all are allowed, which NaN is not; and a description."""
    allowed = {
        name: max(ALLOWANCES[name][0], ALLOWANCES[name][1] * of_autocast.get(name, 0)) for name in errors
    }
    text = ", ".join(f"{name} by {error:.1e} (allowed {allowed[name]:.1e})" for name, error in errors.items())
    return all(error <= allowed[name] for name, error in errors.items()), f"differs in {text}"
