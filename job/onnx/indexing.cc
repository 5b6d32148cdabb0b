// Operators that pick, join or replace parts of tensors.
#include <algorithm>
#include <limits>

#include "job/onnx/call.h"

namespace sluice::onnx {
namespace {

// The list in input `i`, which by default is the first `count` axes.
absl::StatusOr<Shape> AxesInput(const Call& call, size_t i, int64_t count) {
  ASSIGN_OR_RETURN(const Shape axes, call.Integers(i, "the axes"));
  return NormalizeAxes(call.HasInput(i) ? axes : AxisRange(0, count), call.rank(0));
}

Lowered Slice(Call& call) {
  ASSIGN_OR_RETURN(const Shape starts, call.Integers(1, "the starts"));
  ASSIGN_OR_RETURN(const Shape ends, call.Integers(2, "the ends"));
  ASSIGN_OR_RETURN(const Shape axes, AxesInput(call, 3, std::ssize(starts)));
  ASSIGN_OR_RETURN(Shape steps, call.Integers(4, "the steps"));
  if (!call.HasInput(4)) steps.assign(starts.size(), 1);
  if (ends.size() != starts.size() || axes.size() != starts.size() || steps.size() != starts.size() ||
      std::ranges::count(steps, 0) > 0) {
    return Invalid("the starts ", ToString(starts), ", ends ", ToString(ends), ", axes ", ToString(axes),
                   " and steps ", ToString(steps), " must be of one length, and no step 0");
  }
  ValueId x = call.input(0);
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t size = call.shape(0)[axes[i]];
    if (size == 0) continue;
    const int64_t step = std::clamp(steps[i], -size, size);
    const int64_t back = step < 0 ? 1 : 0;
    const auto bound = [&](int64_t index, int64_t low) {
      return std::clamp(index < 0 ? index + size : index, low, size - back);
    };
    const int64_t start = bound(starts[i], 0);
    const int64_t span = (bound(ends[i], -back) - start) * (1 - 2 * back);
    const int64_t count = CeilDiv(std::max<int64_t>(span, 0), std::abs(step));
    if (step == 1 || count <= 1) {
      x = ops::Part(call.graph(), x, axes[i], start, count);
    } else {
      const auto position = [&](Scalar n) {
        return n * static_cast<double>(step) + static_cast<double>(start);
      };
      x = ops::Gather(call.graph(), x, call.Positions(count, position), axes[i]);
    }
  }
  return ValueIds{x};
}

Lowered Split(Call& call) {
  ASSIGN_OR_RETURN(const int64_t axis, call.Axis(call.Int("axis")));
  ASSIGN_OR_RETURN(Shape sizes, call.Integers(1, "the split"));
  const int64_t whole = call.shape(0)[axis];
  const int64_t count = call.output_count();
  if (call.Int("num_outputs", count) != count)
    return Invalid("num_outputs is ", call.Int("num_outputs"), ", but it has ", count, " outputs");
  if (!call.HasInput(1)) {
    // Only since opset 18 may the last part be smaller.
    sizes.assign(count, CeilDiv(whole, count));
    if (call.opset() >= 18) sizes.back() = whole - sizes[0] * (count - 1);
  }
  ValueIds parts;
  int64_t start = 0;
  for (const int64_t size : sizes) {
    if (size < 0 || size > whole - start) break;
    parts.push_back(ops::Part(call.graph(), call.input(0), axis, start, size));
    start += size;
  }
  if (start == whole && std::ssize(parts) == count && std::ssize(sizes) == count) return parts;
  return Invalid("axis ", axis, " of ", ToString(call.shape(0)), " cannot be split into ", count,
                 " outputs of the sizes ", ToString(sizes));
}

Lowered Concat(Call& call) {
  ASSIGN_OR_RETURN(const int64_t axis, call.Axis(call.Int("axis")));
  return ValueIds{ops::Concat(call.graph(), call.inputs(), axis)};
}

Lowered Pad(Call& call) {
  ASSIGN_OR_RETURN(const Shape pads, call.Integers(1, "the pads"));
  ASSIGN_OR_RETURN(const Shape axes, AxesInput(call, 3, call.rank(0)));
  if (pads.size() != 2 * axes.size())
    return Invalid("the pads ", ToString(pads), " must have two entries for each of the axes ",
                   ToString(axes));
  if (ElementCount(call.shape(2)) != 1)
    return Invalid("the value ", ToString(call.shape(2)), " must be one number");
  const std::string_view mode = call.Text("mode");
  ValueId x = call.input(0);
  Shape shape = call.shape(0);
  Shape starts(shape.size(), 0);
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t axis = axes[i];
    const auto [before, after] = std::pair(pads[i], pads[axes.size() + i]);
    const auto misfit = [&] {
      return Invalid("the pads ", ToString(pads), " do not suit ", ToString(call.shape(0)), " in the mode ",
                     mode);
    };
    if (std::min(before, after) < -shape[axis] || std::max(before, after) > kMaxSize) return misfit();
    // A negative pad cuts, and what is left is then padded.
    const int64_t kept = shape[axis] + std::min<int64_t>(before, 0) + std::min<int64_t>(after, 0);
    shape[axis] += before + after;
    if (kept < 0 || (kept == 0 && shape[axis] > 0 && mode != "constant")) return misfit();
    x = ops::Part(call.graph(), x, axis, std::max<int64_t>(-before, 0), kept);
    starts[axis] = std::max<int64_t>(before, 0);
    if (mode == "constant") continue;
    using enum ops::Continuation;
    x = ops::Continue(call.graph(), x, axis, starts[axis], shape[axis],
                      mode == "edge"   ? kEdge
                      : mode == "wrap" ? kWrap
                                       : kReflect);
  }
  ValueId fill =
      call.HasInput(2) && call.opset() < 11 ? call.Convert(call.input(2), call.dtype(0)) : call.input(2);
  if (call.rank(2) > call.rank(0)) fill = call.Reshape(fill, {});
  return ValueIds{call.PadWith(x, starts, shape, fill)};
}

