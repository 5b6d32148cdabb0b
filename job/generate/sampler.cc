#include "job/generate/sampler.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/base/status.h"
#include "job/data/batches.h"
#include "job/setup/model/architecture.h"
#include "job/setup/model/json_member.h"

namespace sluice {
namespace {

// Those of transformers that would change the text, with the values that do not.
constexpr Fixed kUnusedRules[] = {{"bad_words_ids", "[]"},
                                  {"begin_suppress_tokens", "[]"},
                                  {"epsilon_cutoff", "0"},
                                  {"eta_cutoff", "0"},
                                  {"forced_bos_token_id", "null"},
                                  {"forced_eos_token_id", "null"},
                                  {"min_length", "0"},
                                  {"min_new_tokens", "0"},
                                  {"min_p", "0"},
                                  {"no_repeat_ngram_size", "0"},
                                  {"num_beams", "1"},
                                  {"sequence_bias", "[]"},
                                  {"stop_strings", "[]"},
                                  {"suppress_tokens", "[]"},
                                  {"typical_p", "1"}};

}  // namespace

absl::StatusOr<Sampler> Sampler::Of(const Sampling& sampling, const nlohmann::json& config) {
  for (const auto& [field, harmless] : kUnusedRules) {
    if (const nlohmann::json& given = Member(config, field);
        !given.is_null() && given != nlohmann::json::parse(harmless))
      return Invalid("the folder's settings for generation have ", field,
                     ", which Sluice does not implement; remove it there");
  }
  const auto usual = [&](const char* field, double otherwise) {
    return Member(config, field).is_number() ? config[field].get<double>() : otherwise;
  };
  const bool folder_samples = Member(config, "do_sample") == true;
  constexpr double kTransformersTopK = 50;
  const double top_k = sampling.top_k ? static_cast<double>(*sampling.top_k)
                                      : usual("top_k", folder_samples ? kTransformersTopK : 0);
  Sampler sampler;
  sampler.temperature_ = sampling.temperature.value_or(
      folder_samples || sampling.top_k || sampling.top_p ? usual("temperature", 1) : 0);
  sampler.top_p_ = sampling.top_p.value_or(usual("top_p", 1));
  sampler.penalty_ = static_cast<float>(sampling.repetition_penalty.value_or(usual("repetition_penalty", 1)));
  sampler.seed_ = sampling.seed;
  if (!(sampler.temperature_ >= 0 && std::isfinite(sampler.temperature_)))
    return Invalid("the temperature is ", sampler.temperature_, ", but must be 0 or more");
  if (top_k < 0) return Invalid("top_k is ", top_k, ", but must be 0 or more");
  if (!(sampler.top_p_ > 0 && sampler.top_p_ <= 1))
    return Invalid("top_p is ", sampler.top_p_, ", but must be above 0 and at most 1");
  if (!(sampler.penalty_ > 0 && std::isfinite(sampler.penalty_)))
    return Invalid("the repetition penalty is ", sampler.penalty_, ", but must be above 0");
  sampler.top_k_ = static_cast<int64_t>(std::min<double>(top_k, INT32_MAX));
  for (const nlohmann::json& id : Member(config, "eos_token_id")) {
    if (sampling.stops && id.is_number_integer()) sampler.ends_.insert(id.get<int64_t>());
  }
  return sampler;
}

void Sampler::Narrow(std::span<const float> weights) {
  const auto likelier = [&](int32_t a, int32_t b) {
    return weights[a] > weights[b] || (weights[a] == weights[b] && a < b);
  };
  order_.resize(weights.size());
  std::iota(order_.begin(), order_.end(), 0);
  if (top_k_ > 0 && top_k_ < std::ssize(order_)) {
    std::ranges::partial_sort(order_, order_.begin() + top_k_, likelier);
    order_.resize(top_k_);
  }
  if (top_p_ == 1) return;
  double total = 0;
  for (const int32_t id : order_) total += weights[id];
  // All of these together are less than what may be left out, so only the few others need sorting.
  const double negligible = (1 - top_p_) * total / static_cast<double>(order_.size());
  std::erase_if(order_, [&](int32_t id) { return weights[id] < negligible; });
  std::ranges::sort(order_, likelier);
  size_t kept = 0;
  for (double sum = 0; kept < order_.size() && sum < top_p_ * total; ++kept) sum += weights[order_[kept]];
  order_.resize(kept);
}

absl::StatusOr<int32_t> Sampler::Choose(std::span<float> logits, size_t prompt,
                                        std::span<const int32_t> text) {
  if (penalty_ != 1) {
    for (const int32_t id : std::set(text.begin(), text.end()))
      logits[id] = logits[id] < 0 ? logits[id] * penalty_ : logits[id] / penalty_;
  }
  const auto best = std::ranges::max_element(logits);
  const float top = *best;
  if (!std::isfinite(top) || std::ranges::any_of(logits, [](float logit) { return std::isnan(logit); }))
    return Failed("the model's logits for token ", text.size() + 1, " are not finite");
  if (temperature_ == 0) return static_cast<int32_t>(best - logits.begin());
  for (float& logit : logits) logit = std::exp(static_cast<float>((logit - top) / temperature_));
  Narrow(logits);
  double left = 0;
  for (const int32_t id : order_) left += logits[id];
  left *= std::ldexp(
      static_cast<double>(AugmentationKey(seed_, static_cast<int64_t>(prompt), std::ssize(text)) >> 11), -53);
  for (const int32_t id : order_) {
    left -= logits[id];
    if (left < 0) return id;
  }
  return static_cast<int32_t>(best - logits.begin());
}

}  // namespace sluice
