#include "kernels/cuda/chain_formula.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>

#include "core/backend/target.h"
#include "core/ops/norm.h"

namespace sluice::cuda {
namespace {

using Operand = ChainFormula::Operand;
using Result = ChainFormula::Result;
using Link = ops::Chain::Link;

// More would not stay in registers.
constexpr int kThreadElements = 16;
constexpr int64_t kMostStreams = 8;
// A kernel counts elements in 32 bits.
constexpr int64_t kMostElements = (int64_t{1} << 31) - (int64_t{1} << 24);
constexpr int64_t kMostParts = int64_t{2} * kSummingBlocks;

Place InWorkspace(int64_t bytes) { return {Place::Kind::kWorkspace, 0, bytes}; }

// For a reduction of a matrix's rows or columns, the two loops.
LoopNest LoopsOfSum(const KernelSpec& sum) { return BroadcastLoops(sum.inputs[0], {sum.outputs[0]}); }

// 0 if any will do, and -1 if the link cannot be part of a formula.
int64_t WidthFor(const KernelSpec& link) {
  if (link.op == &ops::kElementwise) return 0;
  if (link.op == &ops::kRowNorm || link.op == &ops::kRowNormGrad) return link.inputs[0].shape.back();
  if (link.attrs.Has<ops::BatchNormAttrs>())
    return link.attrs.As<ops::BatchNormAttrs>().rows.size() == 1 ? link.inputs[0].shape[1] : -1;
  if (link.op == &ops::kReduceSum) {
    const LoopNest loops = LoopsOfSum(link);
    return loops.sizes.size() == 2 && link.inputs[0].dtype == DType::kF32 ? loops.sizes[1] : -1;
  }
  const bool plain = link.op == &ops::kMatMul && link.outputs[0].rank() == 2;
  return (plain || link.op == &ops::kConv || link.op == &ops::kConvGradInput) && link.outputs.size() == 1
             ? link.outputs[0].shape[1]
             : -1;
}

// Writes the links' formulas one after another.
class Composer {
 public:
  Composer(const KernelSpec& spec, ChainFormula& formula) : chain_(spec), formula_(formula) {
    for (size_t i = 0; i < spec.inputs.size(); ++i)
      places_[static_cast<int64_t>(i)] = {Place::Kind::kInput, i};
    for (size_t i = 0; const int64_t result : spec.attrs.As<ops::ChainAttrs>().results)
      places_[result] = {Place::Kind::kOutput, i++};
  }

  bool Run() {
    if (!Measure()) return false;
    for (const Link& link : chain_.links()) {
      link_ = &link;
      if (!AddLink()) return false;
    }
    formula_.expr = builder_.Finish(results_);
    formula_.partials = Reserve(kMostParts * formula_.column_sums() * formula_.width * SizeOf(DType::kF32));
    if (formula_.leader && chain_.links().size() == 2) NoteFollower();
    const auto streams = std::ranges::count(formula_.operands, Operand::Kind::kStream, &Operand::kind);
    return streams <= kMostStreams && formula_.column_sums() <= kMostColumnSums && !results_.empty() &&
           (!formula_.SumsRows() || formula_.width <= int64_t{kThreadElements} * kBlockThreads);
  }

 private:
  bool Measure() {
    const Link& first = chain_.links()[0];
    const bool maps = first.streams.leads || first.spec.op == &ops::kElementwise;
    const int64_t size = (maps ? first.spec.outputs : first.spec.inputs)[0].size();
    int64_t& width = formula_.width;
    for (const Link& link : chain_.links()) {
      const int64_t own = WidthFor(link.spec);
      if (own < 0 || (own > 0 && width > 0 && own != width)) return false;
      width = std::max(width, own);
    }
    if (width == 0) width = std::gcd(size, int64_t{kBlockThreads});
    formula_.rows = size / width;
    return size > 0 && size <= kMostElements;
  }

