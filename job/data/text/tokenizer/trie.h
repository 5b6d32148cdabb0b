// Finds the longest token at the start of a text.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace sluice::tokenizing {

class Trie {
 public:
  // For its users to check. It bounds the steps that each byte of a text can cost.
  static constexpr size_t kMaxTokenBytes = 1024;

  struct Match {
    size_t bytes = 0;  // None if there is no such token.
    int32_t value = -1;
  };

  // Whether it is new. An empty token is never found.
  bool Add(std::string_view token, int32_t value) {
    if (token.empty()) return true;
    uint32_t node = 0;
    for (const char byte : token) {
      uint32_t& child = node == 0 ? first_[static_cast<uint8_t>(byte)] : edges_[Edge(node, byte)];
      if (child == 0) {
        child = values_.size();
        values_.push_back(-1);
      }
      node = child;
    }
    return std::exchange(values_[node], value) < 0;
  }

  Match Longest(std::string_view text) const {
    Match match;
    uint32_t node = first_[static_cast<uint8_t>(text[0])];
    for (size_t bytes = 1; node != 0; ++bytes) {
      if (values_[node] >= 0) match = {bytes, values_[node]};
      const auto edge = bytes < text.size() ? edges_.find(Edge(node, text[bytes])) : edges_.end();
      node = edge == edges_.end() ? 0 : edge->second;
    }
    return match;
  }

 private:
  static uint64_t Edge(uint32_t node, char byte) { return uint64_t{node} << 8 | static_cast<uint8_t>(byte); }

  std::array<uint32_t, 256> first_{};  // The root's edges, at which most searches end.
  absl::flat_hash_map<uint64_t, uint32_t> edges_;
  std::vector<int32_t> values_ = {-1};  // Of each node.
};

}  // namespace sluice::tokenizing
