#include "test/kernels/library_cases.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "core/ops/attention.h"
#include "core/ops/ops.h"

namespace sluice::test {
namespace {

void Append(std::vector<OpCase>& cases, const std::vector<OpCase>& more) {
  cases.insert(cases.end(), more.begin(), more.end());
}

void RoundAll(Array& array, DType dtype) {
  array.dtype = dtype;
  for (double& value : array.values) value = RoundTo(dtype, value);
}

// The convolution and its two gradients.
std::vector<OpCase> ConvCasesIn(DType dtype, std::string_view name, const ConvSizes& sizes) {
  std::mt19937 random(sizes.x[0]);
  std::vector<OpCase> cases = ConvCases(random, absl::StrCat(name, "_", NameOf(dtype)), sizes);
  for (OpCase& entry : cases) {
    for (Array& input : entry.inputs) RoundAll(input, dtype);
    // A part's or a plain product's result is rounded before anything is added to it.
    if (dtype != DType::kF32) entry.tolerance = 0x1p-6;
  }
  return cases;
}

OpCase WithEpilogue(OpCase entry) {
  std::mt19937 random(entry.name.size());
  const Array y = entry.Expected()[0];
  entry.name += "_residual_relu";
  entry.attrs.As<ops::Epilogue>() = {.relu = true, .apart = true};
  entry.inputs.push_back(RandomArray(random, {y.shape[1]}, y.dtype));
  entry.inputs.push_back(RandomArray(random, y.shape, y.dtype));
  return entry;
}

OpCase WithWideResult(OpCase entry) {
  entry.name += "_wide";
  entry.attrs.As<ops::Rounding>().f32_result = true;
  return entry;
}

OpCase LowScores(std::string_view name, int64_t queries, int64_t keys, bool causal) {
  constexpr int64_t kSize = 8;
  std::mt19937 random(queries + keys);
  const auto any = [&](int64_t rows) { return RandomArray(random, {1, 2, rows, kSize}, DType::kBF16); };
  Arrays inputs{any(queries), any(keys), any(keys)};
  // The first feature takes 112 from every score.
  for (size_t i = 0; i < inputs[0].values.size(); i += kSize) inputs[0].values[i] = -224;
  for (size_t i = 0; i < inputs[1].values.size(); i += kSize) inputs[1].values[i] = 1;
  const ops::AttentionAttrs attrs{.scale = 0.5, .causal = causal, .all_heads = 2};
  Arrays saved = Reference(ops::kAttention, attrs, inputs);
  RoundAll(saved[0], DType::kBF16);
  inputs.insert(inputs.end(), {saved[0], saved[1], any(queries)});
  return {.name = absl::StrCat("attention_grad_low_scores_", name),
          .op = &ops::kAttentionGrad,
          .attrs = attrs,
          .inputs = inputs,
          .tolerance = 0x1p-6};
}

}  // namespace

std::vector<OpCase> LowScoreCases() {
  return {LowScores("declined_half_tile", 5, 64, false),
          LowScores("declined_second_half_tile", 3, 192, false),
          LowScores("declined_causal_past_the_keys", 70, 64, true),
          LowScores("declined_one_query", 1, 128, false),
          LowScores("whole_tile", 5, 128, false),
          LowScores("ragged_tile", 5, 72, false),
          LowScores("causal_half_tile", 64, 64, true)};
}

std::vector<OpCase> NanEpilogueCases() {
  std::vector<OpCase> cases = LibraryEpilogueCases();
  std::erase_if(cases, [](const OpCase& entry) {
    return !entry.attrs.As<ops::Epilogue>().relu || entry.inputs[0].values.empty();
  });
  for (OpCase& entry : cases) {
    entry.name += "_nan";
    // All of a row or sample, since Winograd's method would spread one NaN further than the window.
    Array& x = entry.inputs[0];
    std::fill_n(x.values.begin(), std::ssize(x.values) / x.shape[0], NAN);
  }
  return cases;
}

std::vector<OpCase> PartedConvCases() {
  std::vector<OpCase> cases;
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    // In bf16 a sample has 384 bytes, so a part must have an even number.
    const std::vector<OpCase> plain =
        ConvCasesIn(dtype, "in_parts", {.x = {11, 8, 6, 4}, .w = {8, 8, 3, 3}, .pads = {1, 1}});
    Append(cases, plain);
    cases.push_back(WithEpilogue(plain[0]));
    if (dtype != DType::kF32) cases.push_back(WithWideResult(plain[2]));
  }
  for (OpCase& entry : cases) entry.attrs.As<ops::ConvAttrs>().most_elements = 5 * 8 * 6 * 4;
  return cases;
}

std::vector<OpCase> PatchConvCases() {
  const std::vector<OpCase> plain =
      ConvCasesIn(DType::kBF16, "patches", {.x = {3, 3, 6, 8}, .w = {16, 3, 2, 4}, .strides = {2, 4}});
  std::vector<OpCase> cases{plain[0], plain[2], WithWideResult(plain[2])};
  // So the first candidate is taken, whichever is the fastest.
  for (OpCase& entry : cases) entry.attrs.As<ops::Rounding>().repeatable = true;
  return cases;
}

std::vector<OpCase> StemConvCases() {
  std::vector<OpCase> cases;
  for (const ConvSizes& sizes :
       {ConvSizes{.x = {2, 3, 14, 11}, .w = {8, 3, 7, 7}, .strides = {2, 2}, .pads = {3, 3}},
        ConvSizes{.x = {3, 1, 9, 13}, .w = {16, 1, 3, 5}, .strides = {2, 3}, .pads = {0, 1}}}) {
    const std::vector<OpCase> plain = ConvCasesIn(DType::kBF16, absl::StrCat("stem_", sizes.x[1]), sizes);
    Append(cases, {plain[0], plain[2], WithWideResult(plain[2])});
  }
  // So the first candidate is taken, whichever is the fastest.
  for (OpCase& entry : cases) entry.attrs.As<ops::Rounding>().repeatable = true;
  return cases;
}

std::vector<OpCase> LibraryCases() {
  std::vector<OpCase> cases;
  for (const auto make : {LibraryEpilogueCases, NanEpilogueCases, LowScoreCases, PartedConvCases,
                          PatchConvCases, StemConvCases, NeighbourCases, LedChainCases})
    Append(cases, make());
  return cases;
}

}  // namespace sluice::test