  bool AddLink() {
    const OpDef* op = spec().op;
    if (link_->streams.leads) return AddLeader();
    if (op == &ops::kElementwise) return AddElementwise();
    if (op == &ops::kBatchMoments) return AddMoments();
    if (op == &ops::kReduceSum) {
      const bool of_rows = LoopsOfSum(spec()).strides[0].back() == 0;
      if (OutputPlace(0))
        AddResult(Stream(0), {of_rows ? Result::Kind::kRowSum : Result::Kind::kColumnSum, OutputPlace(0)});
    } else if (op == &ops::kRowNorm) {
      Give(0, Normalized(Stream(0)).first * Vector(InputPlace(1)) + Vector(InputPlace(2)));
    } else if (op == &ops::kRowNormGrad) {
      AddRowNormGradient();
    } else {
      AddBatchNormPass();
    }
    return true;
  }

  const KernelSpec& spec() const { return link_->spec; }
  bool Has(size_t input) const { return input < link_->inputs.size(); }
  Place PlaceOf(int64_t value) const { return places_.contains(value) ? places_.at(value) : Place(); }
  Place InputPlace(size_t input) const { return Has(input) ? PlaceOf(link_->inputs[input]) : Place(); }
  Place OutputPlace(size_t output) const { return PlaceOf(link_->outputs[output]); }

  Place Reserve(int64_t bytes) {
    return InWorkspace(
        std::exchange(formula_.kept_bytes, formula_.kept_bytes + RoundUp(bytes, kBufferAlignment)));
  }

  Scalar AddOperand(Operand operand, DType dtype = DType::kF32) {
    formula_.operands.push_back(std::move(operand));
    return builder_.Input(static_cast<int>(formula_.operands.size()) - 1, dtype);
  }
  void AddResult(Scalar value, const Result& result) {
    results_.push_back(value);
    formula_.results.push_back(result);
  }

  Scalar AsStored(size_t input) {
    const auto [entry, is_new] = streams_.try_emplace(link_->inputs[input]);
    if (is_new)
      entry->second = AddOperand({Operand::Kind::kStream, InputPlace(input)}, spec().inputs[input].dtype);
    return entry->second;
  }
  Scalar Stream(size_t input) { return Cast(AsStored(input), DType::kF32); }
  Scalar Vector(Place place) { return AddOperand({Operand::Kind::kColumn, place}); }

  void Give(size_t output, Scalar value) {
    value = streams_[link_->outputs[output]] = Cast(value, spec().outputs[output].dtype);
    if (OutputPlace(output)) AddResult(value, {Result::Kind::kStream, OutputPlace(output)});
  }
  void SumColumns(Scalar term, Place place, Place copy = {}) {
    if (place || copy) AddResult(term, {Result::Kind::kColumnSum, place, copy});
  }
  Scalar RowMean(Scalar term) {
    AddResult(term, {Result::Kind::kRowSum});
    return AddOperand({.kind = Operand::Kind::kRowSum, .term = results_.size() - 1}) *
           (1 / static_cast<double>(formula_.width));
  }

  bool AddLeader() {
    formula_.leader = spec();
    for (size_t i = 0; Has(i); ++i) formula_.leader_inputs.push_back(InputPlace(i));
    formula_.keeps_product = static_cast<bool>(OutputPlace(0));
    const std::optional<size_t> shared = chain_.LeadersOutput();
    product_ = shared ? Place{Place::Kind::kOutput, *shared} : Reserve(spec().outputs[0].bytes());
    Give(0, AddOperand({Operand::Kind::kStream, product_}, spec().outputs[0].dtype));
    return true;
  }

  void NoteFollower() {
    for (size_t i = 0; i < link_->outputs.size(); ++i) {
      if (!formula_.follower_outputs.emplace_back(OutputPlace(i))) return;
    }
    for (size_t i = 0; Has(i); ++i)
      formula_.follower_inputs.push_back(link_->inputs[i] == chain_.links()[0].outputs[0] ? product_
                                                                                          : InputPlace(i));
    formula_.follower = spec();
  }