Lowered Trilu(Call& call) {
  const Shape shape = call.shape(0);
  if (shape.size() < 2 || ElementCount(call.shape(1)) != 1)
    return Invalid("the input ", ToString(shape), " must have two axes or more, and k must be one number");
  Graph& graph = call.graph();
  const ValueId k = call.HasInput(1) ? call.Reshape(call.input(1), {}) : ops::Fill(graph, {}, DType::kI64, 0);
  return ValueIds{ops::Triangle(graph, call.input(0), k, call.Int("upper", 1) != 0)};
}

Lowered Gather(Call& call) {
  ASSIGN_OR_RETURN(const int64_t axis, call.Axis(call.Int("axis")));
  Shape shape = call.shape(0);
  RETURN_IF_ERROR(call.CheckIndices(1, {shape[axis]}));
  const Tensor* known = call.Known(call.input(1));
  if (known == nullptr || !known->shape().empty())
    return ValueIds{ops::Gather(call.graph(), call.input(0), call.input(1), axis)};
  const auto index = static_cast<int64_t>(known->At(0));
  const ValueId part =
      ops::Part(call.graph(), call.input(0), axis, index < 0 ? index + shape[axis] : index, 1);
  shape.erase(shape.begin() + axis);
  return ValueIds{call.Reshape(part, shape)};
}

// The row-major index into axes of `sizes`, from one index for each. If any is out of range, so is the
// result.
ValueId FlatIndex(const Call& call, const ValueIds& indices, const Shape& sizes) {
  return call.Map(indices, [&](const Scalars& x) {
    const Scalar outside = x[0].builder->Constant(static_cast<double>(ElementCount(sizes)), DType::kI64);
    Scalar flat = outside.Like(0);
    Scalar valid = flat == 0;
    for (size_t i = 0; i < sizes.size(); ++i) {
      const auto size = static_cast<double>(sizes[i]);
      const Scalar given = Cast(x[i], DType::kI64);
      const Scalar inside = Select(given < 0, -size <= given, given < size);
      flat = flat * size +
             Select(inside, given + Select(given < 0, flat.Like(size), flat.Like(0)), flat.Like(0));
      valid = Select(inside, valid, inside);
    }
    return Select(valid, flat, outside);
  });
}

