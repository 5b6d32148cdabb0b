"""Writes exports/: small models from PyTorch's exporters with PyTorch's results, and one node of each kind
with ONNX Runtime's.

    tools/pytorch --onnx test/job/onnx/make_expected.py
"""

import collections
import pathlib

import numpy as np
import onnx
import onnxruntime
import safetensors.numpy
import safetensors.torch
import torch
import torchvision
from onnx import helper, numpy_helper
from torch import nn
from torch.nn import functional

FOLDER = pathlib.Path(__file__).parent / "exports"
STEPS = 3
BATCH = 7
RECIPE = {"do_constant_folding": False, "training": torch.onnx.TrainingMode.PRESERVE}


class Mixed(nn.Module):
    """Layers of every family, with a class token and a mask."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(4, momentum=0.3)
        self.up = nn.ConvTranspose2d(4, 4, 3, stride=2, output_padding=1, groups=2)
        self.group = nn.GroupNorm(2, 4)
        self.token = nn.Parameter(torch.randn(1, 1, 4))
        self.layer = nn.LayerNorm(4)
        self.twin = nn.LayerNorm(4)
        self.qkv = nn.Linear(4, 12, bias=False)
        self.register_buffer("mask", torch.full((10, 10), -torch.inf).triu(3))
        self.head = nn.Linear(4, 10)

    def forward(self, x):
        x = functional.max_pool2d(functional.hardswish(self.norm(self.conv(x))), 3, 2, ceil_mode=True)
        x = functional.avg_pool2d(self.up(functional.pad(x, (1, 0, 0, 1), "reflect")), 3, 2, 1, False, False)
        x = functional.interpolate(functional.silu(self.group(x)), scale_factor=2)
        x = functional.max_pool2d(functional.relu6(x * 4), 2, 1, dilation=2)
        x = functional.interpolate(x, size=(3, 3), mode="bilinear").flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], dim=1)
        q, k, v = self.qkv(self.layer(x)).reshape(x.shape[0], 10, 3, 2, 2).permute(2, 0, 3, 1, 4)
        attended = (q @ k.transpose(2, 3) + self.mask).softmax(-1) @ v
        x = self.twin(x + attended.transpose(1, 2).flatten(2))
        return self.head(functional.gelu(x[:, ::3]).mean(1) + x[:, 0].relu() ** 2)


def export(model, name, batch, **options):
    path = FOLDER / f"{name}.onnx"
    example = (torch.randn(batch, 3, 8, 8),)
    torch.onnx.export(model, example, path, input_names=["x"], output_names=["y"], verbose=False, **options)
    # The newer exporter records source paths.
    stored = onnx.load(path, load_external_data=False)
    graph = stored.graph
    for part in [graph, *graph.node, *graph.input, *graph.output, *graph.initializer]:
        part.ClearField("metadata_props")
    graph.ClearField("value_info")
    path.write_bytes(stored.SerializeToString())


def write_exports():
    torch.manual_seed(0)
    model = Mixed()
    expected = {f"x{step}": torch.randn(BATCH, 3, 8, 8) for step in range(STEPS)}
    expected |= {f"y{step}": torch.randint(10, (BATCH,)) for step in range(STEPS)}

    # The first export moves the running statistics, so that they matter.
    dynamic = {"dynamo": False, "dynamic_axes": {"x": {0: "batch"}}}
    export(model, "recipe", 2, **RECIPE, **dynamic)
    start = {name: value.clone() for name, value in model.eval().state_dict().items()}
    expected["served"] = model(expected["x0"]).detach()
    export(model, "folded", 2, opset_version=13, **dynamic)
    export(model, "fixed", 1, dynamo=False)
    export(model, "dynamo", 2, dynamo=True, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))

    optimizer = torch.optim.SGD(model.double().train().parameters(), lr=0.05, momentum=0.5)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(expected[f"x{step}"].double()), expected[f"y{step}"])
        loss.backward()
        optimizer.step()
        expected[f"loss{step}"] = loss.detach()
    for name, value in model.state_dict().items():
        if name != "mask" and value.is_floating_point():
            expected[f"update/{name}"] = value - start[name]
    safetensors.torch.save_file(expected, FOLDER / "pytorch.safetensors")


class Words(nn.Module):
    """Has a buffer, a scalar parameter, and linear layers whose weights both exporters transpose."""

    def __init__(self, tied=False, equal_norms=False, scale=1.5):
        super().__init__()
        self.embed = nn.Embedding(6, 4)
        self.norms = nn.ModuleList([nn.LayerNorm(4), nn.LayerNorm(4)])
        self.mlp = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4, bias=False))
        self.head = nn.Linear(4, 6, bias=False)
        self.scale = nn.Parameter(torch.tensor(scale))
        self.register_buffer("shift", torch.randn(4))
        if tied:
            self.head.weight = self.embed.weight
        if not equal_norms:
            for parameter in self.norms.parameters():
                nn.init.normal_(parameter)

    def forward(self, x):
        return self.head(self.norms[1](self.mlp(self.norms[0](self.embed(x) + self.shift)))) * self.scale


class SpelledOutRmsNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def norms():
    model = nn.Sequential(
        *(nn.Conv2d(2, 2, 1), torchvision.ops.FrozenBatchNorm2d(2), nn.Tanh(), nn.Conv2d(2, 2, 1)),
        *(nn.BatchNorm2d(2), nn.GroupNorm(1, 2), nn.Flatten(), SpelledOutRmsNorm(), nn.Linear(8, 6)),
    )
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    model[4].eval()
    return model


def write_weights():
    """Exports that show which tensors train, each with PyTorch's state after one step at a rate of 1."""
    torch.manual_seed(0)
    words = torch.randint(6, (2, 3)), torch.randint(6, (2, 3))
    images = torch.randn(2, 2, 2, 2), torch.randint(6, (2,))
    older, newer = {"dynamo": False}, {"dynamo": True, "external_data": False}
    expected = {}
    for name, model, (x, y), options in [
        ("older", Words(), words, older),
        ("older_tied", Words(tied=True), words, older),
        ("older_norms", norms(), images, older),
        ("recipe_norms", norms(), images, older | RECIPE),
        ("newer_tied", Words(tied=True), words, newer),
        ("newer_equal", Words(equal_norms=True), words, newer),
        ("newer_scale_1", Words(scale=1.0), words, newer),
        ("newer_norms", norms(), images, newer),
        ("unoptimised", Words(tied=True, equal_norms=True, scale=1.0), words, newer | {"optimize": False}),
        ("recipe_words", Words(), words, older | RECIPE),
    ]:
        path = FOLDER / f"{name}.onnx"
        torch.onnx.export(model, (x,), path, input_names=["x"], output_names=["y"], verbose=False, **options)
        stored = onnx.load(path)
        for node in stored.graph.node:
            kept = [entry for entry in node.metadata_props if entry.key.endswith(("fx_node", "name_scopes"))]
            node.ClearField("metadata_props")  # The others have source paths.
            node.metadata_props.extend(kept)
        onnx.save(stored, path)
        if name in ("recipe_words", "recipe_norms", "newer_tied", "unoptimised"):
            functional.cross_entropy(model(x).flatten(0, -2), y.flatten()).backward()
            torch.optim.SGD(model.parameters(), lr=1).step()
            state = {"x": x, "y": y} | model.state_dict()
            expected |= {f"{name}/{key}": value.clone() for key, value in state.items()}
    safetensors.torch.save_file(expected, FOLDER / "trained.safetensors")


