"""The two ways to bring a model. PyTorch is imported only once one of its modules is given."""

import inspect
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ._arrays import Array, Lent
from ._library import InvalidError, call, ranks
from .program import AnyPath, Program

if TYPE_CHECKING:
    from torch import nn


def export(
    module: "nn.Module",
    example: Mapping[str, Array],
    path: AnyPath,
    *,
    training: bool = True,
    check: bool = True,
) -> None:
    """Writes an ONNX file from which Sluice trains the module as PyTorch would. The module stays as it was.

    `example` has the graph's inputs, in order. With `training`, they have the samples on axis 0, and the file
    records each submodule's present mode. With `check`, a file whose outputs or gradients are not PyTorch's
    is refused.
    """
    from ._export import write

    write(module, example, Path(path), training, check)


def compile(
    source: "nn.Module | AnyPath | None" = None, example: Mapping[str, Array] | None = None, /, **keys: object
) -> Program:
    """`source` is a module, an ONNX file or a Hugging Face folder. Keyword arguments are the job file's keys.

    `example` has a batch of the inputs and targets. Without an `optimizer`, the program only predicts. As
    with DistributedDataParallel, a module first gets rank 0's weights.
    """
    example = {} if example is None else example
    if not isinstance(example, Mapping):
        raise InvalidError(
            f'the example is a {type(example).__name__}, but must be as {{"input": x, "target": y}}'
        )
    given = keys.get("model", {})
    if not isinstance(given, Mapping):
        raise InvalidError(
            "model= takes the keys of a job's `model`; give the model itself as the first argument"
        )
    model = dict(given)
    with tempfile.TemporaryDirectory(prefix="sluice-") as folder:
        if source is not None and not isinstance(source, str | os.PathLike):
            module, source = source, Path(folder, f"{type(source).__name__}.onnx")
            _take_weights_of_rank_0(module)
            export(module, _inputs_among(example, module, keys), source, training="optimizer" in keys)
        if source is not None and os.path.isdir(source):
            model["weights"] = source
        elif source is not None:
            model["onnx"] = {**model.get("onnx", {}), "path": source}
        return Program(keys | {"model": model}, example)


def _inputs_among(
    example: Mapping[str, Array], module: "nn.Module", keys: Mapping[str, Any]
) -> dict[str, Array]:
    """The first is an input even if it is a target too, as an autoencoder's is."""
    loss = keys.get("loss")
    terms = loss if isinstance(loss, list | tuple) else [loss]
    targets = {"target", *(term.get("target") for term in terms if isinstance(term, Mapping))}
    if callable(forward := getattr(module, "forward", None)):
        parameters = inspect.signature(forward).parameters.values()
        targets -= {each.name for each in parameters if each.default is each.empty or loss == "model"}
    return {name: array for i, (name, array) in enumerate(example.items()) if i == 0 or name not in targets}


def _take_weights_of_rank_0(module: "nn.Module") -> None:
    if ranks() == 1:
        return
    state = dict([*module.named_parameters(), *module.named_buffers()])
    on_host = {name: tensor.data.cpu().contiguous() for name, tensor in state.items()}
    call("broadcast", Lent(on_host))
    for name, tensor in state.items():
        tensor.data.copy_(on_host[name])