  bool AddElementwise() {
    std::vector<Scalar> inputs;
    for (size_t i = 0; Has(i); ++i) {
      if (std::ranges::count(link_->streams.inputs, i) > 0) {
        inputs.push_back(AsStored(i));
        continue;
      }
      const LoopNest nest = BroadcastLoops(spec().outputs[0], {spec().inputs[i]});
      const bool by_column = nest.sizes.back() == formula_.width && nest.strides[0] == Strides{0, 1};
      inputs.push_back(
          AddOperand({by_column ? Operand::Kind::kColumn : Operand::Kind::kBroadcast, InputPlace(i), nest},
                     spec().inputs[i].dtype));
    }
    const Expr& expr = spec().attrs.As<Expr>();
    const std::vector<Scalar> values = builder_.Inline(expr, inputs);
    for (size_t i = 0; i < expr.results.size(); ++i) Give(i, values[expr.results[i]]);
    // Narrow integers wrap only as they are stored, and wide ones take too many registers.
    return std::ranges::all_of(
        expr.code, [](const Instr& instr) { return IsFloat(instr.dtype) || instr.dtype == DType::kBool; });
  }

  // xhat, and the scale that gave it. The second mean makes up for the rounding of the first.
  std::pair<Scalar, Scalar> Normalized(Scalar x) {
    const auto& attrs = spec().attrs.As<ops::RowNormAttrs>();
    for (int pass = 0; attrs.centered && pass < 2; ++pass) x = x - RowMean(x);
    const Scalar scale = 1 / Apply(ScalarOp::kSqrt, RowMean(x * x) + attrs.eps);
    return {x * scale, scale};
  }

  void AddRowNormGradient() {
    const Scalar dy = Stream(0);
    const auto [xhat, scale] = Normalized(Stream(1));
    const Scalar dxhat = dy * Vector(InputPlace(2));
    Scalar dx = dxhat - xhat * RowMean(dxhat * xhat);
    if (spec().attrs.As<ops::RowNormAttrs>().centered) dx = dx - RowMean(dxhat);
    dx = Has(3) ? dx * scale + Stream(3) : dx * scale;
    Give(0, dx);
    SumColumns(dy * xhat, OutputPlace(1));
    SumColumns(dy, OutputPlace(2));
    if (link_->outputs.size() > 3) Give(3, dx);
  }

  // Sums in f32 suit only values with as few digits as bf16, and MendMoments must be able to read those.
  bool AddMoments() {
    const Scalar x = Stream(0);
    AddResult(x, {.kind = Result::Kind::kColumnSum, .as_f64 = OutputPlace(0)});
    AddResult(x * x, {.kind = Result::Kind::kColumnSum,
                      .as_f64 = OutputPlace(0).After(formula_.width * SizeOf(DType::kF64))});
    formula_.moments.emplace_back(InputPlace(0), OutputPlace(0));
    return spec().inputs[0].dtype == DType::kBF16 && InputPlace(0).kind == Place::Kind::kOutput &&
           OutputPlace(0);
  }

