// The names of a model's weights, and of the engine's own variables.
#pragma once

#include <fnmatch.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

namespace sluice {

// Before the names of all variables that are no weights. Checkpoints store it.
inline constexpr std::string_view kOptimizerPrefix = "optimizer/";

// Before a weight's name: what an f32 copy of it would have beyond the 16 bits that are stored.
inline constexpr std::string_view kLowBitsPrefix = "optimizer/low_bits/";
// Before a weight's name: its running average.
inline constexpr std::string_view kAveragePrefix = "optimizer/average/";
// Before the name that a model gives to its state.
inline constexpr std::string_view kStatePrefix = "optimizer/state/";

// Whether this word after kOptimizerPrefix is one of those above.
inline bool IsReservedWord(std::string_view word) {
  return word == "low_bits" || word == "average" || word == "state";
}

// As a shell would match it, but that * also stands for dots and slashes.
inline bool NameMatches(const std::string& pattern, const std::string& name) {
  return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

inline bool AnyMatches(const std::vector<std::string>& patterns, const std::string& name) {
  return std::ranges::any_of(patterns,
                             [&](const std::string& pattern) { return NameMatches(pattern, name); });
}

}  // namespace sluice
