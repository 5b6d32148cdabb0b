#include <map>
#include <ranges>
#include <set>
#include <tuple>

#include "core/ops/build.h"
#include "core/ops/collectives.h"
#include "core/ops/ops.h"
#include "scheduler/lowering/passes.h"
#include "scheduler/rewrite/precision.h"

namespace sluice {
namespace {

class LayoutAssigner {
 public:
  LayoutAssigner(Graph& graph, const Target& target, std::vector<Shape> whole_shapes, bool same_bits)
      : graph_(graph),
        target_(target),
        whole_shapes_(std::move(whole_shapes)),
        same_bits_(same_bits),
        undecided_(graph.value_count()) {}

  void Run(VariableLayouts& variable_layouts) {
    for (const Variable& variable : graph_.variables) {
      const auto known = variable_layouts.find(variable.name);
      undecided_[variable.value] = known == variable_layouts.end();
      if (!undecided_[variable.value]) graph_.info(variable.value).type.layout = known->second;
    }
    std::map<ValueId, ValueId> variable_of;
    for (const Variable& variable : graph_.variables) variable_of[variable.updated] = variable.value;
    FindWishes();
    for (Node& node : std::exchange(graph_.nodes, {})) {
      const ValueIds outputs = node.outputs;
      const Rate rate = node.origin.rate;
      Assign(std::move(node));
      // Converted now, a variable's next value need not stay alive until the end of the step.
      for (const ValueId output : outputs) {
        const auto variable = variable_of.find(output);
        if (variable != variable_of.end() && !undecided_[variable->second] && rate == Rate::kStep) {
          InLayout(output, graph_.type(variable->second).layout);
        }
      }
    }

    for (GraphOutput& output : graph_.outputs) {
      graph_.origin = {.scope = output.name, .role = Role::kUpdate};
      output.value = InLayout(output.value, Layout());
    }
    for (Variable& variable : graph_.variables) {
      const Layout layout = graph_.type(variable.value).layout;
      variable_layouts[variable.name] = layout;
      graph_.origin = {.scope = variable.name, .role = Role::kUpdate};
      if (variable.updated != kNoValue) variable.updated = InLayout(variable.updated, layout);
    }
  }

 private:
  // A convolution may read its weight through views, as those of one or three axes do, or through arithmetic,
  // as with weight norm. This finds the layouts in which that needs no copy.
  void FindWishes() {
    for (const Node& node : std::views::reverse(graph_.nodes)) {
      if (node.op == &ops::kConv || node.op == &ops::kConvGradInput) {
        wishes_[node.inputs[1]] = target_.properties().conv_weight_layout;
      } else if (node.outputs.size() == 1 && wishes_.contains(node.outputs[0])) {
        for (const ValueId input : node.inputs) {
          if (const std::optional<Layout> layout = LayoutBefore(node, input, wishes_[node.outputs[0]]))
            wishes_[input] = *layout;
        }
      }
    }
  }

  // Of an input of an elementwise op or a view, if there is one that gives `after`.
  std::optional<Layout> LayoutBefore(const Node& node, ValueId input, const Layout& after) const {
    if (node.op == &ops::kElementwise && whole_shapes_[input] == whole_shapes_[node.outputs[0]]) return after;
    if (node.op == &ops::kTranspose) {
      Shape order = after.Order(whole_shapes_[node.outputs[0]].size());
      for (int64_t& axis : order) axis = node.attrs.As<ops::TransposeAttrs>().order[axis];
      return Layout(order);
    }
    if (node.op != &ops::kReshape) return std::nullopt;
    KernelSpec back{.inputs = {{DType::kF32, whole_shapes_[node.outputs[0]], after}},
                    .outputs = {{DType::kF32, whole_shapes_[input]}}};
    ops::kReshape.layouts(back, target_);
    return back.inputs[0].layout == after ? std::optional(back.outputs[0].layout) : std::nullopt;
  }

  void Decide(ValueId value, const Layout& layout) {
    if (!undecided_[value]) return;
    undecided_[value] = false;
    graph_.info(value).type.layout = layout;
    if (const auto source = cast_from_.find(value); source != cast_from_.end())
      Decide(source->second, layout);
  }

