#include "kernels/cpu/runs.h"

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

}  // namespace sluice::cpu
