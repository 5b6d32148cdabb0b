#include <map>

#include "core/ops/ops.h"
#include "scheduler/lowering/passes.h"
#include "scheduler/rewrite/rewriter.h"

namespace sluice {

namespace {

// Such weights are stored in 16 bits to save memory, which a packed copy would take again.
bool IsStoredNarrow(const Rewriter& rewriter, ValueId weight) {
  const int maker = rewriter.producer(weight);
  if (maker < 0) return rewriter.graph().type(weight).dtype != DType::kF32;
  return rewriter.node(maker).op->kind == OpKind::kView &&
         IsStoredNarrow(rewriter, rewriter.node(maker).inputs[0]);
}

}  // namespace

void PackWeights(Graph& graph, const Target& target) {
  // As a recurrent layer has. Packing then pays even if each step must do it again.
  constexpr size_t kManyReaders = 8;
  Rewriter rewriter(graph);
  struct Readers {
    Attrs form;
    Rate rate = Rate::kOnce;
    std::vector<int> nodes;
  };
  std::map<std::tuple<ValueId, std::string, Role, int>, Readers> by_form;
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const Node& node = rewriter.node(index);
    if (node.origin.rate == Rate::kOnce || node.inputs.size() < 2 || IsStoredNarrow(rewriter, node.inputs[1]))
      continue;
    const ValueId weight = node.inputs[1];
    // For the backward pass, a lasting copy would be a second one, in another form.
    const bool lasts = rewriter.IsConstant(weight) && node.origin.role == Role::kForward;
    if (!lasts && (node.op != &ops::kMatMul || rewriter.readers(weight).size() < kManyReaders)) continue;
    const std::optional<Attrs> form = target.WeightPacking(graph.SpecOf(node));
    if (!form) continue;
    const std::tuple key(weight, ToString(*form), node.origin.role, lasts ? 0 : node.origin.micro_batch);
    by_form.try_emplace(key, *form, lasts ? Rate::kOnce : Rate::kStep).first->second.nodes.push_back(index);
  }
  for (const auto& [key, readers] : by_form) {
    if (readers.rate == Rate::kStep && readers.nodes.size() < kManyReaders) continue;
    const ValueId weight = std::get<0>(key);
    const ValueId packed = rewriter.Insert(readers.nodes[0], readers.rate,
                                           [&] { return graph.Add(ops::kPack, {weight}, readers.form); });
    for (const int index : readers.nodes) {
      Node node = rewriter.node(index);
      node.inputs[1] = packed;
      node.attrs.As<ops::Packing>().weight_shape = graph.shape(weight);
      rewriter.Replace(index, std::move(node));
    }
  }
  rewriter.Finish();
}

}  // namespace sluice
