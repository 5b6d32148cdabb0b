// A list of products in a GPU's memory, as CUTLASS reads it.
#pragma once

#include <cstdint>

namespace sluice::cuda {

// Each is result = a b + term, with a row-major result.
struct Problems {
  struct Size {
    int rows;
    int columns;
    int depth;  // Never 0.
  };
  enum Matrix : uint8_t { kA, kB, kTerm, kResult, kMatrices };

  static constexpr int64_t kBytesOfEach = kMatrices * (sizeof(void*) + sizeof(int64_t)) + sizeof(Size);

  constexpr const void** addresses(Matrix matrix) const {
    return static_cast<const void**>(memory) + int64_t{matrix} * count;
  }
  // The elements from one run in memory to the next: a multiple of 8.
  constexpr int64_t* pitches(Matrix matrix) const {
    return static_cast<int64_t*>(memory) + int64_t{kMatrices + matrix} * count;
  }
  // NOLINTNEXTLINE(bugprone-casting-through-void): a constexpr function, as a GPU needs, has no other way.
  constexpr Size* sizes() const { return static_cast<Size*>(static_cast<void*>(pitches(kMatrices))); }

  void* memory = nullptr;
  int count = 0;
};

}  // namespace sluice::cuda
