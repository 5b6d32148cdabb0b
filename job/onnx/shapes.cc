// Operators that make constants, or give a tensor's elements another shape.
#include <algorithm>
#include <cmath>

#include "core/ops/given_gradient.h"
#include "job/io/stored_shape.h"
#include "job/onnx/call.h"

namespace sluice::onnx {
namespace {

Tensor Vector(const Shape& values) { return Tensor::Of<int64_t>({std::ssize(values)}, values); }

Lowered Identity(Call& call) { return call.inputs(); }

Lowered Constant(Call& call) {
  if (call.node().attributes.size() != 1) return Invalid("it needs exactly one attribute");
  Tensor tensor = call.TensorOf("value", call.TensorOf("value_floats"));
  if (call.Has("value_float"))
    tensor = Tensor::Of<float>({}, {static_cast<float>(call.Float("value_float"))});
  if (call.Has("value_int")) tensor = Tensor::Of<int64_t>({}, {call.Int("value_int")});
  if (call.Has("value_ints")) tensor = Vector(call.Ints("value_ints"));
  return ValueIds{call.Constant(tensor)};
}

Lowered ConstantOfShape(Call& call) {
  ASSIGN_OR_RETURN(const Shape shape, call.Integers(0, "the shape"));
  const ValueId value = call.Constant(call.TensorOf("value", Tensor(DType::kF32, {})));
  return ValueIds{ops::BroadcastTo(call.graph(), call.Reshape(value, {}), shape)};
}

Lowered EyeLike(Call& call) {
  const Shape shape = call.shape(0);
  if (shape.size() != 2) return Invalid("the input ", ToString(shape), " must be a matrix");
  const ValueIds places{ops::Iota(call.graph(), {shape[0], 1}, 0), ops::Iota(call.graph(), {shape[1]}, 0)};
  return ValueIds{call.Map(places, [&](const Scalars& n) {
    return Cast(n[1] - n[0] == static_cast<double>(call.Int("k")), call.Type("dtype", call.dtype(0)));
  })};
}

// Gives the first input axes of size 1, so that it broadcasts along those of the second from `axis` on.
Lowered Align(Call& call) {
  Shape shape = call.shape(0);
  const int64_t after = call.rank(1) - call.rank(0) - call.Int("axis");
  if (call.Int("axis") >= 0 && after > 0) shape.resize(shape.size() + after, 1);
  return ValueIds{call.Reshape(call.input(0), shape)};
}

Lowered Detach(Call& call) {
  const bool stops = call.recorder().differentiates() && IsFloat(call.dtype(0));
  return ValueIds{stops ? call.graph().Add(ops::kDetach, call.inputs()) : call.input(0)};
}

Lowered ShapeOf(Call& call) {
  const int64_t rank = call.rank(0);
  const auto bound = [&](int64_t axis) {
    return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
  };
  const int64_t start = bound(call.Int("start"));
  return ValueIds{
      call.Constant(Vector(Sizes(call.shape(0), start, std::max(start, bound(call.Int("end", rank))))))};
}

Lowered Size(Call& call) {
  return ValueIds{call.Constant(Tensor::Of<int64_t>({}, {ElementCount(call.shape(0))}))};
}

Lowered Range(Call& call) {
  const bool real = IsFloat(call.dtype(0));
  using Wide = long double;  // NOLINT(google-runtime-float): it holds any i64.
  std::vector<Wide> given;
  for (const std::string_view what : {"the start", "the limit", "the delta"}) {
    const size_t i = given.size();
    if (call.dtype(i) != call.dtype(0))
      return Invalid(what, " must be ", NameOf(call.dtype(0)), " like the start");
    ASSIGN_OR_RETURN(const double number, call.Number(i, what, 0));
    given.push_back(number);
    if (!real) given.back() = (*call.Integers(i, what))[0];
  }
  const Wide steps = (given[1] - given[0]) / given[2];
  // 0.1f is a little over a tenth, so floats must be divided as floats.
  const Wide count = std::max(std::ceil(real ? static_cast<float>(steps) : steps), Wide{0});
  if (given[2] == 0 || !(count <= kMaxSize)) {
    return Invalid("the range from ", static_cast<double>(given[0]), " to ", static_cast<double>(given[1]),
                   " by ", static_cast<double>(given[2]), " is endless or has more than 2^48 elements");
  }
  const Shape shape{static_cast<int64_t>(count)};
  const ValueId values = call.Map({ops::Iota(call.graph(), shape, 0), call.input(0), call.input(2)},
                                  [](const Scalars& x) { return x[1] + Cast(x[0], x[1].dtype()) * x[2]; });
  return ValueIds{call.Reshape(values, shape)};
}

Lowered Reshape(Call& call) {
  const Shape from = call.shape(0);
  ASSIGN_OR_RETURN(const Shape given, call.Integers(1, "the shape"));
  const auto misfit = [&] {
    return Invalid("the input ", ToString(from), " cannot take the shape ", ToString(given));
  };
  Shape shape = given;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] < -1) return misfit();
    if (shape[axis] != 0 || call.Int("allowzero") != 0) continue;
    if (axis >= from.size()) return misfit();
    shape[axis] = from[axis];
  }
  RETURN_IF_ERROR(CheckStoredShape(shape));
  if (const auto open = std::ranges::find(shape, -1); open != shape.end()) {
    *open = 1;
    if (ElementCount(shape) <= 0 || std::ranges::count(given, -1) > 1) return misfit();
    *open = ElementCount(from) / ElementCount(shape);
  }
  if (ElementCount(shape) != ElementCount(from)) return misfit();
  return ValueIds{call.Reshape(call.input(0), shape)};
}

