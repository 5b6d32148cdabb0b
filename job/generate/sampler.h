// Chooses the next token from its logits, as transformers does.
#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <vector>

#include "job/generator.h"
#include "nlohmann/json_fwd.hpp"

namespace sluice {

class Sampler {
 public:
  // `config` is generation_config.json, or else config.json.
  static absl::StatusOr<Sampler> Of(const Sampling& sampling, const nlohmann::json& config);

  // Changes the logits. The draw follows from the seed, the prompt's number and the length of its `text`.
  absl::StatusOr<int32_t> Choose(std::span<float> logits, size_t prompt, std::span<const int32_t> text);
  bool Ends(int32_t id) const { return ends_.contains(id); }

 private:
  // Leaves the likeliest tokens in `order_`.
  void Narrow(std::span<const float> weights);

  double temperature_ = 0;
  int64_t top_k_ = 0;
  double top_p_ = 1;
  float penalty_ = 1;
  uint64_t seed_ = 0;
  std::set<int64_t> ends_;
  std::vector<int32_t> order_;
};

}  // namespace sluice
