#pragma once

#include <cstddef>
#include <cstdint>

namespace sluice::cuda {

// Where a launch finds a tensor.
struct Place {
  enum class Kind : uint8_t { kNone, kInput, kOutput, kWorkspace };

  Kind kind = Kind::kNone;
  size_t number = 0;  // Of the operand.
  int64_t bytes = 0;  // From its start.

  Place After(int64_t more) const { return {kind, number, bytes + more}; }
  explicit operator bool() const { return kind != Kind::kNone; }
};

}  // namespace sluice::cuda
