"""A user's module as a function from named tensors to named tensors."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator, Mapping

import torch
from torch import nn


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


class Subject(nn.Module):  # type: ignore[misc]
    def __init__(self, model: nn.Module, input_names: list[str]) -> None:
        super().__init__()
        self.model = model
        self.input_names = input_names
        self.by_keyword = set(input_names) <= set(inspect.signature(model.forward).parameters)
        self.gives_one_tensor = False

    def forward(self, *inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        named = dict(zip(self.input_names, inputs, strict=True))
        outputs = dict(_flattened(self.model(**named) if self.by_keyword else self.model(*inputs), ""))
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

    @contextlib.contextmanager
    def trial(self, training: bool) -> Iterator[None]:
        """Afterwards the modes, tensors and random generator are as they were."""
        modules = [
            (each, each.training, dict(each._parameters), dict(each._buffers)) for each in self.modules()
        ]
        values = [
            (tensor, tensor.data, tensor.data.clone()) for tensor in (*self.parameters(), *self.buffers())
        ]
        try:
            if not training:
                self.eval()
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                yield
        finally:
            for module, mode, parameters, buffers in modules:
                module.training = mode
                module._parameters.update(parameters)
                module._buffers.update(buffers)
            for tensor, memory, value in values:
                tensor.data = memory.copy_(value)
