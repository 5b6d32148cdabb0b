"""Shows each layer's result as an output, and the gradient of its input as that of a parameter."""

import contextlib
import functools
from typing import Any

import torch
from torch import nn

from .subject import Subject


class Tapped(Subject):
    PREFIX = "tap "

    def __init__(self, model: nn.Module, input_names: list[str]) -> None:
        super().__init__(model, input_names)
        self.zeros = nn.ParameterDict()  # Each is added to a layer's input, by the turn of that call.
        self.turns: list[str] = []  # The layers, as they were entered.
        self.results: dict[str, torch.Tensor] = {}

    def forward(self, *inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        self.turns, self.results = [], {}
        with contextlib.ExitStack() as hooks:
            for name, layer in self.model.named_modules():
                hooks.enter_context(layer.register_forward_pre_hook(functools.partial(self._enter, name)))
                hooks.enter_context(layer.register_forward_hook(functools.partial(self._leave, name)))
            outputs = super().forward(*inputs)
        return self.results | outputs

    def turn_of(self, name: str) -> int:
        """Of the layer that has this parameter."""
        if name.startswith("zeros."):
            return int(name.removeprefix("zeros."))
        turns = [
            turn for turn, layer in enumerate(self.turns) if name.startswith(f"{layer}." if layer else "")
        ]
        return max(turns, key=lambda turn: len(self.turns[turn]))

    def describe(self, name: str) -> str:
        if name.startswith(self.PREFIX):
            layer = name.split(" ", 2)[2]
        elif name.startswith("zeros."):
            layer = self.turns[self.turn_of(name)]
        else:
            return f'"{name}"'
        kind = type(self.model.get_submodule(layer)).__name__
        return f'the layer "{layer}" ({kind})' if layer else f"the model's own forward ({kind})"

    def _enter(self, name: str, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        turn = str(len(self.turns))
        self.turns.append(name)
        if not (self.training and args and isinstance(args[0], torch.Tensor) and args[0].requires_grad):
            return args
        if turn not in self.zeros:
            self.zeros[turn] = nn.Parameter(torch.zeros_like(args[0]))
        return args[0] + self.zeros[turn], *args[1:]

    def _leave(self, name: str, _: nn.Module, args: object, result: object) -> None:
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, torch.Tensor):
            self.results[f"{self.PREFIX}{len(self.results)} {name}"] = first.clone()
