// The values are the identity, so the result is the matrix of probabilities after dropout.
#include <cmath>

#include "core/base/status.h"
#include "core/ops/attention.h"
#include "test/kernels/library_cases.h"
#include "test/kernels/run_case.h"

namespace sluice::test {
namespace {

constexpr int64_t kDrawnSide = 128;
constexpr double kDrawnRate = 0.25;

// Of the pairs that a causal mask lets through.
double ShareOfPairs(const Shape& shape, const std::function<bool(const Shape&)>& counts) {
  double pairs = 0;
  double counted = 0;
  ForEachIndex(shape, [&](const Shape& at) {
    pairs += at[3] <= at[2] ? 1 : 0;
    counted += at[3] <= at[2] && counts(at) ? 1 : 0;
  });
  return counted / pairs;
}

// There are 16,512 pairs, so this is five standard deviations.
absl::Status ExpectShare(std::string_view what, double share, double expected) {
  return std::abs(share - expected) < 0.02 ? absl::OkStatus()
                                           : Failed(what, " is ", share, ", not ", expected);
}

absl::Status CheckOtherMasks(Device& device, Stream& stream, const OpCase& forward, const Array& y) {
  std::vector<OpCase> others(4, forward);
  others[0].attrs.As<ops::AttentionAttrs>().key += 1;
  others[1].attrs.As<ops::AttentionAttrs>().first_sample = 1;
  others[2].attrs.As<ops::AttentionAttrs>().first_head = 2;
  others[3].inputs.back().values[0] += 1;
  for (size_t i = 0; i < others.size(); ++i) {
    ASSIGN_OR_RETURN(const Arrays other, OutputsOf(device, stream, others[i]));
    const double both =
        ShareOfPairs(y.shape, [&](const Shape& at) { return y[at] != 0 && other[0][at] != 0; });
    RETURN_IF_ERROR(ExpectShare(absl::StrCat("the share that mask ", i, " keeps too"), both,
                                (1 - kDrawnRate) * (1 - kDrawnRate)));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckLocalDraws(Device& device, Stream& stream) {
  const Shape shape{1, 2, kDrawnSide, kDrawnSide};
  std::mt19937 random(shape.size());  // NOLINT(bugprone-random-generator-seed)
  const auto any = [&] { return RandomArray(random, shape, DType::kF16); };
  Arrays inputs{any(), any(), Array(DType::kF16, shape)};
  ForEachIndex(shape, [&](const Shape& at) { inputs[2][at] = at[2] == at[3] ? 1 : 0; });
  const ops::AttentionAttrs plain{.scale = 0.125, .causal = true, .all_heads = 4};
  const Arrays kept_all = Reference(ops::kAttention, plain, inputs);

  ops::AttentionAttrs attrs = plain;
  attrs.dropout = kDrawnRate;
  attrs.key = 5;
  attrs.local_draws = true;
  OpCase entry{
      .name = "local_draws", .op = &ops::kAttention, .attrs = attrs, .inputs = inputs, .tolerance = 0x1p-6};
  entry.inputs.emplace_back(DType::kI64, Shape(), 12);
  // While this lives, the launches below share its compiled plan.
  ASSIGN_OR_RETURN(const KernelSpec spec, SpecOf(entry, device.target()));
  ASSIGN_OR_RETURN(const std::unique_ptr<Kernel> kernel, device.Prepare(spec, stream));
  ASSIGN_OR_RETURN(const Arrays saved, OutputsOf(device, stream, entry));
  const Array& y = saved[0];
  const auto times_mask = [&](Array array) {
    ForEachIndex(shape, [&](const Shape& at) { array[at] *= y[at] != 0 ? 1 / (1 - kDrawnRate) : 0; });
    return array;
  };
  RETURN_IF_ERROR(ExpectShare(
      "the share kept", ShareOfPairs(shape, [&](const Shape& at) { return y[at] != 0; }), 1 - kDrawnRate));
  RETURN_IF_ERROR(RunCase(device, entry, {times_mask(kept_all[0]), kept_all[1]}, &stream));
  RETURN_IF_ERROR(CheckOtherMasks(device, stream, entry, y));

  // For q and k, masking the probabilities is here the same as masking the result's gradient.
  const Array dy = any();
  inputs.insert(inputs.end(), {kept_all[0], kept_all[1], times_mask(dy)});
  Arrays expected = Reference(ops::kAttentionGrad, plain, inputs);
  ForEachIndex(shape, [&](const Shape& at) {
    const int64_t head = at[1] * kDrawnSide * kDrawnSide;
    double sum = 0;
    for (int64_t row = head; row < head + kDrawnSide * kDrawnSide; row += kDrawnSide)
      sum += y.values[row + at[2]] * dy.values[row + at[3]];
    expected[2][at] = sum;
  });
  entry.op = &ops::kAttentionGrad;
  entry.inputs.insert(entry.inputs.begin() + 3, {y, saved[1], dy});
  return RunCase(device, entry, expected, &stream);
}

}  // namespace sluice::test
