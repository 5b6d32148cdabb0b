#include "core/ops/attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/shared/attention_math.h"
#include "test/kernels/family.h"

namespace sluice::test {
namespace {

using Row = std::vector<double>;

// One query of a case, with all its probabilities.
struct Query {
  int64_t size = 0;
  int64_t index = 0;      // Over all samples and heads.
  int64_t first_key = 0;  // Likewise.
  Shape seen;             // The keys that it sees.
  Row probabilities;      // For each of those.
  Row gains;              // What dropout multiplies each by.
  double log_sum = 0;

  double Dot(const Array& own, const Array& of_keys, int64_t key) const {
    const auto begin = own.values.begin() + index * size;
    return std::inner_product(begin, begin + size, of_keys.values.begin() + (first_key + key) * size, 0.0);
  }
};

Row Gains(const ops::AttentionAttrs& attrs, const Arrays& inputs, const Shape& at, const Shape& keys) {
  const double rate = attrs.dropout;
  uint64_t key = attrs.key;
  if (inputs.back().shape.empty()) key = KeyAtStep(key, static_cast<int64_t>(inputs.back().values[0]));
  const int64_t head = (attrs.first_sample + at[0]) * attrs.all_heads + attrs.first_head + at[1];
  const RandomBlock<uint32_t> seed = Philox(key, head * inputs[0].shape[2] + at[2]);
  Row gains;
  for (const int64_t i : keys) {
    const double draw = DropoutDraw(seed.values[0], seed.values[1] | 1U, static_cast<uint32_t>(i)) * 0x1p-24;
    gains.push_back(draw < rate ? 0 : 1 / (1 - rate));
  }
  return gains;
}

Shape KeysSeen(const ops::AttentionAttrs& attrs, const Arrays& inputs, int64_t sample, int64_t query) {
  const auto extras = std::ranges::find(inputs, DType::kI64, &Array::dtype);
  const int64_t keys = inputs[1].shape[2];
  const double position =
      static_cast<double>(query) + (attrs.offsets ? extras[attrs.segments ? 2 : 0].values[sample] : 0);
  Shape seen;
  for (int64_t key = 0; key < keys; ++key) {
    const double back = position - static_cast<double>(key);
    if ((attrs.causal && back < 0) || (attrs.window && back >= static_cast<double>(*attrs.window))) continue;
    if (!attrs.segments ||
        extras[0].values[sample * inputs[0].shape[2] + query] == extras[1].values[sample * keys + key])
      seen.push_back(key);
  }
  return seen;
}

void ForEachQuery(const ops::AttentionAttrs& attrs, const Arrays& inputs,
                  const std::function<void(const Query&)>& visit) {
  const Shape& shape = inputs[0].shape;
  const int64_t keys = inputs[1].shape[2];
  const double scale = attrs.scale;
  int64_t index = 0;
  ForEachIndex({shape[0], shape[1], shape[2]}, [&](const Shape& at) {
    const Shape seen = KeysSeen(attrs, inputs, at[0], at[2]);
    const int64_t key_heads = inputs[1].shape[1];
    Query query{.size = shape[3],
                .index = index++,
                .first_key = (at[0] * key_heads + at[1] * key_heads / shape[1]) * keys,
                .seen = seen,
                .gains = Gains(attrs, inputs, at, seen)};
    Row& row = query.probabilities;
    for (const int64_t key : seen) row.push_back(scale * query.Dot(inputs[0], inputs[1], key));
    const double most = row.empty() ? 0 : std::ranges::max(row);
    double sum = 0;
    for (double& score : row) sum += score = std::exp(score - most);
    for (double& weight : row) weight /= sum;
    query.log_sum = most + std::log(sum);
    visit(query);
  });
}

// Row `to_row` of `to` += factor * row `from_row` of `from`.
void AddRow(Array& to, int64_t to_row, double factor, const Array& from, int64_t from_row) {
  const int64_t size = to.shape[3];
  for (int64_t i = 0; i < size; ++i)
    to.values[to_row * size + i] += factor * from.values[from_row * size + i];
}

Arrays Attention(const ops::AttentionAttrs& attrs, const Arrays& inputs) {
  const Shape& shape = inputs[0].shape;
  Arrays results{{inputs[0].dtype, shape}, {DType::kF32, {shape[0], shape[1], shape[2]}}};
  ForEachQuery(attrs, inputs, [&](const Query& query) {
    results[1].values[query.index] = query.log_sum;
    for (size_t i = 0; i < query.seen.size(); ++i) {
      AddRow(results[0], query.index, query.probabilities[i] * query.gains[i], inputs[2],
             query.first_key + query.seen[i]);
    }
  });
  return results;
}

// It makes its own probabilities, but takes y as given, since that may have been rounded to 16 bits.
Arrays AttentionGrad(const ops::AttentionAttrs& attrs, const Arrays& inputs) {
  const Array& dy = inputs[5];
  const double scale = attrs.scale;
  Arrays grads;
  for (size_t i = 0; i < 3; ++i) grads.emplace_back(inputs[i].dtype, inputs[i].shape);
  ForEachQuery(attrs, inputs, [&](const Query& query) {
    const double mean = query.Dot(dy, inputs[3], query.index - query.first_key);
    for (size_t i = 0; i < query.seen.size(); ++i) {
      const int64_t key = query.seen[i];
      const double probability = query.probabilities[i];
      const double slope = scale * probability * (query.gains[i] * query.Dot(dy, inputs[2], key) - mean);
      AddRow(grads[0], query.index, slope, inputs[1], query.first_key + key);
      AddRow(grads[1], query.first_key + key, slope, inputs[0], query.index);
      AddRow(grads[2], query.first_key + key, probability * query.gains[i], dy, query.index);
    }
  });
  return grads;
}

// Ids, each with the number of its places in a row.
using Runs = std::vector<std::pair<double, int>>;

Array Segments(int64_t samples, const Runs& runs) {
  Row ids;
  for (const auto& [id, length] : runs) ids.insert(ids.end(), length, id);
  return Values(DType::kI64, {samples, std::ssize(ids) / samples}, ids);
}

struct Variant {
  Shape q;
  int64_t group = 1;
  int64_t keys = 0;
  bool causal = false;
  std::optional<int64_t> window;
  Runs query_segments;  // Of all samples, one after another.
  Runs key_segments;    // The same by default.
  Row offsets;
  // Keys and values that must not be read, and so are NaN. With offsets, so are those after the last query.
  Range unread;
  double dropout = 0;
  bool step = true;
  double scale = 0.7;
  DType dtype = DType::kF32;
  std::vector<Layout> layouts;  // Of q, k, v, y, the log sums and dy.
  double tolerance = 1e-5;
  bool large = false;
  bool nan = false;  // In the first query.
  bool repeatable = false;
};

class AttentionCaseList : CaseList {
 public:
  std::vector<OpCase> Build() && {
    const Layout joined({0, 2, 1, 3});
    const std::vector<Layout> usual{joined, joined, joined, joined, Layout(), joined};
    for (const bool causal : {false, true}) {
      AddPair("small", {.q = {3, 2, 5, 4}, .keys = 5, .causal = causal, .layouts = usual});
      AddPair("few_queries", {.q = {1, 2, 3, 7}, .keys = 70, .causal = causal});
      AddPair("few_keys", {.q = {2, 1, 67, 3}, .keys = 11, .causal = causal});
      AddPair("dropout", {.q = {4, 4, 6, 3}, .keys = 7, .causal = causal, .dropout = 0.3, .layouts = usual});
      // Several blocks each way, whose last is ragged, and a head that threads share.
      AddPair("blocks", {.q = {1, 1, 150, 64},
                         .keys = 136,
                         .causal = causal,
                         .dropout = causal ? 0.1 : 0,
                         .scale = 0.25,
                         .large = true});
    }
    AddPair("dropout_without_step", {.q = {2, 2, 3, 2}, .keys = 4, .dropout = 0.5, .step = false});
    AddPair("dropout_of_all", {.q = {1, 2, 3, 2}, .keys = 4, .dropout = 1});
    AddPair("negative_scale", {.q = {1, 1, 4, 5}, .keys = 6, .causal = true, .scale = -2});
    // Scores of several hundred, whose exponentials overflow, and which f32 holds to 3e-5.
    AddPair("sharp", {.q = {1, 1, 9, 4}, .keys = 130, .scale = 150, .tolerance = 5e-4, .large = true});
    AddPair(
        "wide_heads",
        {.q = {1, 2, 35, 150}, .keys = 35, .causal = true, .scale = 0.2, .layouts = usual, .large = true});
    AddPair("mixed_layouts", {.q = {2, 3, 4, 5},
                              .keys = 6,
                              .layouts = {Layout({2, 0, 1, 3}), Layout({0, 1, 3, 2}), Layout({1, 0, 2, 3}),
                                          Layout({0, 2, 3, 1}), Layout({0, 2, 1}), Layout()}});
    for (const DType dtype : {DType::kF16, DType::kBF16}) {
      AddPair(
          NameOf(dtype),
          {.q = {2, 2, 9, 10}, .keys = 9, .causal = true, .dropout = 0.2, .dtype = dtype, .layouts = usual});
    }
    AddFusible(usual);
    AddMasked(usual);
    AddCached(usual);
    // Loss scaling learns of an overflow only if it spreads.
    AddPair("nan", {.q = {1, 2, 3, 4}, .keys = 5, .nan = true});
    AddPair("no_samples", {.q = {0, 2, 3, 4}, .keys = 3});
    AddPair("no_heads", {.q = {2, 0, 3, 4}, .keys = 3});
    AddPair("no_queries", {.q = {1, 2, 0, 4}, .keys = 3});
    AddPair("no_keys", {.q = {1, 2, 3, 4}, .keys = 0});
    AddPair("no_features", {.q = {1, 2, 3, 0}, .keys = 3, .causal = true});
    AddFusibleMasks(usual);
    return std::move(cases_);
  }

