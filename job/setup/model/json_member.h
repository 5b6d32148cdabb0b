#pragma once

#include <string_view>

#include "nlohmann/json.hpp"

namespace sluice {

// Null if it is missing, or if `json` is no object.
inline const nlohmann::json& Member(const nlohmann::json& json, std::string_view key) {
  static const nlohmann::json null;
  const auto found = json.find(key);
  return found == json.end() ? null : *found;
}

}  // namespace sluice
