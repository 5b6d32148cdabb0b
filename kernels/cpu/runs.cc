#include "kernels/cpu/runs.h"

#include <cstddef>
#include <cstring>

namespace sluice::cpu {
namespace {

template <typename T>
void CopyRun(const T* from, int64_t from_stride, T* to, int64_t to_stride, int64_t length) {
  if (from_stride == 1 && to_stride == 1) {
    std::memcpy(to, from, length * sizeof(T));
  } else if (from_stride == 0 && to_stride == 1) {
    std::fill_n(to, length, *from);
  } else {
    for (int64_t i = 0; i < length; ++i) to[i * to_stride] = from[i * from_stride];
  }
}

// Calls `run` with an integer of that many bytes.
template <typename Run>
void WithElement(int64_t bytes, Run run) {
  switch (bytes) {
    case 1:
      return run(uint8_t{});
    case 2:
      return run(uint16_t{});
    case 4:
      return run(uint32_t{});
    default:
      return run(uint64_t{});
  }
}

}  // namespace

void Gather(const std::vector<int64_t>& sizes, const Strides& strides, Range range, int64_t element_bytes,
            const void* strided, void* dense) {
  WithElement(element_bytes, [&]<typename T>(T) {
    ForEachRun(sizes, strides, range,
               [=, stride = strides.back()](int64_t position, int64_t offset, int64_t length) {
                 CopyRun(static_cast<const T*>(strided) + offset, stride, static_cast<T*>(dense) + position,
                         1, length);
               });
  });
}

void Scatter(const std::vector<int64_t>& sizes, const Strides& strides, Range range, int64_t element_bytes,
             const void* dense, void* strided) {
  WithElement(element_bytes, [&]<typename T>(T) {
    ForEachRun(sizes, strides, range,
               [=, stride = strides.back()](int64_t position, int64_t offset, int64_t length) {
                 CopyRun(static_cast<const T*>(dense) + position, 1, static_cast<T*>(strided) + offset,
                         stride, length);
               });
  });
}

}  // namespace sluice::cpu