Lowered Flatten(Call& call) {
  const int64_t rank = call.rank(0);
  int64_t axis = call.Int("axis", 1);
  if (axis != rank) {
    ASSIGN_OR_RETURN(axis, call.Axis(axis));
  }
  const Shape shape = call.shape(0);
  return ValueIds{call.Reshape(
      call.input(0), {ElementCount(Sizes(shape, 0, axis)), ElementCount(Sizes(shape, axis, rank))})};
}

Lowered Squeeze(Call& call) {
  const Shape from = call.shape(0);
  ASSIGN_OR_RETURN(Shape axes, call.Integers(1, "the axes"));
  ASSIGN_OR_RETURN(axes, NormalizeAxes(axes, call.rank(0)));
  Shape shape;
  for (int64_t axis = 0; axis < call.rank(0); ++axis) {
    const bool goes = call.HasInput(1) ? std::ranges::count(axes, axis) > 0 : from[axis] == 1;
    if (goes && from[axis] != 1) return Invalid("axis ", axis, " of ", ToString(from), " is not of size 1");
    if (!goes) shape.push_back(from[axis]);
  }
  return ValueIds{call.Reshape(call.input(0), shape)};
}

Lowered Unsqueeze(Call& call) {
  ASSIGN_OR_RETURN(Shape axes, call.Integers(1, "the axes"));
  ASSIGN_OR_RETURN(axes, NormalizeAxes(axes, call.rank(0) + std::ssize(axes)));
  std::ranges::sort(axes);
  Shape shape = call.shape(0);
  for (const int64_t axis : axes) shape.insert(shape.begin() + axis, 1);
  return ValueIds{call.Reshape(call.input(0), shape)};
}

Lowered Transpose(Call& call) {
  Shape reversed = AxisRange(0, call.rank(0));
  std::ranges::reverse(reversed);
  return ValueIds{ops::Transpose(call.graph(), call.input(0), call.Ints("perm", reversed))};
}

Lowered Expand(Call& call) {
  const Shape from = call.shape(0);
  ASSIGN_OR_RETURN(const Shape given, call.Integers(1, "the shape"));
  Shape shape = given;
  if (shape.size() < from.size()) shape.insert(shape.begin(), from.size() - shape.size(), 1);
  for (size_t axis = 0; axis < from.size(); ++axis) {
    int64_t& size = shape[shape.size() - from.size() + axis];
    if (size == 1) size = from[axis];
    if (size != from[axis] && from[axis] != 1)
      return Invalid("the input ", ToString(from), " cannot be broadcast with ", ToString(given));
  }
  return ValueIds{shape == from ? call.input(0) : ops::BroadcastTo(call.graph(), call.input(0), shape)};
}

