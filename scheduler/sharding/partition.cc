// Writes out a stage's schedule with one rank's shapes. From here on each micro-batch has nodes of its own,
// so the later passes, and the runtime, need know nothing of micro-batches or stages.
#include <algorithm>

#include "core/ops/collectives.h"
#include "scheduler/rewrite/passes.h"
#include "scheduler/sharding/passes.h"
#include "scheduler/sharding/reshards.h"
#include "scheduler/sharding/schedule.h"

namespace sluice {
namespace {

class Partitioner {
 public:
  Partitioner(const Graph& global, const Mesh& mesh, int rank, GradientTraffic traffic, Precision precision)
      : global_(global),
        mesh_(mesh),
        rank_(rank),
        traffic_(traffic),
        precision_(precision),
        stage_(mesh.Coordinate(rank, kStageAxis)),
        micro_batches_(mesh.size(kMicroAxis)),
        producers_(global.Producers()),
        parts_(global.value_count()),
        sums_(global.nodes.size(), kNoValue) {
    for (const GraphInput& input : global.inputs) parts_[input.value].assign(micro_batches_, kNoValue);
    for (const Node& node : global.nodes) {
      const bool repeated = Repeats(global, node) && !Accumulates(global, node);
      for (const ValueId output : node.outputs)
        parts_[output].assign(repeated ? micro_batches_ : 1, kNoValue);
    }
  }

  RankGraph Run() && {
    Graph& graph = local_.graph;
    for (int micro = 0; micro < micro_batches_; ++micro) {
      for (GraphInput input : global_.inputs) {
        input.value = Declare(input.value, micro);
        graph.inputs.push_back(std::move(input));
      }
    }
    for (const auto& [value, tensor] : global_.constants)
      graph.constants.push_back({Declare(value, 0), tensor});
    for (Variable variable : global_.variables) {
      if (variable.stage != kEveryStage && !Hosts(variable.stage)) continue;
      variable.value = Declare(variable.value, 0);
      graph.variables.push_back(std::move(variable));
    }
    for (const Instance instance : ScheduleStage(global_, mesh_, stage_)) EmitAll({instance});
    graph.outputs = global_.outputs;
    for (ValueId* result : graph.Results()) {
      if (Part(*result, 0) == kNoValue) EmitAll(Makers(*result, 0));
      *result = Part(*result, 0);
    }
    RemoveDeadCode(graph);
    return std::move(local_);
  }

 private:
  bool Hosts(int stage) const { return mesh_.HostOf(stage) == stage_; }
  int RankFor(int micro) const { return mesh_.Neighbour(rank_, kMicroAxis, micro); }

  Box BoxOf(ValueId value, int micro) const {
    const ValueInfo& whole = global_.info(value);
    return mesh_.BoxOf(whole.type.shape, whole.sharding, RankFor(micro));
  }

  ValueId& Part(ValueId value, int micro) {
    ValueIds& parts = parts_[value];
    if (parts.empty()) parts.push_back(kNoValue);
    return parts[parts.size() == 1 ? 0 : micro];
  }

  ValueId Declare(ValueId value, int micro) {
    const TensorType& whole = global_.info(value).type;
    local_.whole_shapes.push_back(whole.shape);
    return Part(value, micro) = local_.graph.NewValue({whole.dtype, BoxOf(value, micro).shape});
  }

  bool Joins(const Node& node) const {
    return node.op == &ops::kReshard && global_.info(node.inputs[0]).sharding[kMicroAxis].split() &&
           global_.info(node.outputs[0]).sharding[kMicroAxis].broadcast();
  }

  // The type in which a sum's terms travel, where the job asks for 16 bits. The tensor axis sums activations
  // and their gradients. Weights' gradients are what the backward pass makes and only updates read, and so
  // are not losses, running statistics or norms.
  std::optional<DType> NarrowTraffic(const Node& reshard) const {
    const ValueId input = reshard.inputs[0];
    const size_t axis = reshard.attrs.As<ops::ReshardAttrs>().mesh_axis;
    const DType dtype = global_.info(input).type.dtype;
    if (!global_.info(input).sharding[axis].partial() || !IsFloat(dtype) || dtype == DType::kF64)
      return std::nullopt;
    if (axis == kTensorAxis) {
      if (precision_ != Precision::kBf16 && precision_ != Precision::kF16) return std::nullopt;
      if (dtype == DType::kF32 && reshard.origin.role != Role::kBackward) return std::nullopt;
      return precision_ == Precision::kF16 ? DType::kF16 : DType::kBF16;
    }
    if (traffic_ != GradientTraffic::kBf16 || reshard.origin.role != Role::kUpdate) return std::nullopt;
    int maker = producers_[input];
    while (maker >= 0 && global_.nodes[maker].op->kind == OpKind::kReshard)
      maker = producers_[global_.nodes[maker].inputs[0]];
    if (maker < 0 || global_.nodes[maker].origin.role != Role::kBackward) return std::nullopt;
    return DType::kBF16;
  }

  // The runs that make a value, last first.
  std::vector<Instance> Makers(ValueId value, int micro) const {
    const int index = producers_[value];
    if (!Accumulates(global_, global_.nodes[index])) return {{index, parts_[value].size() == 1 ? 0 : micro}};
    std::vector<Instance> runs;
    for (int each = micro_batches_; each-- > 0;) runs.push_back({index, each});
    return runs;
  }

