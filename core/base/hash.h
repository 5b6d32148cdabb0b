#pragma once

#include <cstdint>
#include <string_view>

namespace sluice {

// FNV-1a. Unlike std::hash and absl::Hash it is the same in every process and release, which ranks and
// seeds depend on.
constexpr uint64_t StableHash(std::string_view text, uint64_t hash = 0xcbf29ce484222325) {
  for (const char byte : text) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
  return hash;
}

}  // namespace sluice