 private:
  // Those that cuDNN takes. It rounds the probabilities and their gradients to 16 bits.
  void AddFusible(const std::vector<Layout>& usual) {
    AddPair("fusible", {.q = {2, 3, 9, 8},
                        .keys = 9,
                        .causal = true,
                        .dtype = DType::kBF16,
                        .layouts = usual,
                        .tolerance = 0x1p-6});
    AddPair("fusible", {.q = {2, 3, 5, 16},
                        .keys = 11,
                        .scale = 0.3,
                        .dtype = DType::kF16,
                        .layouts = {Layout(), usual[0], Layout({2, 0, 1, 3}), Layout(), Layout(), usual[0]},
                        .tolerance = 0x1p-9});
    AddPair("fusible_repeatable", {.q = {1, 2, 140, 8},
                                   .keys = 133,
                                   .causal = true,
                                   .dtype = DType::kF16,
                                   .tolerance = 0x1p-8,
                                   .large = true,
                                   .repeatable = true});
  }

  void AddFusibleMasks(const std::vector<Layout>& usual) {
    AddPair("fusible_grouped_window", {.q = {2, 4, 9, 8},
                                       .group = 2,
                                       .keys = 9,
                                       .causal = true,
                                       .window = 4,
                                       .dtype = DType::kBF16,
                                       .layouts = usual,
                                       .tolerance = 0x1p-6});
    // The second document's queries see nothing of the first tile.
    AddPair("fusible_documents", {.q = {1, 2, 150, 8},
                                  .group = 2,
                                  .keys = 150,
                                  .causal = true,
                                  .window = 140,
                                  .query_segments = {{3, 131}, {0x1p32 + 3, 19}},
                                  .dtype = DType::kF16,
                                  .tolerance = 0x1p-8,
                                  .large = true,
                                  .repeatable = true});
    // The second sample is all padding.
    AddPair("fusible_padding", {.q = {3, 2, 6, 8},
                                .keys = 7,
                                .query_segments = {{1, 18}},
                                .key_segments = {{0, 2}, {1, 5}, {0, 7}, {1, 3}, {0, 4}},
                                .dtype = DType::kBF16,
                                .layouts = usual,
                                .tolerance = 0x1p-6});
    AddPair("fusible_offsets", {.q = {3, 4, 5, 16},
                                .group = 2,
                                .keys = 13,
                                .causal = true,
                                .window = 6,
                                .offsets = {-2, 3, 10},
                                .scale = 0.3,
                                .dtype = DType::kF16,
                                .layouts = usual,
                                .tolerance = 0x1p-9});
    // The last queries are past every key's window.
    AddPair("fusible_few_keys", {.q = {1, 2, 9, 8},
                                 .keys = 4,
                                 .causal = true,
                                 .window = 3,
                                 .dtype = DType::kF16,
                                 .tolerance = 0x1p-9});
  }

