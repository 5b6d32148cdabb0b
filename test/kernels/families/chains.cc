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

    for (OpCase& entry : cases_) entry.cpu_only = true;
    for (const int64_t width : {33, 40, 768, 4096}) AddRowNorms(width);
    for (const int64_t width : {7, 264}) {
      AddSums(width);
      AddBatchNorms(width);
    }
    return std::move(cases_);
  }

  std::vector<OpCase> BuildLed() && {
    const ValueId y = ops::Conv(graph_, Narrow({2, 16, 6, 6}), Narrow({24, 16, 3, 3}), {.pads = {1, 1}});
    Finish("led_conv_moments", {y, graph_.Add(ops::kBatchMoments, {y}, OneGroup(2))});

    const Shape image{2, 16, 6, 6};
    for (const bool residual : {false, true}) {
      const ValueId dy = graph_.Add(ops::kConvGradInput, {Narrow({2, 24, 6, 6}), Narrow({24, 16, 3, 3})},
                                    ops::ConvAttrs{.pads = {1, 1}, .shape = image});
      const ValueId x = Narrow(image);
      ops::BatchNormAttrs attrs = OneGroup(2);
      attrs.relu = !residual;
      const ValueIds sums = graph_.Add(
          ops::kBatchNormGradSums,
          {dy, x, MomentsOf(x), residual ? Narrow(image) : Give({16}), residual ? Narrow(image) : Give({16})},
          attrs, residual ? 4 : 3);
      Finish(residual ? "led_gradient_residual_sums" : "led_gradient_sums",
             {residual ? sums[3] : dy, sums[0], sums[1], sums[2]});
    }

    const ValueId up =
        graph_.Add(ops::kMatMul, {Narrow({19, 16}), Narrow({24, 16})}, ops::MatMulAttrs{{.b = true}});
    Finish("led_matmul_swiglu", {up, ops::Map(graph_, {up, Narrow({19, 24})}, [](const Scalars& x) {
                                   const Scalar gate = Cast(x[1], DType::kF32);
                                   return Cast(gate * ops::Logistic(gate) * Cast(x[0], DType::kF32),
                                               DType::kBF16);
                                 })});
    for (OpCase& entry : cases_) {
      entry.varies = true;
      entry.tolerance = 0x1p-6;  // Apart, the product is rounded before the rest reads it.
    }
    return std::move(cases_);
  }

 private:
  static ops::BatchNormAttrs OneGroup(int64_t samples) {
    return {{samples}, {samples}, 1e-3, false, samples, samples};
  }

  ValueId PlusBranch(const Shape& shape) {
    return ops::Map(graph_, {Give(shape), Narrow(shape)},
                    [](const Scalars& x) { return x[0] + Cast(x[1], DType::kF32); });
  }

  void AddRowNorms(int64_t width) {
    const Shape shape{width > 1000 ? 3 : 37, width};
    const ops::RowNormAttrs attrs{1e-5, width % 3 == 0};
    const ValueId stream = PlusBranch(shape);
    const ValueId y = graph_.Add(ops::kRowNorm, {stream, Give({width}), Give({width})}, attrs);
    Finish(absl::StrCat("add_norm_cast_", width), {stream, ops::Convert(graph_, y, DType::kBF16)});

    const ValueIds grads =
        graph_.Add(ops::kRowNormGrad, {PlusBranch(shape), Give(shape), Give({width})}, attrs, 3);
    const ValueId dx = ops::Map(graph_, ScalarOp::kAdd, {grads[0], Give(shape)});
    Finish(absl::StrCat("add_norm_gradient_add_", width),
           {dx, ops::Convert(graph_, dx, DType::kBF16), grads[1], grads[2]});
  }

  void AddSums(int64_t width) {
    for (const int64_t axis : {0, 1}) {
      const ValueId scaled = ops::Map(graph_, ScalarOp::kMul, {PlusBranch({301, width}), Give({301, 1})});
      Finish(
          absl::StrCat("scale_sum_", width, "_", axis),
          {ops::Convert(graph_, scaled, DType::kBF16), ops::Reduce(graph_, ops::kReduceSum, scaled, {axis})})
          .cuda_only = width < 8 && axis == 1;
    }
  }

  void AddBatchNorms(int64_t width) {
    const Shape image{3, width, 5, 9};
    const auto silu = [](const Scalars& x) { return x[0] * ops::Logistic(x[0]); };
    const ValueId positive = ops::Map(graph_, ScalarOp::kRelu, {Narrow(image)});
    Finish(absl::StrCat("relu_moments_", width),
           {positive, graph_.Add(ops::kBatchMoments, {positive}, OneGroup(3))});

    // The variance is a 30,000th of the mean square, so f32 would lose it.
    const ValueId level = ops::Map(graph_, ScalarOp::kRelu,
                                   {Give(RandomArray(random_, {3, width, 21, 19}, DType::kBF16, 99, 101))});
    OpCase& exact = Finish(absl::StrCat("nearly_constant_moments_", width),
                           {level, graph_.Add(ops::kBatchMoments, {level}, OneGroup(3))});
    exact.tolerance = 1e-12;
    exact.cuda_only = true;

    const ValueId x = Give(image);
    const ValueIds y =
        graph_.Add(ops::kBatchNorm, {x, MomentsOf(x), Give({width}), Give({width})}, OneGroup(3), 3);
    Finish(absl::StrCat("batch_norm_silu_", width), {ops::Map(graph_, {y[0]}, silu), y[1], y[2]});

    const ValueId dy = PlusBranch(image);
    const ValueIds sums = graph_.Add(ops::kBatchNormGradSums, {dy, x, MomentsOf(x)}, OneGroup(3), 3);
    Finish(absl::StrCat("add_batch_norm_sums_", width), {dy, sums[0], sums[1], sums[2]});

    const ValueId dx =
        graph_.Add(ops::kBatchNormGradInput,
                   {Give(image), x, MomentsOf(x), Give({width}), Give({1, 2, width})}, OneGroup(3));
    Finish(absl::StrCat("batch_norm_gradient_silu_", width), {ops::Map(graph_, {dx}, silu)});
  }

  ValueId MomentsOf(ValueId x) {
    return Give(Reference(ops::kBatchMoments, OneGroup(graph_.shape(x)[0]), {given_[x]})[0]);
  }
  ValueId Narrow(const Shape& shape) { return Give(Any(shape, DType::kBF16)); }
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
      const Arrays outputs = OutputsOf(node);
      for (size_t i = 0; i < node.outputs.size(); ++i) given_[node.outputs[i]] = outputs[i];
    }
    const Node chain = ops::ChainOf(graph_, links, results);
    OpCase& entry = Add(ops::kChain, name, chain.attrs, ValuesOf(chain.inputs));
    for (const ValueId input : chain.inputs) entry.layouts.push_back(graph_.type(input).layout);
    entry.composed = ValuesOf(results);
    graph_.nodes.clear();
    return entry;
  }

  Arrays OutputsOf(const Node& node) const {
    Arrays inputs = ValuesOf(node.inputs);
    // A result is compared before its one rounding.
    if (node.attrs.Has<Expr>() && node.attrs.As<Expr>().code.size() == 2 &&
        node.attrs.As<Expr>().code[1].op == ScalarOp::kCast) {
      inputs[0].dtype = graph_.type(node.outputs[0]).dtype;
      return inputs;
    }
    if (node.op == &ops::kBatchNormGradSums && node.attrs.As<ops::BatchNormAttrs>().relu) {
      inputs[3] = Reference(ops::kBatchNorm, node.attrs, {inputs.begin() + 1, inputs.end()})[0];
      inputs.pop_back();
    }
    return Reference(*node.op, node.attrs, inputs);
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

std::vector<OpCase> LedChainCases() { return ChainCaseList().BuildLed(); }

Family ChainFamily() {
  return {{}, [] { return ChainCaseList().Build(); }};
}

}  // namespace sluice::test
