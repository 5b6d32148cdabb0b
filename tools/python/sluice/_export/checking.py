"""Compares what the engine makes of the graphs with what PyTorch computes."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx
import torch
from onnx import helper, numpy_helper

from ..program import Program
from .fixed_draws import FixedDraws, fix_draws
from .graphs import TRAINING, Graphs, trace
from .subject import Subject
from .taps import Tapped

Inputs = Mapping[str, torch.Tensor]
Measures = dict[tuple[str, str], torch.Tensor]  # By kind and name.

OUTPUT, TRAINING_OUTPUT, STATE, GRADIENT = "output", "output in training", "value after a step", "gradient"
# Of a tensor's norm. One ReLU that rounds to the other side moves a gradient much more than a result.
TOLERANCES = {OUTPUT: 1e-3, TRAINING_OUTPUT: 1e-3, STATE: 1e-3, GRADIENT: 2e-2}
# A deep model magnifies rounding, so more is allowed where nudging its parameters by this changes as much.
NUDGE, NOISE_FACTOR = 4e-6, 10
# With it, a step of SGD shows the gradient's digits and not the weight's.
RATE = 2**20


@dataclasses.dataclass
class Difference:
    kind: str
    name: str
    size: str


@contextlib.contextmanager
def without_zeros(subject: Subject) -> Iterator[None]:
    """A layer that begins as zeros would hide the gradients of all before it."""
    generator = torch.Generator().manual_seed(0)
    zeros = [(each, each.data) for each in subject.parameters() if each.requires_grad and not each.any()]
    try:
        for parameter, values in zeros:
            parameter.data = 0.02 * torch.randn(values.shape, generator=generator).to(values)
        yield
    finally:
        for parameter, values in zeros:
            parameter.data = values


def _cotangents(outputs: Inputs) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(output.shape, generator=generator)
        for name, output in outputs.items()
        if output.is_floating_point() and not name.startswith(Tapped.PREFIX)
    }


def _in_pytorch(subject: Subject, inputs: Inputs, training: bool, nudged: bool) -> Measures:
    measures: Measures = {}
    for mode in (False, True)[: 1 + training]:
        with subject.trial(mode):
            torch.manual_seed(0)
            for parameter in subject.parameters() if nudged else ():
                parameter.data.mul_(1 + NUDGE * torch.randn_like(parameter))
            with FixedDraws():
                outputs = subject(*(tensor.clone() for tensor in inputs.values()))
            measures |= {
                (TRAINING_OUTPUT if mode else OUTPUT, name): value.detach().clone()
                for name, value in outputs.items()
            }
            if not mode:
                continue
            state = subject.state()
            trained = {
                name: tensor for name, tensor in state.items() if tensor.requires_grad and tensor.is_leaf
            }
            measures |= {
                (STATE, name): tensor.detach().clone()
                for name, tensor in state.items()
                if name not in trained
            }
            probe = sum((outputs[name].cpu() * each).sum() for name, each in _cotangents(outputs).items())
            gradients = torch.autograd.grad(probe, list(trained.values()), materialize_grads=True)
            measures |= {
                (GRADIENT, name): each.to_dense() for name, each in zip(trained, gradients, strict=True)
            }
    return {key: value.cpu() for key, value in measures.items()}


def _add_probe(training: onnx.TrainingInfoProto, outputs: Inputs) -> dict[str, torch.Tensor]:
    """Adds the output "probe", and keeps the others in the further state that it returns."""
    graph = training.algorithm

    def add(op_type: str, *inputs: str, **attributes: object) -> str:
        graph.node.append(helper.make_node(op_type, inputs, [f"probe {len(graph.node)}"], **attributes))
        return str(graph.node[-1].output[0])

    terms = [
        add(
            "ReduceSum",
            add("Mul", TRAINING + name, add("Constant", value=numpy_helper.from_array(each.numpy()))),
            keepdims=0,
        )
        for name, each in _cotangents(outputs).items()
    ]
    graph.node.append(helper.make_node("Sum", terms, [f"{TRAINING}probe"]))
    graph.output.append(helper.make_tensor_value_info(f"{TRAINING}probe", onnx.TensorProto.FLOAT, []))
    for name in outputs:
        training.update_binding.add(
            key=f"seen {name}", value=add("Cast", TRAINING + name, to=onnx.TensorProto.FLOAT)
        )
    return {f"seen {name}": torch.zeros(output.shape) for name, output in outputs.items()}


def _in_engine(subject: Subject, graphs: Graphs, inputs: Inputs, expected: Measures) -> Measures:
    model = onnx.ModelProto()
    model.CopyFrom(graphs.model)
    state = {name: tensor.cpu() for name, tensor in subject.state().items()}
    inputs = {name: tensor.cpu() for name, tensor in inputs.items()}
    outputs = {name: value for (kind, name), value in expected.items() if kind == TRAINING_OUTPUT}
    fix_draws(model.graph)
    updated = {binding.key for training in model.training_info for binding in training.update_binding}
    seen = {}
    for training in model.training_info:
        fix_draws(training.algorithm)
        seen = _add_probe(training, outputs)
    with tempfile.TemporaryDirectory(prefix="sluice-") as folder:
        path = Path(folder, f"{type(subject.model).__name__}.onnx")
        Graphs(model).save(path, subject.state() | seen)
        job = {"model": {"onnx": {"path": path}}, "device": "cpu"}
        measures = {
            (OUTPUT, name): value
            for name, value in Program(job, inputs, alone=True).predict(**inputs).items()
        }
        if not model.training_info:
            return measures
        program = Program(
            job | {"loss": [{"kind": "model", "output": "probe"}], "optimizer": {"sgd": {"lr": RATE}}},
            inputs,
            alone=True,
        )
    program.step(**inputs)
    after = program.weights()
    for kind, name in expected:
        if kind == GRADIENT:
            measures[kind, name] = (state[name].detach() - after[name]) / RATE * (name not in updated)
        elif kind != OUTPUT:
            measures[kind, name] = after[name if kind == STATE else f"seen {name}"]
    return measures


def _distance(a: torch.Tensor, b: torch.Tensor) -> float:
    if a.shape != b.shape:
        return torch.inf  # type: ignore[no-any-return]
    same = (a == b) | (a.isnan() & b.isnan())
    return float((a.double() - b.double()).masked_fill(same, 0).nan_to_num(torch.inf, torch.inf).norm())


def check_against_pytorch(subject: Subject, graphs: Graphs, inputs: Inputs) -> list[Difference]:
    training = bool(graphs.model.training_info)
    expected = _in_pytorch(subject, inputs, training, nudged=False)
    actual = _in_engine(subject, graphs, inputs, expected)
    norms = {key: float(value.double().nan_to_num(0, 0, 0).norm()) for key, value in expected.items()}
    errors = {key: _distance(value, actual[key]) for key, value in expected.items()}
    suspects = [key for key in expected if errors[key] > TOLERANCES[key[0]] * norms[key]]
    if not suspects:
        return []
    nudged = _in_pytorch(subject, inputs, training, nudged=True)
    # A gradient that is zero but for rounding has no digits to compare.
    floor = 1e-6 * max((norm for (kind, _), norm in norms.items() if kind == GRADIENT), default=0)
    return [
        Difference(*key, f"by {errors[key]:.3g}, where its norm is {norms[key]:.3g}")
        for key in suspects
        if errors[key] > NOISE_FACTOR * _distance(expected[key], nudged[key]) + floor * (key[0] == GRADIENT)
    ]


def explain(subject: Subject, inputs: Inputs, training: bool, differences: list[Difference]) -> str:
    """Exports the module again, with a tap on each layer, to name the first that differs."""
    tapped = Tapped(subject.model, subject.input_names)
    _in_pytorch(tapped, inputs, training, nudged=False)  # It learns its layers.
    found = check_against_pytorch(
        tapped, trace(tapped, inputs, training, any_batch=False, strict=False), inputs
    )
    forward = [each for each in found if each.kind != GRADIENT]
    first = forward[0] if forward else max(found or differences, key=lambda each: tapped.turn_of(each.name))
    return (
        f"the export is not PyTorch's model: it first differs at {tapped.describe(first.name)}, "
        f"whose {first.kind} differs {first.size}. "
        f"The cause is there, or in the code that runs just {'before' if forward else 'after'} it"
    )