  // The runs that make an input which is still missing, or none. Those belong to no stage, and come only now.
  std::vector<Instance> Missing(Instance instance) {
    const Node& node = global_.nodes[instance.node];
    if (node.op == &ops::kTransfer && !Hosts(node.attrs.As<ops::TransferAttrs>().from)) return {};
    const int count = Joins(node) ? micro_batches_ : 1;
    for (const ValueId input : node.inputs) {
      for (int micro = instance.micro_batch; micro < instance.micro_batch + count; ++micro) {
        if (Part(input, micro) == kNoValue) return Makers(input, micro);
      }
    }
    return {};
  }

  void EmitAll(std::vector<Instance> stack) {
    while (!stack.empty() && local_.graph.status().ok()) {
      const Instance instance = stack.back();
      if (const std::vector<Instance> missing = Missing(instance); !missing.empty()) {
        stack.insert(stack.end(), missing.begin(), missing.end());
        continue;
      }
      stack.pop_back();
      const Node& node = global_.nodes[instance.node];
      Origin& origin = local_.graph.origin = node.origin;
      origin.micro_batch = Repeats(global_, node) ? instance.micro_batch : micro_batches_ - 1;
      if (node.op->kind == OpKind::kReshard)
        Move(node, instance);
      else
        Compute(node, instance.micro_batch);
    }
  }

  void Compute(const Node& whole, int micro) {
    Node node{whole.op, {}, {}, whole.attrs, local_.graph.origin};
    for (const ValueId input : whole.inputs) node.inputs.push_back(Part(input, micro));
    for (const ValueId output : whole.outputs) node.outputs.push_back(Declare(output, micro));
    if (node.attrs.shape() != nullptr) node.attrs = node.attrs.WithShape(local_.graph.shape(node.outputs[0]));
    if (node.op->localize != nullptr) {
      const auto boxes = [&](const ValueIds& values) {
        std::vector<Box> all;
        for (const ValueId value : values) all.push_back(BoxOf(value, micro));
        return all;
      };
      node.op->localize(node.attrs, boxes(whole.inputs), boxes(whole.outputs));
    }
    local_.graph.nodes.push_back(std::move(node));
  }

  void Move(const Node& node, Instance instance) {
    const int micro = instance.micro_batch;
    const ValueInfo& from = global_.info(node.inputs[0]);
    const Sharding& to = global_.info(node.outputs[0]).sharding;
    const ValueId input = Part(node.inputs[0], micro);
    ValueId& output = Part(node.outputs[0], micro);
    Resharder resharder(local_, mesh_, RankFor(micro), from.type);
    if (node.op == &ops::kPin) {
      output = input;
    } else if (node.op == &ops::kTransfer) {
      const int source = node.attrs.As<ops::TransferAttrs>().from;
      if (const Shape others = Destinations(node); Hosts(source) && !others.empty())
        resharder.Send(input, others);
      output = Hosts(source) ? input : resharder.Receive(from.sharding, mesh_.HostOf(source));
    } else if (Accumulates(global_, node)) {
      ValueId& sum = sums_[instance.node];
      const bool last = micro == micro_batches_ - 1;
      sum = micro == 0             ? input
            : mesh_.fixed_shares() ? resharder.AddOnFirstRank(sum, input)
                                   : resharder.Add(sum, input);
      // Ranks' terms are added in their order, so fixed shares are added one after another.
      if (node.attrs.As<ops::ReshardAttrs>().mesh_axis == kDataAxis) {
        Sharding next = to;
        if (!last) next[kDataAxis] = Placement::Broadcast();
        sum = resharder.Change(sum, from.sharding, next, kDataAxis);
      }
      if (last) output = sum;
    } else if (Joins(node)) {
      output = resharder.Join(parts_[node.inputs[0]], from.sharding, kMicroAxis);
    } else {
      const size_t axis = node.attrs.As<ops::ReshardAttrs>().mesh_axis;
      const std::optional<DType> narrow = NarrowTraffic(node);
      output = narrow ? resharder.Sum(input, from.sharding, to[axis], axis, *narrow)
                      : resharder.Change(input, from.sharding, to, axis);
    }
  }

  Shape Destinations(const Node& transfer) const {
    Shape others;
    for (int stage = 0; stage < mesh_.size(kStageAxis); ++stage) {
      const bool reads = transfer.origin.stage == kEveryStage || mesh_.HostOf(transfer.origin.stage) == stage;
      if (reads && stage != stage_) others.push_back(stage);
    }
    return others;
  }

  const Graph& global_;
  const Mesh& mesh_;
  int rank_;
  GradientTraffic traffic_;
  Precision precision_;
  int stage_;
  int micro_batches_;
  std::vector<int> producers_;
  RankGraph local_;
  std::vector<ValueIds> parts_;  // For each global value: this rank's, for each micro-batch if it repeats.
  ValueIds sums_;                // For each node that accumulates: the sum so far.
};

}  // namespace

std::vector<Shape> Partition(Graph& graph, const Mesh& mesh, int rank, GradientTraffic traffic,
                             Precision precision) {
  RankGraph local = Partitioner(graph, mesh, rank, traffic, precision).Run();
  graph = std::move(local.graph);
  return std::move(local.whole_shapes);
}

}  // namespace sluice
