"""Makes PyTorch and a graph draw the same "random" numbers, so that their results can be compared."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch.utils._python_dispatch import TorchDispatchMode

from .graphs import graphs_in

# With this, dropout and stochastic depth keep everything, and still scale it.
UNIFORM, NORMAL = 0.01, 0.5


class FixedDraws(TorchDispatchMode):  # type: ignore[misc]
    def __torch_dispatch__(
        self,
        function: Any,  # noqa: ANN401
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        result = function(*args, **(kwargs or {}))
        name = function.overloadpacket.__name__
        given = {each.name: each.default_value for each in function._schema.arguments}
        given |= dict(zip(given, args, strict=False)) | (kwargs or {})
        if name == "native_dropout" and given["train"]:
            return args[0] / (1 - given["p"]), torch.ones_like(result[1])
        if name in ("bernoulli", "bernoulli_"):
            value = torch.as_tensor(given.get("p", args[0])) > UNIFORM
        elif name in ("normal", "normal_", "randn", "randn_like"):
            value = given.get("mean", 0) + given.get("std", 1) * NORMAL
        elif name in ("rand", "rand_like", "randint", "randint_like", "uniform_"):
            low = given.get("from", given.get("low", 0))
            value = low + (given.get("to", given.get("high", 1)) - low) * UNIFORM
            value = math.floor(value) if name.startswith("randint") else value
        elif name == "exponential_":
            value = -math.log(1 - UNIFORM) / given["lambd"]
        else:
            return result
        return result.copy_(torch.as_tensor(value))


def _fixed(node: onnx.NodeProto, add: Callable[..., str]) -> None:
    given = {each.name: helper.get_attribute_value(each) for each in node.attribute}

    def constant(value: object, dtype: type = np.float32) -> str:
        return add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    if node.op_type == "Dropout":
        result = add("Div", node.input[0], add("Sub", constant(1), node.input[1]))
    elif node.op_type == "Bernoulli":
        result = add("CastLike", add("Less", constant(UNIFORM), node.input[0]), node.input[0])
    else:
        low = given.get("low", 0)
        uniform = low + (given.get("high", 1) - low) * UNIFORM
        value = (
            uniform if "Uniform" in node.op_type else given.get("mean", 0) + given.get("scale", 1) * NORMAL
        )
        result = add(
            "Expand",
            constant(value),
            add("Shape", *node.input) if node.input else constant(given["shape"], np.int64),
        )
    add("Cast", result, to=given["dtype"]) if "dtype" in given else add("Identity", result)


def fix_draws(graph: onnx.GraphProto) -> None:
    nodes: list[onnx.NodeProto] = []

    def add(op_type: str, *inputs: str, **attributes: object) -> str:
        nodes.append(
            helper.make_node(op_type, inputs, [f"{node.output[0]} {len(nodes)}"], node.name, **attributes)
        )
        return str(nodes[-1].output[0])

    # From the innermost, since a graph's nodes are copied with their subgraphs.
    for each in reversed(list(graphs_in(graph))):
        nodes.clear()
        for node in each.node:
            if node.op_type.startswith("Random") or node.op_type in ("Bernoulli", "Dropout"):
                _fixed(node, add)
                nodes[-1].output[0] = node.output[0]
            else:
                nodes.append(node)
        each.CopyFrom(helper.make_graph(nodes, each.name, each.input, each.output, each.initializer))
