"""A compiled job, whose caller brings the batches."""

import os
from collections.abc import Mapping
from ctypes import byref, c_int64
from time import monotonic
from typing import TypeAlias

import numpy as np

from ._arrays import Array, Given, Lent, is_torch
from ._library import ALL_RANKS, THIS_PROCESS, Handle, InvalidError, call, call_here, to_json

AnyPath: TypeAlias = str | os.PathLike[str]
_QUICK_SECONDS = 0.05


class Program:
    """`sluice.compile` makes one. Under a launcher, all ranks make the same calls, unless it is `alone`."""

    def __init__(
        self, job: Mapping[str, object], example: Mapping[str, Array], *, alone: bool = False
    ) -> None:
        self._for_torch = any(map(is_torch, example.values()))
        self._quick: set[object] = set()
        handle = Handle()
        call("open", to_json(job), Lent(example), THIS_PROCESS if alone else ALL_RANKS, byref(handle))
        handle.adopt("close")
        self._open: Handle | None = handle

    def step(self, batch: int = 0, /, **inputs: Array) -> dict[str, Array]:
        """Trains on the whole batch, or with its size as `batch`, on just this rank's `rows` of it."""
        return self._run("step", batch, inputs)

    def evaluate(self, batch: int = 0, /, **inputs: Array) -> dict[str, Array]:
        """Gives the loss and its figures, with the model in evaluation mode."""
        return self._run("evaluate", batch, inputs)

    def predict(self, batch: int = 0, /, **inputs: Array) -> dict[str, Array]:
        """Gives the model's outputs, in evaluation mode."""
        return self._run("predict", batch, inputs)

    def rows(self, batch: int) -> list[int]:
        given = Given()
        call("rows", self._handle(), batch, byref(given))
        return [int(row) for row in given.arrays(for_torch=False)["rows"]]

    def weights(self, *, average: bool = False) -> dict[str, Array]:
        """A whole state_dict. With `average`, that of the optimizer's `ema`."""
        given = Given()
        call("weights", self._handle(), average, byref(given))
        return given.arrays(self._for_torch)

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        on_host = {name: weight.cpu() if is_torch(weight) else weight for name, weight in weights.items()}
        call("set_weights", self._handle(), Lent(on_host))

    def save(self, folder: AnyPath) -> None:
        """Writes a checkpoint, with the optimizer's state, and keeps the last two."""
        call("save", self._handle(), os.fsencode(folder))

    def restore(self, folder: AnyPath) -> int | None:
        """Continues from the folder's newest checkpoint, if any, and returns the steps behind it."""
        step = c_int64()
        call("restore", self._handle(), os.fsencode(folder), byref(step))
        return step.value if step.value >= 0 else None

    def save_onnx(self, path: AnyPath) -> None:
        """Writes the graph for inference, with the present weights."""
        call("save_onnx", self._handle(), os.fsencode(path))

    def close(self) -> None:
        """Frees its memory and threads now."""
        self._open = None

    def _handle(self) -> Handle:
        if self._open is None:
            raise InvalidError("the program is closed")
        return self._open

    def _run(self, name: str, batch: int, inputs: dict[str, Array]) -> dict[str, Array]:
        if not isinstance(batch, int | np.integer):
            raise InvalidError(
                f"{name} was given a {type(batch).__name__}, but takes tensors by name, as in {name}(**batch)"
            )
        first = next(iter(inputs.values()), None)
        kind = (name, batch, getattr(first, "shape", None))
        given = Given()
        start = monotonic()
        # A thread would take longer than a small step. The first of each kind may have to compile.
        quick = kind in self._quick
        (call_here if quick else call)(name, self._handle(), Lent(inputs), batch, byref(given))
        if quick != (monotonic() - start < _QUICK_SECONDS):
            self._quick ^= {kind}
        return given.arrays(is_torch(first))