def write_types():
    """A line for each operator, with the element types that any opset allows for each of its inputs."""
    names = {"f32": "float", "i64": "int64", "i32": "int32", "u8": "uint8", "bool": "bool"}
    lines = []
    for op in sorted({node.op_type for node in onnx.load(FOLDER / "operators.onnx").graph.node}):
        allowed = collections.defaultdict(set)
        for schema in onnx.defs.get_all_schemas_with_history():
            if schema.name == op:
                for i, port in enumerate(onnx.defs.get_schema(op, max(schema.since_version, 13)).inputs):
                    allowed[i] |= set(port.types)
        columns = (",".join(n for n in names if f"tensor({names[n]})" in allowed[i]) for i in sorted(allowed))
        lines.append(" ".join([op, *columns]) + "\n")
    (FOLDER / "types.txt").write_text("".join(lines))


def floats(*values):
    return np.array(values, np.float32)


def ints(*values):
    return np.array(values, np.int64)


def operator_cases():
    """Each is an operator, its inputs (the name of one of the model's, or a constant), and attributes."""
    unary = """Abs Ceil Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu
        Mish Neg Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus Tan Tanh Softmax LogSoftmax
        Flatten Transpose Size"""
    yield from ((op, ["m"], {}) for op in unary.split())
    binary = "Add Sub Mul Div Max Min Sum Mean Less LessOrEqual Greater GreaterOrEqual Equal PRelu"
    yield from ((op, ["m", floats(0.5, -2, 3, 1.5)], {}) for op in binary.split())
    yield from ((op, ["b", np.array([True, False, True, False])], {}) for op in ("And", "Or", "Xor"))
    for op in ("Max", "Min", "Mean", "Sum", "L1", "L2", "SumSquare"):
        yield f"Reduce{op}", ["x", ints(-1, 1)], {"keepdims": 0}
    yield from ((op, [floats(0.5, 7)], {}) for op in ("Log", "Sqrt"))
    yield from (("Pow", ["m", np.float32(exponent)], {}) for exponent in (2, 3, -2))
    yield from (
        (op, ["n"], {"axis": 1, "select_last_index": k}) for op in ("ArgMax", "ArgMin") for k in (0, 1)
    )
    yield from (("Mod", ["n", ints(3, -3, 2, -2)], {"fmod": fmod}) for fmod in (0, 1))
    yield from (("Cast", ["m"], {"to": to}) for to in (6, 9, 10))
    yield from (("Pad", ["m", ints(1, -1, 2, 2)], {"mode": mode}) for mode in ("reflect", "edge", "constant"))
    for reduction in ("add", "mul", "max", "min"):
        yield "ScatterND", ["m", ints([0, 1], [-1, 2], [0, 1]), floats(2, -3, 4)], {"reduction": reduction}
    for mode in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric"):
        yield (
            "Resize",
            ["x", None, floats(1, 1, 0.7, 1.3)],
            {"mode": "linear", "coordinate_transformation_mode": mode},
        )
    for mode in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"):
        yield "Resize", ["x", None, None, ints(1, 2, 10, 3)], {"nearest_mode": mode}
    crop = {
        "mode": "linear",
        "coordinate_transformation_mode": "tf_crop_and_resize",
        "extrapolation_value": 9.0,
    }
    ceil = {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 0, 1], "ceil_mode": 1}
    weight = np.linspace(-1, 2, 24, dtype=np.float32).reshape(2, 2, 2, 3)
    grid = weight.reshape(1, 3, 4, 2) / 2
    pair = [floats(2, -1), floats(0.5, 1)]
    yield from [
        ("Not", ["b"], {}),
        ("Where", ["b", "m", floats(7)], {}),
        ("Clip", ["m", None, np.float32(0.5)], {}),
        ("Gelu", ["m"], {"approximate": "tanh"}),
        ("Pow", ["n", ints(0, 1, 2, 13)], {}),
        ("Div", ["n", ints(-2)], {}),
        ("CastLike", ["n", "m"], {}),
        ("Shape", ["x"], {"start": -3, "end": 9}),
        ("Range", [np.int64(9), np.int64(-2), np.int64(-4)], {}),
        ("ConstantOfShape", [ints(2, 1)], {"value": numpy_helper.from_array(ints(5))}),
        ("Reshape", ["x", ints(0, -1, 3)], {}),
        ("Squeeze", ["x"], {}),
        ("Unsqueeze", ["m", ints(-1, 0)], {}),
        ("Expand", ["m", ints(2, 1, 1)], {}),
        ("Tile", ["m", ints(2, 3)], {}),
        ("Concat", ["n", "n"], {"axis": -1}),
        ("Split", ["x"], {"axis": 2, "num_outputs": 3, "outputs": 3}),
        ("Slice", ["x", ints(-1, 1), ints(-(2**63), 2**63 - 1), ints(3, 2), ints(-2, 3)], {}),
        ("Pad", ["m", ints(3, 1), None, ints(-1)], {"mode": "wrap"}),
        ("Pad", ["m", ints(1, 0, 0, 1), np.float32(4)], {}),
        ("Trilu", ["m", np.int64(-1)], {"upper": 0}),
        ("Gather", ["x", ints([0, -1], [2, 2])], {"axis": 2}),
        ("GatherElements", ["m", ints([0, -1], [2, 2])], {"axis": 1}),
        ("GatherND", ["m", ints([3], [-2], [0])], {"batch_dims": 1}),
        ("ScatterND", ["n", ints([2]), ints([9, 8, 7, 6])], {}),
        ("CumSum", ["m", np.int64(-1)], {"exclusive": 1, "reverse": 1}),
        ("DepthToSpace", [weight.reshape(1, 8, 1, 3)], {"blocksize": 2}),
        ("DepthToSpace", [weight.reshape(1, 8, 1, 3)], {"blocksize": 2, "mode": "CRD"}),
        ("SpaceToDepth", [weight.reshape(1, 2, 2, 6)], {"blocksize": 2}),
        ("MatMul", ["x", floats(1, 2, 3, 4, 5, 6)], {}),
        ("Gemm", ["m", "m", floats(1, 2, 3, 4)], {"transA": 1, "alpha": 0.5, "beta": 2.0}),
        ("LayerNormalization", ["m", floats(1, 2, 3, 4)], {"axis": 0, "outputs": 3}),
        ("RMSNormalization", ["m", floats(1, 2, 3, 4)], {}),
        ("Attention", ["x", *[weight.reshape(1, 1, 4, 6)] * 2, np.tri(5, 4, 1, bool)], {}),
        ("Attention", [weight.reshape(2, 3, 4)] * 3, {"q_num_heads": 2, "kv_num_heads": 2, "is_causal": 1}),
        ("InstanceNormalization", ["x", *pair], {}),
        ("GroupNormalization", ["x", *pair], {"num_groups": 1}),
        ("GlobalAveragePool", ["x"], {}),
        ("GlobalMaxPool", ["x"], {}),
        ("Conv", ["x", weight, pair[0]], {"auto_pad": "SAME_LOWER", "strides": [2, 2]}),
        ("ConvTranspose", ["x", weight], {"auto_pad": "SAME_UPPER", "strides": [1, 2]}),
        ("AveragePool", ["x"], ceil),
        ("AveragePool", ["x"], {**ceil, "count_include_pad": 1}),
        ("MaxPool", ["x"], ceil),
        ("MaxPool", ["x"], {**ceil, "storage_order": 1, "outputs": 2}),
        ("MaxPool", [weight.reshape(1, 2, 12)], {"kernel_shape": [3], "strides": [2], "pads": [1, 1]}),
        ("Resize", ["x", None, floats(0.6, 0.5)], {"mode": "cubic", "antialias": 1, "axes": [2, 3]}),
        ("Resize", ["x", None, None, ints(1, 2, 7, 4)], {"mode": "cubic", "exclude_outside": 1}),
        ("Resize", ["x", None, None, ints(3, 9)], {"axes": [2, 3], "keep_aspect_ratio_policy": "not_larger"}),
        ("Resize", ["x", floats(0, 0, 0.3, 0.1, 1, 1, 1.2, 0.8), None, ints(1, 2, 3, 3)], crop),
        ("AffineGrid", [weight[0, :1], ints(1, 2, 2, 3)], {"align_corners": 1}),
        ("GridSample", ["x", grid], {"mode": "cubic", "padding_mode": "reflection"}),
    ]  # fmt: skip
    yield from ((op, ["u"], {}) for op in ("Acos", "Asin", "Atanh", "Cosh", "Sinh"))
    unary = "Asinh Atan Celu Hardmax Shrink Softsign ThresholdedRelu"
    yield from ((op, ["m"], {}) for op in unary.split())
    yield from ((f"Reduce{op}", ["u", ints(-1)], {}) for op in ("LogSum", "LogSumExp"))
    for reduction in ("none", "add", "mul", "max", "min"):
        updates = floats([2, -3], [4, 5])
        yield "ScatterElements", ["m", ints([0, -1], [2, 1]), updates], {"axis": 1, "reduction": reduction}
    for equation in ("ij,kj->ik", "ij,ij->", "...j,kj", "ij,kl->lij"):
        yield "Einsum", ["m", "u"], {"equation": equation}
    boxes = floats([0.5, 0, 4, 3.5], [1, 2, 7, 4])
    for mode, samples in (("avg", 0), ("avg", 2), ("max", 2)):
        regions = {"mode": mode, "sampling_ratio": samples, "output_height": 2, "output_width": 3}
        yield "RoiAlign", ["x", boxes, ints(0, 0)], regions
    weighted = ["m", ints(3, 0, 1), floats(1, 2, 3, 4)]
    turns = np.linspace(0, 3, 15, dtype=np.float32).reshape(5, 3)
    rotary = ["x", np.cos(turns), np.sin(turns), ints([4, 0, 1, 3, 2])]
    yield from [
        ("Acosh", [floats(1, 7)], {}),
        ("EyeLike", ["m"], {"k": 1}),
        ("TopK", ["n", ints(3)], {"outputs": 2}),
        ("TopK", ["x", ints(2)], {"axis": 2, "largest": 0, "outputs": 2}),
        ("OneHot", ["n", np.int64(5), floats(-1, 2)], {"axis": 1}),
        ("LRN", ["x"], {"size": 3, "alpha": 0.5}),
        ("Col2Im", ["s", ints(3, 4), ints(2, 3)], {"strides": [1, 1], "pads": [0, 0, 0, 0]}),
        ("RotaryEmbedding", rotary, {}),
        ("RotaryEmbedding", rotary, {"interleaved": 1}),
        ("SoftmaxCrossEntropyLoss", weighted, {"ignore_index": 0, "outputs": 2}),
        ("NegativeLogLikelihoodLoss", ["m", ints(3, 0, 1)], {"reduction": "none"}),
        ("NonZero", ["b"], {}),
        ("Compress", ["m", np.array([False, True, True])], {"axis": 1}),
        ("NonMaxSuppression", ["s", weight.reshape(1, 4, 6), ints(3), floats(0.05), floats(-0.5)], {}),
    ]  # fmt: skip
    yield from recurrent_cases()


