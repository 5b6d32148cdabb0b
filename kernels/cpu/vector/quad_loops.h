// Four floats, for which every instruction set has a register.
#pragma once

#include <cstring>
#include <type_traits>

#include "core/base/half.h"

namespace sluice::cpu {

using Quad = float __attribute__((vector_size(4 * sizeof(float))));

template <typename T>
SLUICE_PORTABLE Quad LoadQuad(const T* from) {
  Quad quad;
  if constexpr (std::is_same_v<T, float>) {
    memcpy(&quad, from, sizeof quad);
  } else {
    float lanes[4];
    for (int i = 0; i < 4; ++i) lanes[i] = Widen(from[i]);
    memcpy(&quad, lanes, sizeof quad);
  }
  return quad;
}

template <typename T>
SLUICE_PORTABLE void StoreQuad(Quad quad, T* to) {
  if constexpr (std::is_same_v<T, float>) {
    memcpy(to, &quad, sizeof quad);
  } else {
    float lanes[4];
    memcpy(lanes, &quad, sizeof quad);
    for (int i = 0; i < 4; ++i) to[i] = Narrow<T>(lanes[i]);
  }
}

SLUICE_PORTABLE void TransposeQuads(Quad (&rows)[4]) {
  const Quad low01 = __builtin_shufflevector(rows[0], rows[1], 0, 4, 1, 5);
  const Quad low23 = __builtin_shufflevector(rows[2], rows[3], 0, 4, 1, 5);
  const Quad high01 = __builtin_shufflevector(rows[0], rows[1], 2, 6, 3, 7);
  const Quad high23 = __builtin_shufflevector(rows[2], rows[3], 2, 6, 3, 7);
  rows[0] = __builtin_shufflevector(low01, low23, 0, 1, 4, 5);
  rows[1] = __builtin_shufflevector(low01, low23, 2, 3, 6, 7);
  rows[2] = __builtin_shufflevector(high01, high23, 0, 1, 4, 5);
  rows[3] = __builtin_shufflevector(high01, high23, 2, 3, 6, 7);
}

}  // namespace sluice::cpu