  void AddMasked(const std::vector<Layout>& usual) {
    AddPair("grouped", {.q = {2, 6, 5, 4}, .group = 2, .keys = 7, .dropout = 0.3, .layouts = usual});
    AddPair("one_key_head",
            {.q = {2, 3, 6, 4}, .group = 3, .keys = 6, .causal = true, .dtype = DType::kBF16});
    AddPair("grouped_blocks",
            {.q = {1, 2, 140, 40}, .group = 2, .keys = 140, .causal = true, .scale = 0.25, .large = true});
    AddPair("window",
            {.q = {2, 2, 9, 4}, .keys = 9, .causal = true, .window = 3, .dropout = 0.2, .layouts = usual});
    AddPair("widest_window", {.q = {1, 1, 5, 4}, .keys = 5, .causal = true, .window = INT64_MAX});
    // The last queries are past every key's window.
    AddPair("window_blocks",
            {.q = {1, 1, 270, 32}, .keys = 190, .causal = true, .window = 70, .scale = 0.3, .large = true});
    for (const bool causal : {false, true}) {
      AddPair("documents", {.q = {2, 2, 7, 4},
                            .keys = 7,
                            .causal = causal,
                            .query_segments = {{5, 2}, {-1, 1}, {5, 1}, {0x1p32 + 5, 3}, {0, 7}},
                            .dropout = 0.2,
                            .layouts = usual});
      // The second sample is all padding.
      AddPair("padding", {.q = {3, 4, 5, 4},
                          .group = 2,
                          .keys = 6,
                          .causal = causal,
                          .query_segments = {{1, 15}},
                          .key_segments = {{0, 2}, {1, 4}, {0, 6}, {1, 3}, {0, 3}}});
      AddPair("document_blocks", {.q = {1, 1, 270, 32},
                                  .keys = 270,
                                  .causal = causal,
                                  .query_segments = {{7, 30}, {2, 34}, {4, 64}, {7, 10}, {9, 132}},
                                  .key_segments = {{7, 30}, {2, 34}, {3, 64}, {7, 10}, {9, 132}},
                                  .unread = {64, 64},
                                  .scale = 0.3,
                                  .large = true});
    }
  }

