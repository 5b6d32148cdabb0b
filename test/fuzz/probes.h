// What the code under test did: which way it went, and what it allocated.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace sluice::fuzz {

// The jumps between blocks that this thread makes in files compiled with -fsanitize-coverage=trace-pc.
class Coverage {
 public:
  // Whether `body` makes a new jump, or an old one a number of times of a new magnitude.
  bool Grows(const std::function<void()>& body);
  int64_t edges() const { return edges_; }

  void Enter(uintptr_t block);

 private:
  static constexpr int kSlotBits = 18;

  uintptr_t origin_ = 0;  // Blocks are told apart by their distance from the first, wherever it is loaded.
  uint64_t previous_ = 0;
  std::vector<uint8_t> counts_ = std::vector<uint8_t>(1 << kSlotBits);
  std::vector<uint32_t> touched_ = std::vector<uint32_t>(1 << kSlotBits);
  size_t touched_count_ = 0;
  std::vector<uint8_t> magnitudes_ = std::vector<uint8_t>(1 << kSlotBits);
  int64_t edges_ = 0;
};

struct Allocations {
  int64_t largest = 0;
  int64_t total = 0;  // Freed or not.
};

// In bytes, on this thread.
Allocations AllocationsOf(const std::function<void()>& body);

}  // namespace sluice::fuzz
