"""Traces a module in each of its modes, and joins the results into one ONNX model."""

import dataclasses
import io
import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import onnx
import torch
from onnx import helper, numpy_helper
from torch import nn

from .._library import InvalidError
from .recording import Recording
from .rewrites import DETACH
from .subject import Subject

OPSET, IR_VERSION, FORMAT = 20, 9, 1
TRAINING = "training/"


@dataclasses.dataclass
class Graphs:
    """A model without its initialisers."""

    model: onnx.ModelProto

    def nodes(self) -> list[onnx.NodeProto]:
        graphs = [self.model.graph, *(training.algorithm for training in self.model.training_info)]
        return [node for graph in graphs for node in graph.node]

    def save(self, path: Path, state: Mapping[str, torch.Tensor]) -> None:
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        tensors = {name: state[name] for name in set(_first_names(state).values())}
        for name in sorted(tensors):
            model.graph.initializer.append(
                numpy_helper.from_array(tensors[name].detach().cpu().numpy(), name)
            )
        large = sum(each.nbytes for each in tensors.values()) + self.model.ByteSize() > 2e9
        data = path.with_name(f"{path.name}.data")
        if large:
            data.unlink(missing_ok=True)  # It would be appended to.
        onnx.save_model(model, path, "protobuf", save_as_external_data=large, location=data.name)


def nodes_in(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    return (node for each in graphs_in(graph) for node in each.node)


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def _first_names(state: Mapping[str, torch.Tensor]) -> dict[str, str]:
    first: dict[int, str] = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in state.items()}


class _Traced(nn.Module):  # type: ignore[misc]
    """Gives the outputs, and then the state that the call has changed."""

    def __init__(self, subject: Subject, strict: bool) -> None:
        super().__init__()
        self.subject = subject
        self.strict = strict
        self.training = subject.training
        self.outputs: list[str] = []
        self.updated: list[str] = []

    def _tensors(self) -> dict[str, torch.Tensor]:
        """Also the buffers that no state_dict has, but not those that BatchNormalization updates."""
        norms = [each for each in self.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]
        running = {id(tensor) for norm in norms for tensor in (norm.running_mean, norm.running_var)}
        named = [*self.subject.named_parameters(), *self.subject.named_buffers()]
        return {name.removeprefix("model."): tensor for name, tensor in named if id(tensor) not in running}

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        torch._C._jit_set_onnx_log_enabled(False)  # A failure would print the whole graph.
        before = self._tensors()
        versions = {name: tensor._version for name, tensor in before.items()}
        with Recording(inputs, before) as recording:
            outputs = self.subject(*inputs)
        after = self._tensors()
        self.outputs = list(outputs)
        self.updated = [
            name for name, old in before.items() if after[name] is not old or old._version != versions[name]
        ]
        if not outputs:
            raise InvalidError("the model's forward gives no tensor")
        if self.strict:
            recording.check(set(self.updated))
        for name in self.updated:
            if not self.training or name not in self.subject.state():
                raise InvalidError(
                    f"the forward changes {name}, but may change only what is in the state_dict, "
                    "and only in training"
                )
        return *outputs.values(), *(after[name] for name in self.updated)


def _rename(graph: onnx.GraphProto, rename: Callable[[str], str]) -> None:
    for each in graphs_in(graph):
        each.ClearField("value_info")
        for part in (*each.input, *each.output, *each.initializer):
            part.name = rename(part.name)
        for node in each.node:
            node.name = node.name.removeprefix("/subject/model")
            for names in (node.input, node.output):
                names[:] = [rename(name) for name in names]


def _trace_mode(
    subject: Subject, inputs: Mapping[str, torch.Tensor], training: bool, any_batch: bool, strict: bool
) -> tuple[onnx.GraphProto, list[str]]:
    """A graph whose values are named for its mode, and the state whose updates are its last outputs."""
    stored = io.BytesIO()
    with subject.trial(training), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are about what is checked here.
        traced = _Traced(subject, strict)
        try:
            torch.onnx.export(
                traced,
                tuple(tensor.clone() for tensor in inputs.values()),
                stored,
                input_names=list(inputs),
                dynamic_axes={name: {0: "batch"} for name in inputs} if any_batch else None,
                dynamo=False,
                opset_version=OPSET,
                training=torch.onnx.TrainingMode.PRESERVE,
                do_constant_folding=False,
                export_params=False,
                keep_initializers_as_inputs=True,
            )
        except InvalidError:
            raise
        except (RuntimeError, IndexError) as error:
            # The rest is pages of the exporter's own graph.
            reason = re.split(r"\n|Please feel free|\[Caused by", str(error))[0].strip()
            raise InvalidError(f"PyTorch cannot export the model: {reason}") from (
                None if isinstance(error, torch.onnx.OnnxExporterError) else error
            )
    graph = onnx.load_from_string(stored.getvalue()).graph
    prefix = TRAINING if training else "evaluation/"
    shared = {
        port.name: port.name.removeprefix("subject.").removeprefix("model.") for port in graph.input
    } | {"": ""}
    _rename(graph, lambda name: shared.get(name, f"{prefix}value {name}"))
    graph.ClearField("input")
    names = [TRAINING * training + name for name in traced.outputs] + [
        f"{prefix}next {name}" for name in traced.updated
    ]
    for port, name in zip(graph.output, names, strict=True):
        graph.node.append(helper.make_node("Identity", [port.name], [name], name))
        port.name = name
    return graph, traced.updated


def trace(
    subject: Subject, inputs: Mapping[str, torch.Tensor], training: bool, any_batch: bool, strict: bool
) -> Graphs:
    graph, updated = _trace_mode(subject, inputs, False, any_batch, strict)
    state = subject.state()
    for name in [*inputs, *(port.name for port in graph.output)]:
        if name in state or [*inputs, *(port.name for port in graph.output)].count(name) > 1:
            raise InvalidError(f'"{name}" names two of the inputs, outputs and weights; rename one')
    for name, tensor in inputs.items():
        dtype = helper.np_dtype_to_tensor_dtype(tensor.cpu().numpy().dtype)
        shape = ["batch", *tensor.shape[1:]] if any_batch else tensor.shape
        graph.input.append(helper.make_tensor_value_info(name, dtype, shape))
    model = helper.make_model(
        graph, producer_name="pytorch", ir_version=IR_VERSION, opset_imports=[helper.make_opsetid("", OPSET)]
    )
    if training:
        algorithm, updated = _trace_mode(subject, inputs, True, any_batch, strict)
        bindings = [(name, f"{TRAINING}next {name}") for name in updated]
        model.training_info.append(helper.make_training_info(algorithm, bindings, None, None))

    detached = []
    for each in (model.graph, *(info.algorithm for info in model.training_info)):
        for node in nodes_in(each):
            if node.op_type == DETACH:
                node.op_type, node.domain = "Identity", ""
                detached.append(node.output[0])
    first = _first_names(state)
    parameters = [name for name in dict.fromkeys(first.values()) if isinstance(state[name], nn.Parameter)]
    trained = [name for name in parameters if state[name].requires_grad and name not in updated]
    record = {
        "format": FORMAT,
        "trained": trained,
        "frozen": sorted(set(parameters) - set(trained)),
        "ties": {name: own for name, own in first.items() if name != own},
        "detached": detached,
    }
    helper.set_model_props(model, {"sluice.export": json.dumps(record)})
    return Graphs(model)
