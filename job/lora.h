// Low-rank adapters, as PEFT's.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace sluice {

// Each linear layer L that is a target adds alpha / rank * B A dropout(x) to its result. A and B are the
// parameters L.lora_A.weight and L.lora_B.weight, and B begins as zeros.
struct LoraOptions {
  int64_t rank = 8;
  double alpha = 8;
  double dropout = 0;
  // Shell patterns of the layers' names, or of their ends after a dot. Each must match.
  std::vector<std::string> targets;
};

inline constexpr char kLoraDown[] = "lora_A";
inline constexpr char kLoraUp[] = "lora_B";
inline constexpr char kLoraParameters[] = "*lora_[AB].weight";

}  // namespace sluice