  void AddCached(const std::vector<Layout>& usual) {
    AddPair("offsets", {.q = {3, 2, 5, 4}, .keys = 12, .causal = true, .offsets = {0, 4, 7}, .dropout = 0.2});
    for (const int64_t queries : {2, 5}) {
      AddPair(absl::StrCat("offsets_outside_", queries), {.q = {4, 1, queries, 4},
                                                          .keys = 6,
                                                          .causal = true,
                                                          .window = 4,
                                                          .offsets = {-1, 7, -0x1p63, 0x1.fp62}});
    }
    AddPair("offset_blocks", {.q = {2, 2, 70, 24},
                              .group = 2,
                              .keys = 260,
                              .causal = true,
                              .window = 60,
                              .offsets = {128, 171},
                              .unread = {0, 69},
                              .scale = 0.3,
                              .large = true});
    for (const DType dtype : {DType::kF32, DType::kBF16}) {
      AddPair(absl::StrCat("generation_", NameOf(dtype)), {.q = {2, 6, 1, 64},
                                                           .group = 3,
                                                           .keys = 300,
                                                           .causal = true,
                                                           .offsets = {200, 9},
                                                           .scale = 0.25,
                                                           .dtype = dtype,
                                                           .large = true});
    }
    AddPair("generation_masked", {.q = {2, 4, 3, 10},
                                  .group = 2,
                                  .keys = 200,
                                  .causal = true,
                                  .window = 191,
                                  .query_segments = {{1, 4}, {2, 1}, {3, 1}},
                                  .key_segments = {{1, 60}, {0, 70}, {1, 100}, {2, 170}},
                                  .offsets = {190, 33},
                                  .unread = {64, 64},
                                  .layouts = usual,
                                  .large = true});
    for (const int64_t size : {144, 272})
      AddPair(
          absl::StrCat("generation_wide_", size),
          {.q = {1, 2, 2, size}, .keys = 9, .causal = true, .offsets = {5}, .scale = 0.1, .layouts = usual});
  }

