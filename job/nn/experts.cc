// The ranks that divide a layer's experts gather each other's tokens. Each computes the rows that chose its
// own, and the results are summed as they are dealt out again. So no size depends on the choices.
#include "job/nn/experts.h"

#include "core/base/status.h"
#include "core/ops/collectives.h"
#include "core/ops/composed.h"
#include "job/nn/swiglu.h"
#include "job/ops.h"
#include "job/record/recorder.h"

namespace sluice::nn {
namespace {

absl::Status CheckExperts(const Shape& x, int64_t hidden, const ExpertOptions& options, int ranks) {
  if (x.size() < 2) return Invalid("the experts' input is ", ToString(x), ", but must be [N,...,width]");
  if (hidden < 1) return Invalid("the experts' hidden width is ", hidden, ", but must be at least 1");
  if (options.chosen < 1 || options.chosen > options.experts)
    return Invalid("each token chooses ", options.chosen, " experts, but must choose from 1 to all ",
                   options.experts);
  if (options.experts % ranks == 0) return absl::OkStatus();
  return WithCause(
      {Cause::Kind::kExpert},
      Invalid(ranks, " ranks share the experts, but must divide their number, which is ", options.experts));
}

Value WithAxisOfOne(Value x, size_t axis) {
  Shape shape = x.shape();
  shape.insert(shape.begin() + static_cast<int64_t>(axis), 1);
  return Reshape(x, shape);
}

class ExpertLayer {
 public:
  ExpertLayer(const Scope& scope, const ExpertOptions& options)
      : scope_(scope), options_(options), recorder_(Recorder::At(scope)), groups_(recorder_.expert_parts()) {}

  Mixture Run(Value x, int64_t hidden) {
    const size_t last = x.shape().size() - 1;
    const Value router =
        (scope_ / "gate").Parameter("weight", {options_.experts, x.dim(-1)}, options_.initializer);
    const Value probabilities = Softmax(Cast(MatMul(x, Transpose(router, {1, 0})), DType::kF32), -1);
    const Value choices = Add(ops::kTopK, {probabilities}, ops::TopKAttrs{options_.chosen});
    const Value hot = Equal(WithAxisOfOne(choices, last + 1), Arange(options_.experts));
    Value gates = Sum(Where(hot, WithAxisOfOne(probabilities, last), 0), {-1});
    if (options_.normalize) gates = gates / Sum(gates, {-1}, /*keep_axes=*/true);
    const Axes tokens = ops::AxisRange(0, static_cast<int64_t>(last));
    const Routing routing{Mean(Sum(Cast(hot, DType::kF32), {-2}), tokens), Mean(probabilities, tokens)};

    // From here on, [groups,N,...,chosen].
    Shape firsts(last + 2, 1);
    firsts[0] = groups_;
    const int64_t in_group = options_.experts / groups_;
    within_ = Gathered(choices) - Reshape(Arange(groups_) * in_group, firsts);
    Shape rows = within_.shape();
    rows.push_back(x.dim(-1));
    const Value copies = BroadcastTo(WithAxisOfOne(Gathered(x), last), rows);
    const Value gate = Product("gate_proj", copies, hidden);
    const Value up = Product("up_proj", copies, hidden);
    const Value results = Product("down_proj", Swiglu(gate, up), x.dim(-1));
    const Value sum = Sum(results * WithAxisOfOne(Cast(Gathered(gates), x.dtype()), last + 1), {0, -2});
    return {Pinned(sum, Placement::Split(0), Placement::Broadcast()), routing};
  }

 private:
  Value Add(const OpDef& op, const std::vector<Value>& operands, Attrs attrs) {
    ValueIds ids;
    for (const Value operand : operands) ids.push_back(recorder_.Id(operand));
    return recorder_.Wrap(Recorder::At(scope_).graph().Add(op, ids, std::move(attrs)));
  }

  Value Pinned(Value x, Placement value, std::optional<Placement> gradient = std::nullopt) {
    return groups_ == 1 ? x : Add(ops::kPin, {x}, ops::Pinning{kExpertAxis, value, gradient});
  }
  Value Gathered(Value x) { return Pinned(x, Placement::Broadcast(), Placement::Split(0)); }

  Value Product(const char* name, Value rows, int64_t features) {
    const Value weight =
        (scope_ / "experts")
            .Parameter(name, {options_.experts, features, rows.dim(-1)}, options_.initializer);
    return Add(ops::kRoutedMatMul, {rows, Cast(Pinned(weight, Placement::Split(0)), rows.dtype()), within_},
               ops::RoutedMatMulAttrs{.transposes = {.b = true}, .groups = groups_});
  }

  const Scope& scope_;
  const ExpertOptions& options_;
  Recorder& recorder_;
  int64_t groups_;
  Value within_;  // Each choice's number within each group.
};

Value MeanOfLayers(const std::vector<Routing>& layers, Value Routing::* part) {
  if (layers.empty()) return Recorder::Current().Refuse("there is no layer of experts to take a figure of");
  Value sum = layers[0].*part;
  for (size_t i = 1; i < layers.size(); ++i) sum = layers[i].*part + sum;
  return sum / static_cast<double>(layers.size());
}

}  // namespace

Mixture Experts(const Scope& scope, Value x, int64_t hidden, const ExpertOptions& options) {
  Recorder& recorder = Recorder::At(scope);
  recorder.graph().Fail(CheckExperts(x.shape(), hidden, options, recorder.expert_parts()));
  return recorder.graph().status().ok() ? ExpertLayer(scope, options).Run(x, hidden) : Mixture();
}

Value BalancingLoss(const std::vector<Routing>& layers) {
  const Value choices = MeanOfLayers(layers, &Routing::choices);
  return Sum(MeanOfLayers(layers, &Routing::probabilities) * choices) * choices.dim(0);
}

Value ExpertLoad(const std::vector<Routing>& layers) {
  if (layers.empty()) return MeanOfLayers(layers, &Routing::choices);
  const auto load_of = [](const Routing& layer) { return Max(layer.choices) / Mean(layer.choices); };
  Value most = load_of(layers[0]);
  for (size_t i = 1; i < layers.size(); ++i) most = Maximum(load_of(layers[i]), most);
  return most;
}

}  // namespace sluice::nn