// The input as rows, and which of those each tuple of indices in input 1 names.
struct Rows {
  ValueId table = kNoValue;
  ValueId indices = kNoValue;
};

absl::StatusOr<Rows> FindRows(const Call& call, int64_t batch_axes) {
  const Shape data = call.shape(0);
  Shape tuples = call.shape(1);
  const int64_t rank = call.rank(1) - 1;
  if (batch_axes < 0 || batch_axes > rank || tuples.back() < 1 || tuples.back() > call.rank(0) - batch_axes ||
      Sizes(data, 0, batch_axes) != Sizes(tuples, 0, batch_axes)) {
    return Invalid("the indices ", ToString(tuples), " do not suit the data ", ToString(data), " with ",
                   batch_axes, " batch axes");
  }
  const int64_t depth = batch_axes + tuples.back();
  tuples.pop_back();
  RETURN_IF_ERROR(call.CheckIndices(1, Sizes(data, batch_axes, depth)));
  ValueIds columns;
  for (int64_t axis = 0; axis < depth; ++axis) {
    columns.push_back(
        axis < batch_axes
            ? ops::Iota(call.graph(), Along(axis, rank, data[axis]), 0)
            : call.Reshape(ops::Part(call.graph(), call.input(1), rank, axis - batch_axes, 1), tuples));
  }
  Shape table = Sizes(data, depth - 1, call.rank(0));
  table[0] = ElementCount(Sizes(data, 0, depth));
  return Rows{call.Reshape(call.input(0), table), FlatIndex(call, columns, Sizes(data, 0, depth))};
}

Lowered GatherND(Call& call) {
  ASSIGN_OR_RETURN(const Rows rows, FindRows(call, call.Int("batch_dims")));
  return ValueIds{ops::Gather(call.graph(), rows.table, rows.indices, 0)};
}

Lowered ScatterInto(const Call& call, const Rows& rows) {
  using enum ops::Combine;
  const std::map<std::string_view, ops::Combine> combines{
      {"none", kAssign}, {"add", kAdd}, {"mul", kMul}, {"max", kMax}, {"min", kMin}};
  const ValueId table = ops::Scatter(call.graph(), rows.table, rows.indices, call.input(2), 0,
                                     combines.at(call.Text("reduction")));
  return ValueIds{call.Reshape(table, call.shape(0))};
}

Lowered ScatterND(Call& call) {
  ASSIGN_OR_RETURN(const Rows rows, FindRows(call, 0));
  return ScatterInto(call, rows);
}

// Each element of the input is a row. `picks` has their places along one axis.
Rows ElementsAt(const Call& call, ValueId picks, int64_t along) {
  const Shape shape = call.graph().shape(picks);
  ValueIds indices;
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis)
    indices.push_back(axis == along ? picks
                                    : ops::Iota(call.graph(), Along(axis, call.rank(0), shape[axis]), 0));
  return {call.Reshape(call.input(0), {ElementCount(call.shape(0))}),
          FlatIndex(call, indices, call.shape(0))};
}

absl::StatusOr<Rows> FindElements(const Call& call) {
  ASSIGN_OR_RETURN(const int64_t along, call.Axis(call.Int("axis")));
  const Shape data = call.shape(0);
  const Shape picks = call.shape(1);
  for (int64_t axis = 0; axis < call.rank(0); ++axis) {
    if (picks.size() != data.size() || (axis != along && picks[axis] > data[axis]))
      return Invalid("the indices ", ToString(picks), " do not suit the data ", ToString(data));
  }
  RETURN_IF_ERROR(call.CheckIndices(1, {data[along]}));
  return ElementsAt(call, call.input(1), along);
}