  static void SpoilUnread(const Variant& variant, Array& heads) {
    ForEachIndex(heads.shape, [&](const Shape& at) {
      const bool unused =
          !variant.offsets.empty() && static_cast<double>(at[2] - variant.q[2]) >= variant.offsets[at[0]];
      if (unused || (at[2] >= variant.unread.begin && at[2] < variant.unread.begin + variant.unread.size))
        heads[at] = NAN;
    });
  }

  // The op and its gradient.
  void AddPair(std::string_view name, const Variant& variant) {
    const Shape k{variant.q[0], variant.q[1] / variant.group, variant.keys, variant.q[3]};
    const ops::AttentionAttrs attrs{.scale = variant.scale,
                                    .causal = variant.causal,
                                    .dropout = variant.dropout,
                                    .key = static_cast<uint64_t>(-77),
                                    .all_heads = variant.q[1],
                                    .window = variant.window,
                                    .segments = !variant.query_segments.empty(),
                                    .offsets = !variant.offsets.empty(),
                                    .rounding = {.repeatable = variant.repeatable}};
    Arrays inputs{Any(variant.q, variant.dtype), Any(k, variant.dtype), Any(k, variant.dtype)};
    if (variant.nan) inputs[0].values[0] = NAN;
    for (const size_t i : {1, 2}) SpoilUnread(variant, inputs[i]);
    if (attrs.segments) {
      inputs.push_back(Segments(k[0], variant.query_segments));
      inputs.push_back(variant.key_segments.empty() ? inputs.back() : Segments(k[0], variant.key_segments));
    }
    if (attrs.offsets) inputs.push_back(Values(DType::kI64, {k[0]}, variant.offsets));
    if (variant.dropout > 0 && variant.step) inputs.push_back(Values(DType::kI64, {}, {12}));
    const auto add = [&](const OpDef& op, size_t tensors) {
      OpCase& entry = Add(op, absl::StrCat(name, variant.causal ? "_causal" : ""), attrs, inputs);
      entry.layouts = variant.layouts;
      entry.layouts.resize(tensors);
      entry.tolerance = variant.tolerance;
      entry.large = variant.large;
      entry.smooth = variant.keys > 0 && !variant.nan;
    };
    add(ops::kAttention, 3);
    Arrays saved = Attention(attrs, inputs);
    for (double& value : saved[0].values) value = RoundTo(variant.dtype, value);
    inputs.insert(inputs.begin() + 3, {saved[0], saved[1], Any(variant.q, variant.dtype)});
    add(ops::kAttentionGrad, 6);
  }
};

}  // namespace

Family AttentionFamily() {
  return {{{&ops::kAttention, Attention}, {&ops::kAttentionGrad, AttentionGrad}},
          [] { return AttentionCaseList().Build(); }};
}

}  // namespace sluice::test
