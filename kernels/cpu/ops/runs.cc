#include "kernels/cpu/ops/runs.h"

#include <cstddef>

namespace sluice::cpu {

void Gather(const ElementLoops& loops, const std::vector<int64_t>& sizes, const Strides& strides, Range range,
            int64_t width, const void* strided, void* dense) {
  ForEachBlock(sizes, strides, range, [&](int64_t position, int64_t offset, const Block& block) {
    loops.blocks->gather(block, width, static_cast<const std::byte*>(strided) + offset * width,
                         static_cast<std::byte*>(dense) + position * width);
  });
}

void Scatter(const ElementLoops& loops, const std::vector<int64_t>& sizes, const Strides& strides,
             Range range, int64_t width, const void* dense, void* strided) {
  ForEachBlock(sizes, strides, range, [&](int64_t position, int64_t offset, const Block& block) {
    loops.blocks->scatter(block, width, static_cast<const std::byte*>(dense) + position * width,
                          static_cast<std::byte*>(strided) + offset * width);
  });
}

const float* FloatRuns::Read(const void* tensor, Range run, float* spare) const {
  if (dtype_ == DType::kF32) return static_cast<const float*>(tensor) + run.begin;
  const uint16_t* from = static_cast<const uint16_t*>(tensor) + run.begin;
  loops_.load(dtype_)(spare, from, from, from, run.size);
  return spare;
}

void FloatRuns::Write(void* tensor, Range run, float* spare, absl::FunctionRef<void(float*)> compute) const {
  if (dtype_ == DType::kF32) return compute(static_cast<float*>(tensor) + run.begin);
  compute(spare);
  loops_.store(dtype_)(static_cast<uint16_t*>(tensor) + run.begin, spare, spare, spare, run.size);
}

}  // namespace sluice::cpu
