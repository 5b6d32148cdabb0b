// Copies a block of a right operand, of any float type, into f32 panels. See GemmLoops::pack.
#pragma once

#include "kernels/cpu/vector/stored.h"
#include "kernels/cpu/vector/transpose.h"

namespace sluice::cpu::SLUICE_ISA {

template <typename Element>
void PackFrom(const void* matrix, int64_t stride, Range rows, const Panels& to) {
  const auto* source = static_cast<const Element*>(matrix);
  const Panels panels = to;
  const int64_t whole = panels.width / kPanelWidth * kPanelWidth;
  const int64_t last_pitch = PanelPitch(panels, whole);
  for (int64_t row = rows.begin; row < rows.begin + rows.size; ++row, source += stride) {
    float* panel = panels.data;
    for (int64_t column = 0; column < whole; column += kPanelWidth, panel += panels.stride) {
      for (int i = 0; i < kPanelWidth; i += kLanes) {
        __builtin_prefetch(source + 4 * stride + column + i);
        Store(Load(source + column + i), panel + row * kPanelWidth + i);
      }
    }
    for (int64_t i = 0; i < last_pitch; i += kLanes) {
      Store(LoadFirst(source + whole + i, panels.width - whole - i), panel + row * last_pitch + i);
    }
  }
}

template <typename Element>
void PackTransposedFrom(const void* matrix, int64_t stride, Range rows, const Panels& panels) {
  const auto* source = static_cast<const Element*>(matrix);
  for (int64_t column = 0; column < panels.width; column += kLanes, source += kLanes * stride) {
    const int64_t lane = column % kPanelWidth;
    const int64_t pitch = PanelPitch(panels, column - lane);
    const int64_t columns = Min(kLanes, panels.width - column);
    float* out = panels.data + column / kPanelWidth * panels.stride + rows.begin * pitch + lane;
    int64_t row = 0;
    for (; columns == kLanes && row + kLanes <= rows.size; row += kLanes) {
      Vector square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        __builtin_prefetch(source + (kLanes + i) * stride + row);
        square[i] = Load(source + i * stride + row);
      }
      Transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) Store(square[i], out + (row + i) * pitch);
    }
    for (; row < rows.size; ++row) {
      for (int i = 0; i < kLanes; ++i)
        out[row * pitch + i] = i < columns ? Widen(source[i * stride + row]) : 0;
    }
  }
}

}  // namespace sluice::cpu::SLUICE_ISA
