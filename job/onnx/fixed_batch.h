// Runs a model that was exported for one batch size at another, if it can be shown to keep samples apart.
//
// Each value that depends on the batch must be the samples' own values, one after another along one axis.
// Shape arithmetic sees the sizes of the export, so it gives what the exporter's constants were made for.
#pragma once

#include <cstdint>
#include <functional>
#include <map>

#include "job/onnx/call.h"

namespace sluice::onnx {

class FixedBatch {
 public:
  using Lowering = std::function<Lowered(const ValueIds& inputs, bool training)>;

  FixedBatch(ImportState& state, int64_t exported, int64_t given)
      : state_(state), graph_(state.recorder.graph()), exported_(exported), given_(given) {}

  // Declares an input, which has the batch on axis 0.
  absl::Status AddInput(ValueId value, int64_t exported);
  Lowered Lower(const FileNode& node, const ValueIds& inputs, const Lowering& lowering);

 private:
  ValueId StandIn(ValueId value);
  absl::StatusOr<Shape> Rescaled(Shape shape, int64_t axis) const;
  Lowered LowerBatched(const FileNode& node, ValueIds inputs, ValueId expected, const Lowering& lowering);
  absl::Status CheckApart(size_t first_node) const;
  absl::Status FindAxis(ValueId value, ValueId expected);

  ImportState& state_;
  Graph& graph_;
  int64_t exported_;
  int64_t given_;
  std::map<ValueId, int64_t> axes_;      // Of the values that hold the batch.
  std::map<ValueId, ValueId> expanded_;  // For Expand's other results, their inputs.
};

}  // namespace sluice::onnx