  void Assign(Node node) {
    // A new weight's cast leaves the choice to its own reader.
    if (const ValueId source = SourceOfCast(graph_, node); source != kNoValue && undecided_[source]) {
      undecided_[node.outputs[0]] = true;
      cast_from_[node.outputs[0]] = source;
      graph_.nodes.push_back(std::move(node));
      return;
    }
    for (const ValueId input : node.inputs) {
      if (const auto wish = wishes_.find(input); wish != wishes_.end()) Decide(input, wish->second);
    }
    KernelSpec spec = graph_.SpecOf(node);
    for (size_t i = 0; i < node.inputs.size(); ++i) spec.inputs[i].shape = whole_shapes_[node.inputs[i]];
    for (size_t i = 0; i < node.outputs.size(); ++i) spec.outputs[i].shape = whole_shapes_[node.outputs[i]];
    // A new variable is offered in the layout of an operand of its shape: momentum follows its weight.
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      for (size_t other = 0; undecided_[node.inputs[i]] && other < node.inputs.size(); ++other) {
        const TensorType& type = spec.inputs[other];
        if (type.shape == spec.inputs[i].shape && !type.layout.row_major())
          spec.inputs[i].layout = type.layout;
      }
    }
    // How a tensor was split shapes its layout, which must reach neither the activations nor the order of a
    // sum.
    const bool sums_weights = same_bits_ && node.op == &ops::kReduceSum && node.origin.role == Role::kUpdate;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const auto wish = sums_weights ? wishes_.end() : wishes_.find(node.inputs[i]);
      if (sums_weights || gathered_.contains(node.inputs[i]))
        spec.inputs[i].layout = wish != wishes_.end() ? wish->second : Layout();
    }
    if (node.op == &ops::kAllGather) gathered_.insert(node.outputs.begin(), node.outputs.end());
    if (node.op->layouts != nullptr) {
      node.op->layouts(spec, target_);
    } else {
      for (TensorType& input : spec.inputs) input.layout = Layout();
    }

    graph_.origin = node.origin;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      ValueId& input = node.inputs[i];
      Decide(input, spec.inputs[i].layout);
      input = InLayout(input, spec.inputs[i].layout);
    }
    for (size_t i = 0; i < node.outputs.size(); ++i)
      graph_.info(node.outputs[i]).type.layout = spec.outputs[i].layout;
    graph_.nodes.push_back(std::move(node));
  }

  ValueId InLayout(ValueId value, const Layout& layout) {
    const TensorType type = graph_.type(value);
    if (type.layout == layout) return value;
    const auto [entry, is_new] =
        converted_.try_emplace({value, layout.Order(type.shape.size()), graph_.origin.rate});
    if (!is_new) return entry->second;
    if (!type.SameOrderAs(layout)) return entry->second = ops::Copy(graph_, value, layout);
    const ValueId view = graph_.Add(ops::kReshape, {value}, ops::ReshapeAttrs{type.shape});
    graph_.info(view).type.layout = layout;
    return entry->second = view;
  }

  Graph& graph_;
  const Target& target_;
  std::vector<Shape> whole_shapes_;
  bool same_bits_;
  std::set<ValueId> gathered_;
  // Variables that no plan has used yet, which take whatever layout their first reader wants.
  std::vector<bool> undecided_;
  std::map<ValueId, ValueId> cast_from_;
  std::map<ValueId, Layout> wishes_;
  std::map<std::tuple<ValueId, std::vector<int64_t>, Rate>, ValueId> converted_;
};

std::vector<Shape> ShapesOf(const Graph& graph) {
  std::vector<Shape> shapes(graph.value_count());
  for (ValueId value = 0; value < std::ssize(shapes); ++value) shapes[value] = graph.shape(value);
  return shapes;
}

}  // namespace

void AssignLayouts(Graph& graph, const Target& target, VariableLayouts& variable_layouts,
                   const std::vector<Shape>& whole_shapes, bool same_bits) {
  LayoutAssigner(graph, target, whole_shapes.empty() ? ShapesOf(graph) : whole_shapes, same_bits)
      .Run(variable_layouts);
}

}  // namespace sluice
