"""Keeps in a trace what the exporter would lose, and notices what it would build in as a constant."""

import pickle
import random
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from .._library import InvalidError
from .rewrites import REWRITES, detached

_TO_PYTHON = {
    "__bool__",
    "__contains__",
    "__float__",
    "__index__",
    "__int__",
    "allclose",
    "equal",
    "item",
    "numpy",
    "tolist",
}
_OF_SHAPE = {"__len__", "dim", "new", "numel", "shape", "size", "stride"}
_OF_FIRST = {"expand_as", "reshape_as", "to", "type_as", "view_as"}
_RANDOM = ("bernoulli", "exponential", "multinomial", "normal", "rand", "uniform")
_DRAWN, _INPUT, _PARAMETER = "a random number", "the input", "a parameter"


def _other_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _caller() -> str:
    ours = (str(Path(torch.__file__).parent) + "/", str(Path(__file__).parent))
    frame = next(
        frame for frame in reversed(traceback.extract_stack()) if not frame.filename.startswith(ours)
    )
    return f"{frame.filename}:{frame.lineno}"


def _is_without_gradients() -> bool:
    # Within an autograd.Function both modes are off, and the gradient is taken to be that of its forward.
    return not torch.is_grad_enabled() and bool(torch._C._is_fwd_grad_enabled())


class Recording(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, inputs: tuple[torch.Tensor, ...], state: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.state = {id(tensor): tensor for tensor in state.values()}  # And its aliases.
        # By id: each tensor, so that the id stays its own, and what its values come from.
        self.sources = {
            id(tensor): (tensor, {_PARAMETER if tensor.requires_grad else name})
            for name, tensor in state.items()
        }
        self.sources |= {id(tensor): (tensor, {_INPUT}) for tensor in inputs}
        self.read_by_python: dict[str, str] = {}
        self.generators = _other_generators()

    def check(self, updated: set[str]) -> None:
        advice = "so the file would keep what it was in this one call; compute with tensors"
        for source, place in self.read_by_python.items():
            if source in {_DRAWN, _INPUT, _PARAMETER, *updated}:
                raise InvalidError(
                    f"{place}: Python reads a value that depends on {source}, {advice}, "
                    "and give any torch.distributions validate_args=False"
                )
        if _other_generators() != self.generators:
            raise InvalidError(f"the model draws a number from `random` or numpy.random, {advice}")

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            name = getattr(function.__self__, "__name__", "") + ("=" if name == "__set__" else "")  # type: ignore[attr-defined]
        sources = self._sources_of(name, args, kwargs)
        if name in _TO_PYTHON:
            self.read_by_python = dict.fromkeys(sources, _caller()) | self.read_by_python
        result = self._run(name, function, args, kwargs or {})
        for tensor in pytree.tree_leaves(args[0] if name == "__setitem__" else result):
            if isinstance(tensor, torch.Tensor):
                self.sources[id(tensor)] = (tensor, sources | self._sources_of("", (tensor,), None))
        return result

    def _sources_of(self, name: str, args: tuple[Any, ...], kwargs: object) -> set[str]:
        if name.startswith(_RANDOM):
            return {_DRAWN}
        if name in _OF_SHAPE or name.startswith("new_") or name.endswith("_like"):
            return set()
        read = pytree.tree_leaves(args[:1] if name in _OF_FIRST else (args, kwargs))
        sources = {
            source for each in read if id(each) in self.sources for source in self.sources[id(each)][1]
        }
        # Layer drop, at a rate of 0.
        never = (
            name in ("__lt__", "lt")
            and sources == {_DRAWN}
            and isinstance(args[1], int | float)
            and args[1] == 0
        )
        return set() if never else sources

    def _run(
        self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> object:
        if isinstance(out := kwargs.get("out"), torch.Tensor) and id(out) in self.state:
            result = self._run(name, function, args, kwargs | {"out": None})
            return self._run("copy_", torch.Tensor.copy_, (out, result), {})
        own = self.state.get(id(args[0])) if args else None
        if name in ("data", "detach"):
            alias = detached(args[0])
            if own is not None:
                self.state[id(alias)] = own
            return alias
        if name == "data=":
            name, function = "copy_", torch.Tensor.copy_
        in_place = name in ("__iadd__", "__imul__", "__isub__", "__itruediv__", "__setitem__") or (
            name.endswith("_") and not name.endswith("__")
        )
        if in_place and own is not None:
            with torch.no_grad():
                return function(
                    own, *pytree.tree_map(detached, args[1:]), **pytree.tree_map(detached, kwargs)
                )
        if _is_without_gradients() and name not in _OF_SHAPE:
            kept = 1 if in_place else 0
            args, kwargs = (
                (*args[:kept], *pytree.tree_map(detached, args[kept:])),
                pytree.tree_map(detached, kwargs),
            )
        return REWRITES[name](function, *args, **kwargs) if name in REWRITES else function(*args, **kwargs)
