// The gradient of a table becomes one row for each index: the last index that names a place has the sum of
// all that do, and the others have zeros. The updated rows are then those of the dense update.
#include <algorithm>

#include "core/ops/build.h"
#include "scheduler/rewrite/passes.h"
#include "scheduler/rewrite/rewriter.h"
#include "scheduler/training/passes.h"

namespace sluice {
namespace {

// With fewer places for each index, one pass over the table is cheaper.
constexpr int64_t kPlacesPerIndex = 8;

enum class AtZero : uint8_t { kUnknown, kZero, kWeight };

// What an elementwise node of one result gives where the gradient is zero.
AtZero WithoutGradient(const Node& node, ValueId gradient, ValueId weight) {
  using enum AtZero;
  const Expr& expr = node.attrs.As<Expr>();
  std::vector<AtZero> known;
  const auto of = [&](const Instr& instr) {
    if (instr.op == ScalarOp::kInput) {
      const ValueId input = node.inputs[instr.args[0]];
      return input == gradient ? kZero : input == weight ? kWeight : kUnknown;
    }
    const auto arg = [&](int i) { return known[instr.args[i]]; };
    if (instr.op == ScalarOp::kMul) return arg(0) == kZero || arg(1) == kZero ? kZero : kUnknown;
    if (instr.op == ScalarOp::kAdd && arg(0) == kZero) return arg(1);
    if ((instr.op == ScalarOp::kAdd || instr.op == ScalarOp::kSub) && arg(1) == kZero) return arg(0);
    return instr.op == ScalarOp::kSelect && arg(1) == arg(2) ? arg(1) : kUnknown;
  };
  for (const Instr& instr : expr.code) known.push_back(of(instr));
  return expr.results.size() == 1 ? known[expr.results[0]] : kUnknown;
}

class Table {
 public:
  Table(Rewriter& rewriter, int scatter)
      : rewriter_(rewriter),
        graph_(rewriter.graph()),
        index_(scatter),
        scatter_(rewriter.node(scatter)),
        gradient_(scatter_.outputs[0]),
        shape_(graph_.shape(gradient_)),
        indices_(scatter_.inputs[0]) {}

  void Run() {
    const int64_t count = graph_.type(indices_).size();
    const std::set<int> readers = rewriter_.readers(gradient_);
    if (scatter_.attrs.As<ops::Along>().axis != 0 || count == 0 || count * kPlacesPerIndex > shape_[0] ||
        !std::ranges::all_of(readers, [&](int reader) { return Suits(reader); }))
      return;
    ValueId last = kNoValue;
    const ValueId sums = rewriter_.Insert(index_, Rate::kStep, [&] {
      last = graph_.Add(ops::kLastEqual, {indices_}, ops::PlacesAttrs{shape_[0]});
      Shape rows = shape_;
      rows[0] = count;
      return graph_.Add(ops::kScatter, {last, scatter_.inputs[1]}, scatter_.attrs.WithShape(rows));
    });
    for (const int reader : readers) {
      const ValueId weight = WeightUpdatedBy(rewriter_.node(reader));
      rewriter_.Bypass(reader, rewriter_.Insert(reader, Rate::kStep, [&] {
        if (weight == kNoValue) return Repeat(reader, sums, kNoValue, kNoValue);
        // Indices that name one place all store the same row.
        const ValueId own = ops::Gather(graph_, sums, last, 0);
        const ValueId rows = Repeat(reader, own, weight, ops::Gather(graph_, weight, indices_, 0));
        return ops::Scatter(graph_, weight, indices_, rows, 0, ops::Combine::kAssign);
      }));
    }
    rewriter_.Erase(index_);
  }

 private:
  ValueId WeightUpdatedBy(const Node& node) const {
    const auto found = std::ranges::find(graph_.variables, node.outputs[0], &Variable::updated);
    return found == graph_.variables.end() ? kNoValue : found->value;
  }

  // Such an update, or terms of the gradients' norm.
  bool Suits(int reader) const {
    if (reader == Graph::kResult) return false;
    const Node& node = rewriter_.node(reader);
    if (node.op != &ops::kElementwise || graph_.type(node.outputs[0]) != graph_.type(gradient_)) return false;
    const ValueId weight = WeightUpdatedBy(node);
    const auto is_known = [&](ValueId input) {
      return input == gradient_ || input == weight || graph_.shape(input).empty();
    };
    if (!std::ranges::all_of(node.inputs, is_known)) return false;
    const AtZero result = WithoutGradient(node, gradient_, weight);
    if (weight != kNoValue) return result == AtZero::kWeight;
    const std::optional<int> sum = rewriter_.SoleReader(node.outputs[0]);
    return result == AtZero::kZero && sum && rewriter_.node(*sum).op == &ops::kReduceSum &&
           rewriter_.node(*sum).attrs.As<ops::ReduceAttrs>().axes.size() == shape_.size();
  }

  ValueId Repeat(int reader, ValueId gradient, ValueId weight, ValueId rows) {
    Node node = rewriter_.node(reader);
    std::ranges::replace(node.inputs, gradient_, gradient);
    std::ranges::replace(node.inputs, weight, rows);
    return graph_.Add(ops::kElementwise, node.inputs, node.attrs.WithShape(graph_.shape(gradient)));
  }

  Rewriter& rewriter_;
  Graph& graph_;
  int index_;
  Node scatter_;
  ValueId gradient_;
  Shape shape_;
  ValueId indices_;
};

}  // namespace

void UpdateNamedRows(Graph& graph, const CompileOptions& options) {
  // The other axes would divide the table, or need all micro-batches' indices at once.
  if (const Mesh mesh = options.strategy.mesh(); mesh.ranks() != mesh.size(kDataAxis)) return;
  Rewriter rewriter(graph);
  const auto count = static_cast<int>(graph.nodes.size());
  for (int index = 0; index < count; ++index) {
    const Node& node = rewriter.node(index);
    if (node.op == &ops::kScatter && node.inputs.size() == 2) Table(rewriter, index).Run();
  }
  rewriter.Finish();
  Decompose(graph, *options.target);
}

}  // namespace sluice
