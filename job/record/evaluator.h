// Computes values of a graph that is still being recorded, with the CPU's kernels.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "core/backend/device.h"
#include "core/graph/graph.h"

namespace sluice {

// Remembers what it has computed. The graph must outlive it, and may only grow.
class Evaluator {
 public:
  explicit Evaluator(const Graph& graph) : graph_(graph) {}

  // For a graph that is run this way, and never compiled. Tensors may then have any size, and of the large
  // ones it remembers only those that were asked for.
  void Interpret(int threads) { threads_ = threads; }

  // The inputs, variables and synthetic inputs that `value` depends on, and that were not given.
  ValueIds Unknowns(ValueId value);
  void Give(ValueId value, Tensor tensor) { known_[value] = std::move(tensor); }
  // For a value with no unknowns.
  absl::StatusOr<Tensor> Evaluate(ValueId value);

 private:
  struct Work {
    std::vector<size_t> nodes;  // In the graph's order.
    ValueIds unknowns;
  };

  Work WorkFor(ValueId value);
  absl::Status Run(const Node& node);
  absl::StatusOr<Tensor> Allocate(const TensorType& type);
  absl::StatusOr<std::vector<Tensor>> Launch(const KernelSpec& spec, const ValueIds& inputs);

  const Graph& graph_;
  size_t constants_seen_ = 0;
  std::map<ValueId, Tensor> known_;
  std::optional<int> threads_;
  std::shared_ptr<Device> device_;
};

}  // namespace sluice