Lowered GatherElements(Call& call) {
  ASSIGN_OR_RETURN(const Rows rows, FindElements(call));
  return ValueIds{ops::Gather(call.graph(), rows.table, rows.indices, 0)};
}

Lowered ScatterElements(Call& call) {
  ASSIGN_OR_RETURN(const Rows rows, FindElements(call));
  return ScatterInto(call, rows);
}

Lowered TopK(Call& call) {
  Graph& graph = call.graph();
  ASSIGN_OR_RETURN(const int64_t axis, call.Axis(call.Int("axis", -1)));
  ASSIGN_OR_RETURN(const Shape k, call.Integers(1, "k"));
  if (k.size() != 1) return Invalid("k is ", ToString(k), ", but must be one number");
  Shape swap = AxisRange(0, call.rank(0));
  std::swap(swap[axis], swap.back());
  const bool real = IsFloat(call.dtype(0));
  const ValueId keys = call.Map({call.input(0)}, [&](const Scalars& x) {
    const Scalar key = Cast(x[0], real ? DType::kF32 : DType::kI64);
    return call.Int("largest", 1) != 0 ? key : real ? -key : -1 - key;
  });
  const ValueId places = ops::Transpose(
      graph, graph.Add(ops::kTopK, {ops::Transpose(graph, keys, swap)}, ops::TopKAttrs{k[0]}), swap);
  RETURN_IF_ERROR(graph.status());
  const Rows rows = ElementsAt(call, places, axis);
  return ValueIds{ops::Gather(graph, rows.table, rows.indices, 0), places};
}

Lowered OneHot(Call& call) {
  ASSIGN_OR_RETURN(const double given, call.Number(1, "the depth", 0));
  if (!(given >= 1 && given <= kMaxSize) || call.shape(2) != Shape{2})
    return Invalid("the depth is ", given, " and the values are ", ToString(call.shape(2)),
                   ", but must be at least 1 and [2]");
  const auto depth = static_cast<int64_t>(given);
  Shape shape = call.shape(0);
  ASSIGN_OR_RETURN(const Shape axis, NormalizeAxes({call.Int("axis", -1)}, call.rank(0) + 1));
  shape.insert(shape.begin() + axis[0], 1);
  Graph& graph = call.graph();
  const ValueIds operands{call.Reshape(call.input(0), shape),
                          ops::Iota(graph, Along(axis[0], std::ssize(shape), depth), 0),
                          ops::Part(graph, call.input(2), 0, 0, 1), ops::Part(graph, call.input(2), 0, 1, 1)};
  return ValueIds{call.Map(operands, [&](const Scalars& x) {
    Scalar index = Cast(x[0], DType::kI64);
    if (call.opset() >= 11) index = Select(index < 0, index + static_cast<double>(depth), index);
    return Select(index == x[1], x[3], x[2]);
  })};
}

}  // namespace

std::vector<Operator> IndexingOperators() {
  return {
      {"Concat", "x*", Concat, "axis:!i"},
      {"Gather", "wn", Gather, "axis:i"},
      {"GatherElements", "xn", GatherElements, "axis:i"},
      {"GatherND", "xn", GatherND, "batch_dims:i"},
      {"OneHot", "nex", OneHot, "axis:i"},
      {"Pad", "xe|be", Pad, "mode=constant|reflect|edge|wrap"},
      {"ScatterElements", "xnx", ScatterElements, "axis:i reduction=none|add|mul|max|min"},
      {"ScatterND", "xnx", ScatterND, "reduction=none|add|mul|max|min"},
      {"Slice", "xee|ee", Slice},
      {"Split", "x|e", Split, "axis:i num_outputs:i", std::numeric_limits<size_t>::max()},
      {"TopK", "xe", TopK, "axis:i largest:i sorted:i", 2},
      {"Trilu", "x|n", Trilu, "upper:i"},
  };
}

}  // namespace sluice::onnx