Lowered Tile(Call& call) {
  ASSIGN_OR_RETURN(const Shape repeats, call.Integers(1, "the repeats"));
  Shape shape = call.shape(0);
  if (repeats.size() != shape.size())
    return Invalid("the repeats ", ToString(repeats), " must have one entry for each axis of ",
                   ToString(shape));
  ValueId x = call.input(0);
  for (int64_t axis = 0; axis < call.rank(0); ++axis) {
    if (repeats[axis] == 1) continue;
    Shape copies = shape;
    copies.insert(copies.begin() + axis, 1);
    x = call.Reshape(x, copies);
    copies[axis] = repeats[axis];
    x = ops::BroadcastTo(call.graph(), x, copies);
    RETURN_IF_ERROR(call.graph().status());
    shape[axis] *= repeats[axis];
    x = call.Reshape(x, shape);
  }
  return ValueIds{x};
}

absl::StatusOr<int64_t> BlockSize(const Call& call) {
  const int64_t block = call.Int("blocksize");
  if (call.rank(0) == 4 && block >= 1 && block <= 1 << 7) return block;
  return Invalid("the input ", ToString(call.shape(0)), " must be [N,C,H,W], and the block size ", block,
                 " from 1 to 128");
}

Lowered Shuffle(const Call& call, const Shape& parts, const Shape& order, const Shape& shape) {
  return ValueIds{
      call.Reshape(ops::Transpose(call.graph(), call.Reshape(call.input(0), parts), order), shape)};
}

Lowered DepthToSpace(Call& call) {
  ASSIGN_OR_RETURN(const int64_t b, BlockSize(call));
  const Shape x = call.shape(0);
  const Shape y{x[0], x[1] / (b * b), x[2] * b, x[3] * b};
  if (call.Text("mode") == "DCR") return Shuffle(call, {x[0], b, b, y[1], x[2], x[3]}, {0, 3, 4, 1, 5, 2}, y);
  return Shuffle(call, {x[0], y[1], b, b, x[2], x[3]}, {0, 1, 4, 2, 5, 3}, y);
}

Lowered SpaceToDepth(Call& call) {
  ASSIGN_OR_RETURN(const int64_t b, BlockSize(call));
  const Shape x = call.shape(0);
  const Shape y{x[0], x[1] * b * b, x[2] / b, x[3] / b};
  return Shuffle(call, {x[0], x[1], y[2], b, y[3], b}, {0, 3, 5, 1, 2, 4}, y);
}

}  // namespace

std::vector<Operator> ShapeOperators() {
  return {
      {"Constant", "", Constant, "value:t value_float:f value_floats:t value_int:i value_ints:I"},
      {"ConstantOfShape", "e", ConstantOfShape, "value:t"},
      {"DepthToSpace", "x", DepthToSpace, "blocksize:!i mode=DCR|CRD"},
      {"Expand", "xe", Expand},
      {"EyeLike", "t", EyeLike, "dtype:e k:i"},
      {"Flatten", "x", Flatten, "axis:i"},
      {"Identity", "x", Identity},
      {"Range", "eee", Range},
      {"Reshape", "xe", Reshape, "allowzero:i"},
      {"Shape", "t", ShapeOf, "start:i end:i"},
      {"Size", "t", Size},
      {"SpaceToDepth", "x", SpaceToDepth, "blocksize:!i"},
      {"Squeeze", "x|e", Squeeze},
      {"Tile", "xe", Tile},
      {"Transpose", "x", Transpose, "perm:I"},
      {"Unsqueeze", "xe", Unsqueeze},
      {"sluice.Align", "xt", Align, "axis:!i"},
      {"sluice.Detach", "n", Detach},
  };
}

}  // namespace sluice::onnx
