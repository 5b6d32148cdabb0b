"""Finds state that a module keeps in plain attributes, which a trace would freeze."""

from collections.abc import Mapping

import torch

from .._library import InvalidError
from .fixed_draws import FixedDraws
from .subject import Subject


def _same(a: object, b: object) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a.shape == b.shape and bool(torch.isclose(a, b.to(a), 1e-4, 1e-6, equal_nan=True).all())
    return type(a) is type(b) and a == b


def _changed(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    return [name for name, value in after.items() if not _same(before.get(name), value)]


def check_attributes(subject: Subject, inputs: Mapping[str, torch.Tensor], training: bool) -> None:
    """A cache is harmless: a second call, from the same weights, gives the same and changes it no further."""

    def attributes() -> dict[str, object]:
        held = subject.attributes().items()
        return {
            name: each.detach().clone() if isinstance(each, torch.Tensor) else each for name, each in held
        }

    def call() -> dict[str, torch.Tensor]:
        with subject.trial(training, keeps_attributes=True), FixedDraws():
            torch.manual_seed(0)
            outputs = subject(*(tensor.clone() for tensor in inputs.values()))
            return {name: output.detach().clone() for name, output in outputs.items()}

    with subject.trial(training):
        start, first, once = attributes(), call(), attributes()
        names = _changed(start, once)
        if names and not _changed(first, call()):
            names = _changed(once, attributes())
    if names:
        raise InvalidError(
            f"the forward keeps state in the attribute {names[0]}, which the file would freeze; make it a "
            "buffer, or if it only initialises, call the module once before exporting it"
        )
