// What the public ops that are not elementwise begin with.
#pragma once

#include <algorithm>

#include "core/ops/build.h"
#include "job/ops.h"
#include "job/record/recorder.h"

namespace sluice {

// An op's first operand.
struct Subject {
  explicit Subject(const Operand& operand)
      : recorder(Recorder::At(operand.value, operand.caller)),
        graph(recorder.graph()),
        id(operand.number ? ops::Fill(graph, {}, DType::kF32, *operand.number) : recorder.Id(operand.value)),
        shape(graph.shape(id)) {}

  // Counted from the front. After an error, 0.
  int64_t Axis(int64_t axis) const {
    const int64_t rank = std::ssize(shape);
    if (axis >= -rank && axis < rank) return axis < 0 ? axis + rank : axis;
    recorder.Refuse("a tensor of shape ", ToString(shape), " has no axis ", axis);
    return 0;
  }

  // No axes means all.
  Axes AllOf(Axes axes) const {
    for (int64_t& axis : axes) axis = Axis(axis);
    return axes.empty() ? Layout().Order(shape.size()) : axes;
  }

  Shape Without(const Axes& axes) const {
    Shape kept;
    for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
      if (std::ranges::count(axes, axis) == 0) kept.push_back(shape[axis]);
    }
    return kept;
  }

  Recorder& recorder;
  Graph& graph;
  ValueId id;
  Shape shape;
};

}  // namespace sluice
