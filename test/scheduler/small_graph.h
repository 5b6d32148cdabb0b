// A fixture for building small graphs by hand and looking at what the passes make of them.
#pragma once

#include <gtest/gtest.h>

#include <stdexcept>
#include <string>

#include "absl/strings/str_join.h"
#include "core/ops/build.h"
#include "core/ops/collectives.h"
#include "core/ops/ops.h"
#include "scheduler/check/verify.h"
#include "scheduler/compiler.h"
#include "scheduler/fusion/passes.h"
#include "scheduler/sharding/passes.h"

namespace sluice::test {

// Like a GPU's: memory of its own, and workspace for the ops that compute most.
class PaperTarget : public Target {
 public:
  const Properties& properties() const override { return properties_; }
  bool HasKernel(const KernelSpec& spec) const override { return spec.op->decomposition == nullptr; }
  int64_t WorkspaceBytes(const KernelSpec& spec) const override {
    return spec.op->flops != nullptr ? 1000 : 0;
  }

 private:
  Properties properties_{
      .name = "paper", .separate_memory = true, .conv_weight_layout = Layout({2, 3, 1, 0})};
};

// Minimises "y0" along the last of a chain of so many running sums of the gradient.
inline Training Descent(int moments, double lr = 1e-3) {
  const auto rule = [moments](Graph& graph, const RuleOperands& x) {
    ValueId step = x.gradient;
    for (int moment = 0; moment < moments; ++moment) {
      const std::string name = "moment" + std::to_string(moment);
      step = ops::Map(graph, {x.state(name), step}, [](const ops::Scalars& v) { return 0.9 * v[0] + v[1]; });
      x.assign(name, step);
    }
    return ops::Map(graph, {x.weight, x.lr, step}, [](const ops::Scalars& v) { return v[0] - v[1] * v[2]; });
  };
  return {.loss = "y0", .rest = {.lr = lr, .rule = rule}};
}

class SmallGraph : public testing::Test {
 protected:
  ValueId Input(const Shape& shape) {
    return graph_.AddInput("x" + std::to_string(graph_.inputs.size()), {DType::kF32, shape});
  }
  ValueId Weight(const Shape& shape) {
    return graph_.AddVariable("w" + std::to_string(graph_.variables.size()), {DType::kF32, shape},
                              Variable::Kind::kParameter, {});
  }
  void Output(ValueId value) {
    graph_.outputs.push_back({"y" + std::to_string(graph_.outputs.size()), value});
  }
  ValueId Map(ScalarOp op, const ValueIds& inputs) { return ops::Map(graph_, op, inputs); }

  // Makes the graph a chain of square linear layers, and trains it.
  void TrainChain(int layers, int64_t width) {
    ValueId x = Input({6, width});
    for (int layer = 0; layer < layers; ++layer)
      x = Map(ScalarOp::kRelu, {ops::MatMul(graph_, x, Weight({width, width}))});
    Output(ops::SumAll(graph_, x));
    options_.training = Descent(/*moments=*/1);
  }

  // The nodes' ops in order, views left out. Also checks the graph.
  std::string Ops() const {
    EXPECT_EQ(graph_.status(), absl::OkStatus());
    EXPECT_EQ(Verify(graph_), absl::OkStatus());
    std::vector<std::string_view> names;
    for (const Node& node : graph_.nodes) {
      if (node.op->kind != OpKind::kView) names.push_back(node.op->name);
    }
    return absl::StrJoin(names, " ");
  }

  Plan Compile(int ranks, int rank = 0) {
    options_.strategy.data = ranks;
    VariableHomes homes;
    VariableLayouts layouts;
    const absl::StatusOr<Graph> global = CompileGlobal(graph_, options_, homes);
    const absl::StatusOr<Plan> plan =
        global.ok() ? CompileRank(*global, options_, rank, layouts) : global.status();
    if (!plan.ok()) throw std::runtime_error(plan.status().ToString());
    return *plan;
  }

  static Mesh DataMesh(int ranks) { return Mesh::Of(1, 1, ranks, 1); }

  Graph graph_;
  PaperTarget target_;
  CompileOptions options_{.target = &target_};
};

}  // namespace sluice::test
