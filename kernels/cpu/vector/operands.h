// Puts the operands of a matrix product into the forms that its inner loop reads. See GemmLoops.
#pragma once

#include "kernels/cpu/vector/simd.h"

namespace sluice::cpu::SLUICE_ISA {

// Left to itself, the compiler moves the sums of unrolled steps from one register to another, and spills.
SLUICE_PORTABLE void AddProduct(Vector& sum, const Vector& left, const Vector& right) {
#ifdef __FMA__
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
#else
  sum += left * right;
#endif
}

void Pack(const float* source, int64_t stride, Range rows, const Panels& to);
void PackTransposed(const float* source, int64_t stride, Range rows, const Panels& panels);
void Gather(const Patches& patches, const float* images, Range rows, Range columns, float* out,
            int64_t stride);
void PackPairs(const void* source, int64_t stride, int64_t count, int64_t first_row, const Panels& to);
void PairRows(const void* source, int64_t stride, int64_t count, int64_t width, float* out,
              int64_t out_stride);

// In weights.cc.
const WeightLoops* WeightLoopsFor(DType dtype);

}  // namespace sluice::cpu::SLUICE_ISA