def recurrent_cases():
    """Over "s", as one step of six samples, and over a constant of four steps with lengths."""
    random = np.random.default_rng(1)

    def noise(*shape):
        return random.standard_normal(shape, np.float32)

    for op, gates, extra in [
        ("RNN", 1, {}),
        ("GRU", 3, {}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("LSTM", 4, {}),
    ]:
        states = 2 if op == "LSTM" else 1
        both = {"hidden_size": 2, "outputs": 1 + states} | extra
        yield op, ["s", noise(1, gates * 2, 4), noise(1, gates * 2, 2)], dict(both)
        weights = [noise(2, gates * 2, 3), noise(2, gates * 2, 2), noise(2, gates * 4)]
        first = [noise(2, 2, 2) for _ in range(states)]
        yield (
            op,
            [noise(4, 2, 3), *weights, np.array([4, 2], np.int32), *first],
            both | {"direction": "bidirectional"},
        )


def write_operators():
    random = np.random.default_rng(0)
    inputs = {
        "x": random.standard_normal((1, 2, 5, 6), np.float32),
        "m": floats([0.5, -2, 2.5, -0.25], [4, 1e-3, -9, 1.5], [-1.5, 0.75, 3, 20]),
        "n": ints([3, -4, 3, 2], [-7, 5, -7, -3], [1, 1, 0, -1]),
        "b": random.random((3, 4)) < 0.5,
        "u": random.uniform(0.05, 0.95, (3, 4)).astype(np.float32),
        "s": random.standard_normal((1, 6, 4), np.float32),
    }
    nodes, constants = [], []
    for index, (op, operands, attributes) in enumerate(operator_cases()):
        names = [operand if isinstance(operand, str) else "" for operand in operands]
        for i, operand in enumerate(operands):
            if isinstance(operand, np.ndarray | np.generic):
                names[i] = f"{index}.{i}"
                constants.append(numpy_helper.from_array(np.asarray(operand), names[i]))
        outputs = [f"{op}{index}.{i}" for i in range(attributes.pop("outputs", 1))]
        nodes.append(helper.make_node(op, names, outputs, **attributes))

    def model(nodes, outputs, opset=23):
        graph = helper.make_graph(nodes, "operators", declare(inputs), outputs, constants)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])

    def declare(arrays):
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]

    def run(nodes, opset):
        names = [name for node in nodes for name in node.output]
        untyped = model(nodes, [helper.make_empty_tensor_value_info(name) for name in names], opset)
        results = onnxruntime.InferenceSession(untyped.SerializeToString()).run(names, inputs)
        return dict(zip(names, results, strict=True))

    # ONNX Runtime has RoiAlign only as it was before opset 22, which just added types.
    outputs = run([node for node in nodes if node.op_type != "RoiAlign"], 23)
    outputs |= run([node for node in nodes if node.op_type == "RoiAlign"], 21)
    onnx.save(model(nodes, declare(outputs)), FOLDER / "operators.onnx")
    safetensors.numpy.save_file(inputs | outputs, FOLDER / "operators.safetensors")


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    write_operators()
    write_types()
    write_exports()
    write_weights()
