// A product of matrices with odd rows, such as GPT-2's 50257 logits, gets only the libraries' slowest
// kernels. Zeros round its operands change none of its sums.
#include <map>
#include <tuple>
#include <utility>

#include "core/ops/build.h"
#include "core/ops/head.h"
#include "core/ops/ops.h"
#include "scheduler/fusion/passes.h"

namespace sluice {
namespace {

// The product with all three of its sizes rounded up, but for one that is the length of no operand's rows.
KernelSpec Aligned(KernelSpec spec, int64_t multiple) {
  Shape& a = spec.inputs[0].shape;
  Shape& b = spec.inputs[1].shape;
  const ops::Transposes transposes = spec.attrs.As<ops::Transposes>();
  int64_t& rows = a[transposes.a ? 1 : 0];
  int64_t& inner = a[transposes.a ? 0 : 1];
  int64_t& columns = b[transposes.b ? 0 : 1];
  if (transposes.a) rows = RoundUp(rows, multiple);
  if (!transposes.a || transposes.b) inner = b[transposes.b ? 1 : 0] = RoundUp(inner, multiple);
  columns = RoundUp(columns, multiple);
  if (spec.inputs.size() > 2) spec.inputs[2].shape = {columns};
  if (spec.inputs.size() > 3) spec.inputs[3].shape = {rows, columns};
  spec.outputs = ops::kMatMul.infer(spec).value();
  return spec;
}

// A head is told how many of its classes are none.
KernelSpec AlignedHead(KernelSpec spec, int64_t multiple) {
  ops::HeadAttrs& attrs = spec.attrs.As<ops::HeadAttrs>();
  Shape& w = spec.inputs[1].shape;
  const size_t axis = attrs.classes_first ? 0 : 1;
  attrs.sums.padding = RoundUp(w[axis], multiple) - w[axis];
  for (int64_t* size : {&spec.inputs[0].shape[1], &w[0], &w[1]}) *size = RoundUp(*size, multiple);
  if (attrs.bias) spec.inputs[3].shape = {w[axis]};
  spec.outputs = ops::kHead.infer(spec).value();
  return spec;
}

// Whether the copies take less time than the aligned product, which is taken to be twice as fast at least.
bool Pays(const KernelSpec& given, const KernelSpec& aligned, const Rates& rates) {
  double seconds = 0;
  for (const auto operands : {&KernelSpec::inputs, &KernelSpec::outputs}) {
    for (size_t i = 0; i < (given.*operands).size(); ++i) {
      const TensorType& type = (aligned.*operands)[i];
      if (type.shape != (given.*operands)[i].shape)
        seconds += rates.kernel_seconds + 2 * static_cast<double>(type.bytes()) / rates.bytes_per_second;
    }
  }
  return seconds > 0 && seconds < given.op->flops(given) / rates.half_flops_per_second;
}

class Aligner {
 public:
  Aligner(Graph& graph, const Target& target) : graph_(graph), target_(target.properties()) {}

  void Run() {
    for (Node& node : std::exchange(graph_.nodes, {})) {
      if (!Align(node)) graph_.nodes.push_back(std::move(node));
    }
    graph_.origin = {};
  }

 private:
  bool Align(const Node& node) {
    const bool head = node.op == &ops::kHead;
    if ((node.op != &ops::kMatMul && !head) || node.origin.rate == Rate::kOnce) return false;
    const KernelSpec given = graph_.SpecOf(node);
    const DType dtype = given.inputs[0].dtype;
    if (given.outputs[0].rank() != 2 || (dtype == DType::kF32 && !node.attrs.As<ops::Rounding>().tf32))
      return false;
    const KernelSpec aligned = (head ? AlignedHead : Aligned)(given, target_.row_alignment / SizeOf(dtype));
    if (!Pays(given, aligned, target_.rates)) return false;

    graph_.origin = node.origin;
    ValueIds inputs = node.inputs;
    for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = Padded(inputs[i], aligned.inputs[i].shape);
    Node product{node.op, inputs, node.outputs, aligned.attrs, node.origin};
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (aligned.outputs[i].shape != given.outputs[i].shape)
        product.outputs[i] = graph_.NewValue(aligned.outputs[i]);
    }
    graph_.nodes.push_back(product);
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (product.outputs[i] == node.outputs[i]) continue;
      const Shape& shape = given.outputs[i].shape;
      ops::Slice(graph_, product.outputs[i], Shape(shape.size()), shape);
      graph_.nodes.back().outputs = {node.outputs[i]};
    }
    return true;
  }

  // A layer's two gradients share one copy of dy.
  ValueId Padded(ValueId value, const Shape& shape) {
    if (graph_.shape(value) == shape) return value;
    const auto [entry, is_new] =
        padded_.try_emplace({value, shape, graph_.origin.role, graph_.origin.micro_batch});
    if (is_new) entry->second = ops::Pad(graph_, value, Shape(shape.size()), shape);
    return entry->second;
  }

  Graph& graph_;
  const Target::Properties& target_;
  std::map<std::tuple<ValueId, Shape, Role, int>, ValueId> padded_;
};

}  // namespace

void AlignProducts(Graph& graph, const Target& target) {
  if (target.properties().row_alignment > 1) Aligner(graph, target).Run();
}

}  // namespace sluice
