// The ops of job/ops.h that move elements, and the matrix product.
#include "core/ops/composed.h"
#include "job/record/subject.h"

namespace sluice {
namespace {

Value TriangleOf(const Subject& x, int64_t diagonal, bool upper) {
  if (x.shape.size() < 2)
    return x.recorder.Refuse("a triangle needs two axes, but the tensor is ", ToString(x.shape));
  const ValueId offset =
      ops::Fill(x.graph, {}, DType::kI64,
                static_cast<double>(std::clamp(diagonal, -x.shape.end()[-2], x.shape.back())));
  return x.recorder.Wrap(ops::Triangle(x.graph, x.id, offset, upper));
}

}  // namespace

Value Reshape(const Operand& x, Shape shape) {
  const Subject subject(x);
  if (const auto open = std::ranges::find(shape, -1); open != shape.end()) {
    int64_t left = ElementCount(subject.shape);
    for (auto size = shape.begin(); size != shape.end(); ++size) {
      if (size == open) continue;
      if (*size < 1 || left % *size != 0) {
        return subject.recorder.Refuse("Reshape of ", ToString(subject.shape), " to ", ToString(shape),
                                       ": no one size for the -1 fits");
      }
      left /= *size;
    }
    *open = left;
  }
  return subject.recorder.Wrap(ops::Reshape(subject.graph, subject.id, shape));
}

Value Flatten(const Operand& x) {
  const Subject subject(x);
  const int64_t rest = ElementCount(subject.Without({subject.Axis(0)}));
  return Reshape(x, {x.value.dim(0), rest});
}

Value Transpose(const Operand& x, const Axes& order) {
  const Subject subject(x);
  Axes axes = order;
  for (int64_t& axis : axes) axis = subject.Axis(axis);
  return subject.recorder.Wrap(ops::Transpose(subject.graph, subject.id, axes));
}

Value Slice(const Operand& x, int64_t axis, int64_t begin, int64_t end) {
  const Subject subject(x);
  axis = subject.Axis(axis);
  if (!subject.graph.status().ok()) return {};
  if (begin < 0 || end < begin || end > subject.shape[axis]) {
    return subject.recorder.Refuse("Slice [", begin, ", ", end, ") is not within axis ", axis, " of ",
                                   ToString(subject.shape));
  }
  return subject.recorder.Wrap(ops::Part(subject.graph, subject.id, axis, begin, end - begin));
}

Value Concat(const std::vector<Value>& parts, int64_t axis, Caller caller) {
  if (parts.empty()) return Recorder::At(Value(), caller).Refuse("Concat needs at least one tensor");
  const Subject first({parts[0], caller});
  ValueIds ids;
  for (const Value part : parts) ids.push_back(first.recorder.Id(part));
  return first.recorder.Wrap(ops::Concat(first.graph, ids, first.Axis(axis)));
}

Value Gather(const Operand& x, Value indices, int64_t axis) {
  const Subject subject(x);
  axis = subject.Axis(axis);
  const ValueId id = subject.recorder.Id(indices);
  if (!subject.graph.status().ok()) return {};
  subject.recorder.RequireIndices(id, subject.shape[axis]);
  return subject.recorder.Wrap(ops::Gather(subject.graph, subject.id, id, axis));
}

Value MatMul(const Operand& a, const Operand& b) {
  const Subject right(b);
  const Subject left(a);
  return left.recorder.Wrap(ops::BroadcastMatMul(left.graph, left.id, right.id));
}

Value Stack(const std::vector<Value>& parts, int64_t axis, Caller caller) {
  if (parts.empty()) return Recorder::At(Value(), caller).Refuse("Stack needs at least one tensor");
  Subject first({parts[0], caller});
  ValueIds ids;
  for (const Value part : parts) ids.push_back(first.recorder.Id(part));
  first.shape.push_back(1);  // The axis counts among the result's.
  return first.recorder.Wrap(ops::Stack(first.graph, ids, first.Axis(axis)));
}

Value BroadcastTo(const Operand& x, const Shape& shape) {
  const Subject subject(x);
  if (!ops::BroadcastsTo(subject.shape, shape))
    return subject.recorder.Refuse("a tensor of shape ", ToString(subject.shape), " does not broadcast to ",
                                   ToString(shape));
  return subject.recorder.Wrap(ops::BroadcastTo(subject.graph, subject.id, shape));
}

Value Pad(const Operand& x, int64_t axis, int64_t before, int64_t after, PadMode mode, double value) {
  constexpr int64_t kMostPadding = int64_t{1} << 48;
  const Subject subject(x);
  Graph& graph = subject.graph;
  axis = subject.Axis(axis);
  if (!graph.status().ok()) return {};
  if (std::min(before, after) < 0 || std::max(before, after) > kMostPadding)
    return subject.recorder.Refuse("Pad adds ", before, " and ", after,
                                   " elements, but each must be from 0 to 2^48");
  Shape shape = subject.shape;
  shape[axis] += before + after;
  if (mode == PadMode::kConstant) {
    Shape starts(shape.size(), 0);
    starts[axis] = before;
    const ValueId fill = value == 0 ? kNoValue : ops::Fill(graph, {}, graph.type(subject.id).dtype, value);
    return subject.recorder.Wrap(ops::PadWith(graph, subject.id, starts, shape, fill));
  }
  if (value != 0 || subject.shape[axis] == 0)
    return subject.recorder.Refuse("Pad repeats the elements of axis ", axis, " of ", ToString(subject.shape),
                                   " in this mode, so it needs some, and takes no value");
  using enum ops::Continuation;
  const ops::Continuation how = mode == PadMode::kReplicate ? kEdge
                                : mode == PadMode::kReflect ? kReflect
                                                            : kWrap;
  return subject.recorder.Wrap(ops::Continue(graph, subject.id, axis, before, shape[axis], how));
}

Value Tril(const Operand& x, int64_t diagonal) { return TriangleOf(Subject(x), diagonal, /*upper=*/false); }
Value Triu(const Operand& x, int64_t diagonal) { return TriangleOf(Subject(x), diagonal, /*upper=*/true); }

Value Arange(int64_t count, Caller caller) {
  Recorder& recorder = Recorder::At(Value(), caller);
  return recorder.Wrap(ops::Iota(recorder.graph(), {count}, 0));
}

Value Scatter(const Operand& x, Value indices, Value updates, int64_t axis, ScatterMode mode) {
  static_assert(static_cast<int>(ScatterMode::kMin) == static_cast<int>(ops::Combine::kMin));
  const Subject subject(x);
  axis = subject.Axis(axis);
  const ValueId places = subject.recorder.Id(indices);
  const ValueId slices = subject.recorder.Id(updates);
  if (!subject.graph.status().ok()) return {};
  subject.recorder.RequireIndices(places, subject.shape[axis]);
  return subject.recorder.Wrap(
      ops::Scatter(subject.graph, subject.id, places, slices, axis, static_cast<ops::Combine>(mode)));
}

}  // namespace sluice
