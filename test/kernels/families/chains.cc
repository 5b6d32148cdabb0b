// A chain's expected results are those of its links' references, one after another.
#include "core/ops/build.h"
#include "core/ops/chain.h"
#include "core/ops/norm.h"
#include "test/kernels/family.h"

namespace sluice::test {
namespace {

using ops::Scalars;

class ChainCaseList : CaseList {
 public:
  std::vector<OpCase> Build() && {
    // A product's result is written over, kept, or never stored.
    for (const int kept : {0, 1, 2}) {
      const ValueId y = ops::Conv(graph_, Give({2, 5, 23, 21}), Weights({26, 5, 3, 3}), {.pads = {1, 1}});
      const ValueId gated = ops::Map(graph_, {y, Give({2, 26, 1, 1})},
                                     [](const Scalars& x) { return x[0] * ops::Logistic(x[0] + x[1]); });
      const ValueId sums = ops::Reduce(graph_, ops::kReduceSum, gated, {2, 3});
      Finish(absl::StrCat("conv_gate_sum_", kept), kept == 0   ? ValueIds{gated, sums}
                                                   : kept == 1 ? ValueIds{y, gated, sums}
                                                               : ValueIds{sums});
    }
    const ops::BatchNormAttrs groups{{2, 0, 1}, {2, 0, 1}, 1e-3};
    const ValueId depthwise =
        ops::Conv(graph_, Give({3, 37, 17, 19}), Weights({37, 1, 3, 3}), {}, {1, 1}, 37);
    Finish("depthwise_moments", {depthwise, graph_.Add(ops::kBatchMoments, {depthwise}, groups)}).tolerance =
        1e-4;

    const ValueId rows =
        ops::Reshape(graph_, ops::MatMul(graph_, Give({700, 30}), Give({30, 42})), {7, 100, 42});
    const ValueId stream = ops::Map(graph_, ScalarOp::kAdd, {rows, Give({7, 100, 42})});
    const ValueId normal = ops::LayerNorm(graph_, stream, Give({42}), Give({42}), 1e-5);
    Finish("matmul_add_norm", {stream, normal});

    // The first result may not be written over x, which a later link reads.
    const ValueId x = Give({301, 99});
    const ValueId first = ops::Map(graph_, ScalarOp::kMul, {x, Give({301, 99})});
    const ValueId second = ops::Map(graph_, ScalarOp::kSub, {x, first});
    Finish("siblings",
           {first, second, ops::Convert(graph_, x, DType::kBF16),
            ops::Reduce(graph_, ops::kReduceMax, x, {1}), ops::Reduce(graph_, ops::kReduceSum, second, {0})});

    const Shape image{3, 10, 31, 29};
    const ValueId input = Give(image);
    const Array moments = Reference(ops::kBatchMoments, groups, {given_[input]})[0];
    const ValueId dy = ops::Map(graph_, ScalarOp::kMul, {Give(image), Give(image)});
    const ValueIds sums = graph_.Add(ops::kBatchNormGradSums, {dy, input, Give(moments)}, groups, 3);
    Finish("map_norm_sums", {dy, sums[0], sums[2]});
    return std::move(cases_);
  }

 private:
  ValueId Give(const Shape& shape) { return Give(Any(shape)); }
  ValueId Give(const Array& array) {
    return given_.emplace(graph_.NewValue({array.dtype, array.shape}), array).first->first;
  }
  ValueId Weights(const Shape& shape) {
    const ValueId weights = Give(shape);
    graph_.info(weights).type.layout = Layout({2, 3, 1, 0});
    return weights;
  }

  OpCase& Finish(std::string_view name, const ValueIds& results) {
    for (ValueId value = 0; value < static_cast<ValueId>(graph_.value_count()); ++value) {
      TensorType& type = graph_.info(value).type;
      if (type.rank() == 4 && type.layout.row_major()) type.layout = Layout::ChannelsLast(4);
    }
    std::vector<const Node*> links;
    for (const Node& node : graph_.nodes) {
      links.push_back(&node);
      const Arrays outputs = Reference(*node.op, node.attrs, ValuesOf(node.inputs));
      for (size_t i = 0; i < outputs.size(); ++i) given_[node.outputs[i]] = outputs[i];
    }
    const Node chain = ops::ChainOf(graph_, links, results);
    OpCase& entry = Add(ops::kChain, name, chain.attrs, ValuesOf(chain.inputs));
    for (const ValueId input : chain.inputs) entry.layouts.push_back(graph_.type(input).layout);
    entry.composed = ValuesOf(results);
    entry.cpu_only = true;
    graph_.nodes.clear();
    return entry;
  }

  Arrays ValuesOf(const ValueIds& values) const {
    Arrays arrays;
    for (const ValueId value : values) arrays.push_back(given_.at(value));
    return arrays;
  }

  Graph graph_;
  std::map<ValueId, Array> given_;
};

}  // namespace

Family ChainFamily() {
  return {{}, [] { return ChainCaseList().Build(); }};
}

}  // namespace sluice::test
