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
  Rewriter rewriter(graph);
  std::map<std::pair<ValueId, std::string>, ValueId> packed;
  const auto count = static_cast<int>(graph.nodes.size());
  for (int index = 0; index < count; ++index) {
    Node node = rewriter.node(index);
    if (node.origin.rate == Rate::kOnce || node.inputs.size() < 2 || !rewriter.IsConstant(node.inputs[1]))
      continue;
    // The backward pass would need a second copy, in another form.
    if (node.origin.role != Role::kForward || IsStoredNarrow(rewriter, node.inputs[1])) continue;
    const std::optional<Attrs> attrs = target.WeightPacking(graph.SpecOf(node));
    if (!attrs) continue;
    const ValueId weight = node.inputs[1];
    const auto [entry, is_new] = packed.try_emplace({weight, ToString(*attrs)});
    if (is_new)
      entry->second =
          rewriter.Insert(index, Rate::kOnce, [&] { return graph.Add(ops::kPack, {weight}, *attrs); });
    node.inputs[1] = entry->second;
    node.attrs.As<ops::Packing>().weight_shape = graph.shape(weight);
    rewriter.Replace(index, std::move(node));
  }
  rewriter.Finish();
}

}  // namespace sluice
