"""A user's module as a function from named tensors to named tensors."""

import contextlib
import dataclasses
import inspect
import itertools
from collections.abc import Iterator, Mapping

import torch
from torch import nn

from .._library import InvalidError


def _flattened(value: object, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    """What is no tensor, such as a cache, is left out."""
    if isinstance(value, torch.Tensor):
        yield name or "output", value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flattened(item, f"{name}.{key}" if name else str(key))
    elif hasattr(value, "_asdict"):
        yield from _flattened(value._asdict(), name)
    elif dataclasses.is_dataclass(value):
        yield from _flattened(vars(value), name)
    elif isinstance(value, list | tuple):
        yield from _flattened(dict(enumerate(value)), name or "output")


def _parameters_for(model: nn.Module, names: list[str]) -> list[str | None]:
    """Each input is the parameter of its name, or else the first one left. None is a place among *args."""
    parameters = inspect.signature(model.forward).parameters.values()
    named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    left = [each.name for each in named if each.name not in names]
    takes_any = any(each.kind in (each.VAR_POSITIONAL, each.POSITIONAL_ONLY) for each in parameters)
    if takes_any and not set(names) <= {each.name for each in named}:
        return [None] * len(names)
    takes = f"{type(model).__name__}.forward({', '.join(each.name for each in named)})"
    bound: list[str | None] = []
    for name in names:
        if any(each.name == name for each in named):
            bound.append(name)
        elif left:
            bound.append(left.pop(0))
        else:
            raise InvalidError(
                f'{takes} has no place for the input "{name}"; if it is the target, call it "target"'
            )
    for each in named:
        if each.name in left and each.default is each.empty:
            raise InvalidError(f'the example has no input for "{each.name}" of {takes}')
    return bound


class Subject(nn.Module):  # type: ignore[misc]
    training: bool

    def __init__(self, model: nn.Module, input_names: list[str]) -> None:
        super().__init__()
        self.model = model
        self.input_names = input_names
        self.keywords = _parameters_for(model, input_names)
        self.gives_one_tensor = False

    def forward(self, *inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        named = dict(zip(self.keywords, inputs, strict=True))
        # Hooks see only positional arguments.
        leading = [
            name
            for name, _ in itertools.takewhile(
                lambda pair: pair[0] == pair[1],
                zip(self.keywords, inspect.signature(self.model.forward).parameters, strict=False),
            )
        ]
        by_name = {name: tensor for name, tensor in named.items() if name and name not in leading}
        outputs = dict(_flattened(self.model(*inputs[: len(inputs) - len(by_name)], **by_name), ""))
        if not self.training:
            self.gives_one_tensor = list(outputs) == ["output"]
        elif self.gives_one_tensor and "output" not in outputs:
            # In training it has auxiliary heads too.
            outputs = {"output" if i == 0 else name: value for i, (name, value) in enumerate(outputs.items())}
        return outputs

    def state(self) -> dict[str, torch.Tensor]:
        return {
            name.removeprefix("model."): tensor
            for name, tensor in self.state_dict(keep_vars=True).items()
            if isinstance(tensor, torch.Tensor)
        }

    def attributes(self) -> dict[str, object]:
        """The numbers and tensors that modules hold without registering them."""
        return {
            f"{prefix}.{name}".removeprefix("."): value
            for prefix, module in self.model.named_modules()
            for name, value in vars(module).items()
            if isinstance(value, int | float | torch.Tensor) and name != "training"
        }

    @contextlib.contextmanager
    def trial(self, training: bool, *, keeps_attributes: bool = False) -> Iterator[None]:
        """Afterwards the modes, tensors, attributes and random generator are as they were."""
        modules = [
            (each, dict(vars(each)), dict(each._parameters), dict(each._buffers))
            for each in self.model.modules()
        ]
        plain = [
            each
            for each in self.attributes().values()
            if isinstance(each, torch.Tensor) and not keeps_attributes
        ]
        values = [
            (tensor, tensor.data, tensor.data.clone())
            for tensor in (*self.parameters(), *self.buffers(), *plain)
        ]
        mode = self.training
        try:
            if not training:
                self.eval()
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                yield
        finally:
            self.training = mode
            for module, attributes, parameters, buffers in modules:
                module.training = attributes["training"]
                if not keeps_attributes:
                    vars(module).clear()
                    vars(module).update(attributes)
                module._parameters.update(parameters)
                module._buffers.update(buffers)
            for tensor, memory, value in values:
                tensor.data = memory.copy_(value)
