#include <algorithm>
#include <cmath>

#include "core/base/status.h"
#include "core/ops/attention.h"
#include "core/ops/head.h"
#include "job/planner/layouts.h"
#include "job/record/recorder.h"
#include "scheduler/cost/cost_model.h"
#include "scheduler/rewrite/layers.h"

namespace sluice {
namespace {

double BytesOf(const Graph& graph, ValueId value) {
  return static_cast<double>(graph.info(value).type.bytes());
}

}  // namespace

absl::StatusOr<Sketch> Sketch::Of(const Problem& problem) {
  const std::vector<StepKind> kinds = KindsToPrepare(problem.spec);
  ASSIGN_OR_RETURN(const Graph forward, Recorder::Record(problem.spec, kinds[0], Strategy()));
  ASSIGN_OR_RETURN(const Graph step, problem.Compiler(Strategy()).CompileGlobalStep(kinds[0]));
  Sketch sketch;
  sketch.rates_ = problem.rates;
  sketch.batch_ = kinds[0].batch;
  sketch.layers_ = std::max(CountLayers(forward), 1);
  sketch.plans_ = std::ssize(kinds);
  sketch.trains_ = problem.spec.trains();
  for (const StepKind& kind : kinds)
    sketch.nodes_ += std::ssize((kind.mode == Mode::kTrain ? step : forward).nodes);
  sketch.AddVariables(step);
  sketch.AddNodes(step);
  return sketch;
}

void Sketch::AddVariables(const Graph& graph) {
  for (const Variable& variable : graph.variables) {
    const double bytes = BytesOf(graph, variable.value);
    (variable.kind == Variable::Kind::kOptimizer ? optimizer_ : weights_) += bytes;
    if (variable.kind == Variable::Kind::kParameter && variable.updated != kNoValue) trained_ += bytes;
    largest_weight_ = std::max(largest_weight_, bytes);
  }
}

void Sketch::AddNodes(const Graph& graph) {
  // For each value of the forward pass that depends on the batch, the one whose memory it is.
  ValueIds activation(graph.value_count(), kNoValue);
  for (const GraphInput& input : graph.inputs) activation[input.value] = input.value;
  std::vector<bool> kept(graph.value_count());
  int64_t model_width = 0;
  Rates arithmetic_only = rates_;
  arithmetic_only.kernel_seconds = 0;
  arithmetic_only.bytes_per_second = HUGE_VAL;

  for (const Node& node : graph.nodes) {
    const double arithmetic = KernelSeconds(graph.SpecOf(node), arithmetic_only);
    if (node.origin.rate == Rate::kStep) arithmetic_seconds_ += arithmetic;
    // It has the forward pass's product too, and the guess counts that three times.
    if (node.op == &ops::kHead && node.origin.role == Role::kBackward) product_seconds_ += arithmetic / 3;
    if (node.op == &ops::kAttention)
      attended_bytes_ += 2 * (BytesOf(graph, node.inputs[0]) + BytesOf(graph, node.inputs[1]));
    if (node.op == &ops::kRoutedMatMul && node.origin.role == Role::kForward) {
      // A layer has three such products, of which two read each token once for each of its choices.
      const Shape rows = graph.shape(node.inputs[0]);
      if (rows.back() == model_width || model_width == 0)
        routed_bytes_ += BytesOf(graph, node.inputs[0]) / static_cast<double>(2 * rows.end()[-2]);
      if (model_width == 0) model_width = rows.back();
      routed_kept_bytes_ += BytesOf(graph, node.outputs[0]);
      experts_share_ +=
          static_cast<double>(graph.type(node.inputs[1]).size() * SizeOf(DType::kF32)) / weights_;
    }
    double read = 0;
    bool reads_weight = false;
    for (const ValueId input : node.inputs) {
      const ValueId root = activation[input];
      reads_weight |= root == kNoValue;
      if (root == kNoValue) continue;
      read += BytesOf(graph, input);
      if (node.origin.role == Role::kBackward && !kept[root]) kept_bytes_ += BytesOf(graph, root);
      if (node.origin.role == Role::kBackward) kept[root] = true;
    }
    if (node.origin.role != Role::kForward || (read == 0 && !node.origin.synthetic)) continue;
    double written = 0;
    for (const ValueId output : node.outputs) {
      activation[output] = node.op->kind == OpKind::kView && read > 0 ? activation[node.inputs[0]] : output;
      written += BytesOf(graph, output);
    }
    if (node.op->kind != OpKind::kKernel || node.origin.rate != Rate::kStep) continue;
    ++kernels_;
    largest_activation_ = std::max(largest_activation_, written);
    (arithmetic > 0 ? product_seconds_ : other_seconds_) +=
        arithmetic + (read + written) / rates_.bytes_per_second;
    if (arithmetic == 0 || !reads_weight) continue;
    ++products_;
    narrow_bytes_ += std::min(read, written);
  }
}

// Of the batch, in the largest share of a micro-batch.
double Sketch::RowFraction(const Strategy& strategy) const {
  return static_cast<double>(CeilDiv(CeilDiv(batch_, strategy.micro_batches), strategy.data)) /
         static_cast<double>(batch_ * strategy.context);
}

// Of the layers, on the longest stage.
double Sketch::StageFraction(const Strategy& strategy) const {
  return static_cast<double>(CeilDiv(layers_, strategy.pipeline)) / static_cast<double>(layers_);
}

// The part of a kind of tensor that a rank holds of its stage's and tensor rank's, if `level` is the first
// that divides it.
double Sketch::Held(const Strategy& strategy, Shard level) const {
  if (strategy.shard >= level) return 1.0 / (strategy.data * strategy.context);
  const double experts = std::min(experts_share_, 1.0);
  return 1 - experts + experts / strategy.expert;
}

double Sketch::LeastSeconds(const Strategy& strategy) const { return arithmetic_seconds_ / strategy.ranks(); }

double Sketch::LeastBytes(const Strategy& strategy) const {
  return (weights_ * Held(strategy, Shard::kParameters) + optimizer_ * Held(strategy, Shard::kOptimizer)) /
         strategy.tensor / strategy.pipeline;
}

double Sketch::GuessSeconds(const Strategy& strategy) const {
  const Mesh mesh = strategy.mesh();
  const double micro_batches = strategy.micro_batches;
  const double stage = StageFraction(strategy);
  const double share = stage / strategy.tensor;  // Of the weights.
  const double products = std::max(products_ * stage, 1.0);
  const double boundary = narrow_bytes_ * RowFraction(strategy) / std::max(products_, 1.0);
  // As so many all-reduces, each of which is a reduce-scatter and a gather.
  const auto all_reduces = [&](double count, double bytes, size_t axis) {
    return count * ReshardSeconds(Placement::Partial(), Placement::Broadcast(), bytes, mesh, axis, rates_);
  };

  const double forward =
      kernels_ * stage * rates_.kernel_seconds + weights_ * share / rates_.bytes_per_second +
      (product_seconds_ * share + other_seconds_ * (stage + share) / 2) * RowFraction(strategy);
  const double passes = (trains_ ? 3 : 1) + (strategy.recompute ? 1 : 0);
  double micro_batch = passes * forward + all_reduces(products * (passes - 1) / 2, boundary, kTensorAxis);
  const double layers = stage * static_cast<double>(layers_);
  const double of_layer = RowFraction(strategy) / static_cast<double>(layers_);
  micro_batch += (passes - 1) * layers *
                 (all_reduces(1, routed_bytes_ * of_layer * strategy.expert, kExpertAxis) +
                  4 * ReshardSeconds(Placement::Split(1), Placement::Split(2),
                                     attended_bytes_ * of_layer * strategy.context / strategy.tensor / 4,
                                     mesh, kContextAxis, rates_));
  if (strategy.pipeline > 1)
    micro_batch += 2 * strategy.interleave * SendSeconds(boundary, mesh, kStageAxis, rates_);
  if (micro_batches > 1)
    micro_batch += 3 * trained_ * share * Held(strategy, Shard::kGradients) / rates_.bytes_per_second;
  const double update =
      (3 * trained_ + 2 * optimizer_) * share * Held(strategy, Shard::kOptimizer) / rates_.bytes_per_second;
  const double compute =
      (micro_batches + (strategy.pipeline - 1.0) / strategy.interleave) * micro_batch + update;

  const double scatters = strategy.shard >= Shard::kGradients || strategy.fixed_shares ? micro_batches : 1;
  const double gathers = strategy.shard == Shard::kParameters ? 2 * micro_batches : 1;
  const double copied = trained_ * share * Held({.expert = strategy.expert}, Shard::kOptimizer);
  const double links = all_reduces(products * (scatters + gathers) / 2, copied / products, kDataAxis) +
                       all_reduces(products * (scatters + gathers) / 2, copied / products, kContextAxis);
  // Without sharding, sums travel beside the last micro-batch's backward pass alone.
  const double hidden = std::min(links, (strategy.shard >= Shard::kGradients ? compute : micro_batch) / 2);
  return compute + links - (rates_.links_use_cores ? 0 : hidden);
}

double Sketch::GuessArenaBytes(const Strategy& strategy) const {
  const double stage = StageFraction(strategy);
  // Some activations are whole on every tensor rank, and experts have room for all their group's tokens.
  const double split = (1 + 3.0 / strategy.tensor) / 4 *
                       (1 + (strategy.expert - 1) * routed_kept_bytes_ / std::max(kept_bytes_, 1.0));
  const double lead = strategy.interleave > 1 ? (strategy.pipeline - 1.0) / strategy.interleave : 0;
  const double in_flight = std::min<double>(strategy.pipeline + lead, strategy.micro_batches);
  const double layer = kept_bytes_ * split / static_cast<double>(layers_);
  const double boundaries = narrow_bytes_ / std::max(products_, 1.0) * static_cast<double>(layers_) * stage;
  const double kept =
      strategy.recompute ? boundaries * in_flight + 2 * layer : kept_bytes_ * split * stage * in_flight;
  const double activations = (kept + 2 * largest_activation_ / strategy.tensor) * RowFraction(strategy);
  const double sums = strategy.micro_batches > 1 ? trained_ * stage * Held(strategy, Shard::kGradients) : 0;
  const double passing = largest_weight_ * (strategy.shard == Shard::kParameters ? 3 : 1);
  return activations + (sums + passing) / strategy.tensor;
}

int64_t Sketch::CompileWork(const Strategy& strategy) const {
  constexpr int64_t kForEachPlan = 20;
  const int64_t placing = strategy.tensor > 1 ? 3 : 2;
  const int unrolled = IsLong(strategy, nodes_) ? SteadyMicroBatches(strategy) + 2 : strategy.micro_batches;
  return nodes_ * (placing + unrolled * (strategy.recompute ? 4 : 3) / 3) +
         (nodes_ / 4 + kForEachPlan * plans_) * strategy.pipeline;
}

}  // namespace sluice