  // Any of the three that follow the moments.
  void AddBatchNormPass() {
    const auto& attrs = spec().attrs.As<ops::BatchNormAttrs>();
    const bool forward = spec().op == &ops::kBatchNorm;
    const int64_t pixels = formula_.rows / spec().inputs[0].shape[0];
    ChainFormula::Channels& channels = formula_.channels.emplace_back(
        ChainFormula::Channels{.attrs = attrs,
                               .values = static_cast<double>(attrs.counts[0] * pixels),
                               .moments = InputPlace(forward ? 1 : 2),
                               .vectors = Reserve(kChannelVectors * formula_.vector_bytes())});
    const auto vector = [&](ChannelVector which) {
      return Vector(channels.vectors.After(which * formula_.vector_bytes()));
    };
    const Scalar centered = Stream(forward ? 0 : 1) - vector(kCenter);
    const auto affine = [&](ChannelVector scale) {
      return centered * vector(scale) + vector(static_cast<ChannelVector>(scale + 1));
    };
    if (forward) {
      channels.gamma = InputPlace(2);
      channels.beta = InputPlace(3);
      channels.mean_share = OutputPlace(1);
      channels.variance_share = OutputPlace(2);
      const Scalar y = Has(4) ? affine(kResultScale) + Stream(4) : affine(kResultScale);
      return Give(0, attrs.relu ? Apply(ScalarOp::kRelu, y) : y);
    }
    const bool sums = spec().op == &ops::kBatchNormGradSums;
    Scalar dz = Stream(0);
    if (attrs.relu || !sums) channels.gamma = InputPlace(3);
    if (attrs.relu) {
      channels.beta = InputPlace(sums ? 4 : 5);
      dz = Apply(ScalarOp::kReluGrad, dz, affine(kResultScale));
    }
    if (!sums) {
      channels.sums = InputPlace(4);
      return Give(0, dz * vector(kIncomingScale) + affine(kGradientScale));
    }
    if (!attrs.relu && Has(3))
      Give(3, dz = Apply(ScalarOp::kReluGrad, Has(4) ? dz + Stream(4) : dz, Stream(3)));
    SumColumns(dz, OutputPlace(0), OutputPlace(2));
    SumColumns(dz * affine(kNormalScale), OutputPlace(0).After(formula_.width * SizeOf(DType::kF32)),
               OutputPlace(1));
  }

  ops::Chain chain_;
  ChainFormula& formula_;
  const Link* link_ = nullptr;
  ExprBuilder builder_;
  std::map<int64_t, Place> places_;  // By the chain's numbers, as are the streams.
  std::map<int64_t, Scalar> streams_;
  std::vector<Scalar> results_;
  Place product_;
};

}  // namespace

std::optional<ChainFormula> ChainFormula::Of(const KernelSpec& spec) {
  ChainFormula formula;
  return Composer(spec, formula).Run() ? std::optional(std::move(formula)) : std::nullopt;
}

bool ChainFormula::SumsRows() const {
  return std::ranges::count(results, Result::Kind::kRowSum, &Result::kind) > 0;
}
int64_t ChainFormula::column_sums() const {
  return std::ranges::count(results, Result::Kind::kColumnSum, &Result::kind);
}
int64_t ChainFormula::vector_bytes() const { return RoundUp(width * SizeOf(DType::kF32), kBufferAlignment); }

ChainGrid::ChainGrid(const ChainFormula& formula, bool wide) {
  int64_t grain = formula.width;
  bool narrow = true;
  for (const Instr& instr : formula.expr.code) {
    if (instr.op != ScalarOp::kInput) continue;
    const Operand& operand = formula.operands[instr.args[0]];
    if (operand.kind == Operand::Kind::kBroadcast) grain = std::gcd(grain, operand.nest.sizes.back());
    if (operand.kind == Operand::Kind::kStream) narrow &= instr.dtype != DType::kF32;
  }
  if (wide)
    lanes = narrow && grain % kWideHalves == 0 ? kWideHalves : grain % kWideLanes == 0 ? kWideLanes : 1;
  const auto threads_for = [](int64_t count) {
    return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(count)));
  };
  const int64_t packs = formula.width / lanes;
  int64_t block_rows = 0;
  if (formula.SumsRows()) {
    across = threads_for(CeilDiv(formula.width, kThreadElements));
    slots = static_cast<int>(CeilDiv(packs, across));
    block_rows = kBlockThreads / across;
  } else {
    across = threads_for(std::min<int64_t>(packs, kWarpThreads));
    slots = kThreadElements / std::max(lanes, kWideLanes);
    tiles = CeilDiv(packs, across);
    block_rows = int64_t{slots} * kBlockThreads / across;
  }
  // A block that has vectors to read, or sums to write, takes many rows.
  const bool loops = formula.column_sums() > 0 || !formula.channels.empty();
  parts = CeilDiv(formula.rows, block_rows);
  if (loops) parts = std::min(parts, CeilDiv(kMostParts * (formula.column_sums() > 0 ? 1 : 4), tiles));
}

}  // namespace sluice::cuda
