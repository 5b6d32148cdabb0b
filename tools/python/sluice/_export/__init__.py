"""sluice.export. docs/python.md describes the file."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn

from .._arrays import Array
from .._library import InvalidError
from .attributes import check_attributes
from .checking import check_against_pytorch, explain, without_zeros
from .graphs import Graphs, trace
from .subject import Subject

# A traced 1 may pass for any size, and a third row shows that the batch has not been built in.
TRACED_ROWS, CHECKED_ROWS = 2, 3


def write(module: nn.Module, example: Mapping[str, Array], path: Path, training: bool, check: bool) -> None:
    inputs = _inputs_for(module, example, training)
    if not path.parent.is_dir() or path.is_dir():
        raise InvalidError(f"{path} must be a file in a folder that exists")
    subject = Subject(getattr(module, "_orig_mod", module), list(inputs))
    with without_zeros(subject):
        if check:
            check_attributes(subject, inputs, training)
        graphs = _for_any_batch(subject, inputs, training, check) if _have_rows(inputs) else None
        if graphs is None:
            graphs = trace(subject, inputs, training, any_batch=False, strict=check)
            if check and (difference := check_against_pytorch(subject, graphs, inputs)):
                raise InvalidError(explain(subject, inputs, training, difference))
    graphs.save(path, subject.state())


def _have_rows(inputs: Mapping[str, torch.Tensor]) -> bool:
    sizes = {len(tensor) if tensor.dim() else 0 for tensor in inputs.values()}
    return len(sizes) == 1 and 0 not in sizes


def _inputs_for(module: nn.Module, example: Mapping[str, Array], training: bool) -> dict[str, torch.Tensor]:
    if not isinstance(module, nn.Module):
        raise InvalidError(f"the model is a {type(module).__name__}, but must be a torch.nn.Module")
    if isinstance(module, torch.jit.ScriptModule):
        raise InvalidError("the model is scripted or traced; give the module that it was made from")
    if not isinstance(example, Mapping) or not example:
        raise InvalidError('the example must name the inputs, as {"input": x} does')
    for name, parameter in module.named_parameters():
        if parameter.dtype != torch.float32:
            raise InvalidError(
                f"{name} is {parameter.dtype}; export module.float(), and set the job's `precision`"
            )
    device = next((parameter.device for parameter in module.parameters()), None)
    inputs = {name: torch.as_tensor(array, device=device).detach() for name, array in example.items()}
    if training and not _have_rows(inputs):
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in inputs.items())
        raise InvalidError(f"the inputs are {shapes}, but for training each must have the samples on axis 0")
    return {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in inputs.items()}


def _for_any_batch(
    subject: Subject, inputs: Mapping[str, torch.Tensor], training: bool, check: bool
) -> Graphs | None:
    def rows(count: int) -> dict[str, torch.Tensor]:
        return {name: tensor[torch.arange(count) % len(tensor)] for name, tensor in inputs.items()}

    try:
        graphs = trace(subject, rows(TRACED_ROWS), training, any_batch=True, strict=check)
        # Python may have read the size, and done alike for these few rows what it does otherwise for more.
        many = len(next(iter(inputs.values()))) > CHECKED_ROWS
        if many and trace(subject, inputs, training, any_batch=True, strict=check).nodes() != graphs.nodes():
            return None
        return None if check and check_against_pytorch(subject, graphs, rows(CHECKED_ROWS)) else graphs
    except Exception:
        return None  # Any fault but that of the batch's size shows again with the example itself.
