#include "kernels/cpu/ops/grid_sample_staging.h"

#include <algorithm>
#include <type_traits>

#include "kernels/cpu/vector/quad_loops.h"

namespace sluice::cpu {
namespace {

// The pixels whose staged form stays in the first cache while one quad of channels after another is moved.
constexpr int64_t kTilePixels = 128;

// The first `count` of four channels, which may be none.
template <typename T>
SLUICE_PORTABLE Quad LoadChannels(const T* from, int64_t stride, int64_t count) {
  if (count == 4 && stride == 1) return LoadQuad(from);
  const auto channel = [&](int index) { return index < count ? Widen(from[index * stride]) : 0.0F; };
  return Quad{channel(0), channel(1), channel(2), channel(3)};
}

template <typename T>
SLUICE_PORTABLE void StoreChannels(Quad quad, int64_t stride, int64_t count, T* to) {
  if (count == 4 && stride == 1) return StoreQuad(quad, to);
  SLUICE_UNROLL
  for (int channel = 0; channel < 4; ++channel) {
    if (channel < count) to[channel * stride] = Narrow<T>(quad[channel]);
  }
}

// Whether these channels are whole pixels, so that all but the last may move as a quad with part of the next.
bool RunsIntoNextPixel(const Planes& planes, int64_t channels) {
  return planes.channel_stride == 1 && planes.pixel_stride == channels && channels > 1;
}

template <typename T>
void StageQuad(const Planes planes, const T* from, int64_t channels, int64_t count, int width, float* to) {
  int64_t i = 0;
  for (; planes.pixel_stride == 1 && i + 4 <= count; i += 4) {
    Quad rows[4];
    SLUICE_UNROLL
    for (int k = 0; k < 4; ++k)
      rows[k] = k < channels ? LoadQuad(from + k * planes.channel_stride + i) : Quad{};
    TransposeQuads(rows);
    SLUICE_UNROLL
    for (int k = 0; k < 4; ++k) StoreQuad(rows[k], to + (i + k) * width);
  }
  if (RunsIntoNextPixel(planes, channels)) {
    const auto wanted = Quad{0, 1, 2, 3} < static_cast<float>(channels);
    for (; i + 1 < count; ++i) StoreQuad(wanted ? LoadQuad(from + i * channels) : Quad{}, to + i * width);
  }
  for (; i < count; ++i)
    StoreQuad(LoadChannels(from + i * planes.pixel_stride, planes.channel_stride, channels), to + i * width);
}

template <typename T>
void UnstageQuad(const Planes planes, const float* from, int64_t channels, int64_t count, int width, T* to) {
  int64_t i = 0;
  for (; planes.pixel_stride == 1 && i + 4 <= count; i += 4) {
    Quad rows[4];
    SLUICE_UNROLL
    for (int k = 0; k < 4; ++k) rows[k] = LoadQuad(from + (i + k) * width);
    TransposeQuads(rows);
    SLUICE_UNROLL
    for (int k = 0; k < 4; ++k) {
      if (k < channels) StoreQuad(rows[k], to + k * planes.channel_stride + i);
    }
  }
  for (; RunsIntoNextPixel(planes, channels) && i + 1 < count; ++i)
    StoreQuad(LoadQuad(from + i * width), to + i * channels);
  for (; i < count; ++i)
    StoreChannels(LoadQuad(from + i * width), planes.channel_stride, channels, to + i * planes.pixel_stride);
}

template <typename From, typename To>
void Convert(const From* from, int64_t count, To* to) {
  if constexpr (std::is_same_v<From, To>) {
    std::copy_n(from, count, to);
  } else {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) to[i] = Narrow<To>(Widen(from[i]));
  }
}

// Whether each pixel's channels lie side by side and fill the widest block.
bool IsWholeRuns(const ChannelBlock& block) {
  return block.planes.channel_stride == 1 && block.channels.size == kMaxBlockWidth;
}

template <typename From, typename To>
void CopyRuns(const From* from, int64_t from_stride, int64_t count, To* to, int64_t to_stride) {
  for (int64_t i = 0; i < count; ++i) {
    SLUICE_UNROLL
    for (int lane = 0; lane < kMaxBlockWidth; lane += 4)
      StoreQuad(LoadQuad(from + i * from_stride + lane), to + i * to_stride + lane);
  }
}

template <int kRank, typename T>
void Deinterleave(const T* from, PointChunk& chunk) {
  const int64_t count = chunk.count;
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    SLUICE_UNROLL
    for (int axis = 0; axis < kRank; ++axis) chunk.coordinate[axis][i] = Widen(from[i * kRank + axis]);
  }
}

template <int kRank, typename T>
void Interleave(const PointChunk& chunk, T* to) {
  const int64_t count = chunk.count;
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    SLUICE_UNROLL
    for (int axis = 0; axis < kRank; ++axis) to[i * kRank + axis] = Narrow<T>(chunk.gradient[axis][i]);
  }
}

// Calls move(offset in the tensor, channels, pixels, offset in the staged form) for each quad of each tile.
template <typename Move>
void ForEachQuad(const ChannelBlock& block, Range pixels, Move move) {
  for (int64_t first = 0; first < pixels.size; first += kTilePixels) {
    for (int lane = 0; lane < block.width; lane += 4) {
      const int64_t channels = std::clamp<int64_t>(block.channels.size - lane, 0, 4);
      const int64_t channel = block.channels.begin + (channels > 0 ? lane : 0);
      move(block.planes.Offset(block.sample, channel, pixels.begin + first), channels,
           std::min(kTilePixels, pixels.size - first), first * block.width + lane);
    }
  }
}

}  // namespace

void Stage(const ChannelBlock& block, const void* tensor, Range pixels, float* staged) {
  const Planes& planes = block.planes;
  WithElement(planes.format, [&]<typename T>(T) {
    const auto* data = static_cast<const T*>(tensor);
    const T* first = data + planes.Offset(block.sample, block.channels.begin, pixels.begin);
    if (block.width == 1) return Convert(first, pixels.size, staged);
    if (IsWholeRuns(block)) return CopyRuns(first, planes.pixel_stride, pixels.size, staged, kMaxBlockWidth);
    ForEachQuad(block, pixels, [&](int64_t offset, int64_t channels, int64_t count, int64_t place) {
      StageQuad(planes, data + offset, channels, count, block.width, staged + place);
    });
  });
}

void Unstage(const ChannelBlock& block, const float* staged, Range pixels, void* tensor) {
  const Planes& planes = block.planes;
  WithElement(planes.format, [&]<typename T>(T) {
    auto* data = static_cast<T*>(tensor);
    T* first = data + planes.Offset(block.sample, block.channels.begin, pixels.begin);
    if (block.width == 1) return Convert(staged, pixels.size, first);
    if (IsWholeRuns(block)) return CopyRuns(staged, kMaxBlockWidth, pixels.size, first, planes.pixel_stride);
    ForEachQuad(block, pixels, [&](int64_t offset, int64_t channels, int64_t count, int64_t place) {
      UnstageQuad(planes, staged + place, channels, count, block.width, data + offset);
    });
  });
}

void StageListed(const ChannelBlock& block, const void* tensor, const uint32_t* pixels, int count,
                 int64_t end, float* staged) {
  const Planes planes = block.planes;
  const int width = block.width;
  WithElement(planes.format, [&]<typename T>(T) {
    ForEachQuad(block, {0, 1}, [&](int64_t offset, int64_t channels, int64_t /*count*/, int64_t place) {
      const T* data = static_cast<const T*>(tensor) + offset;
      for (int i = 0; i < count; ++i) {
        const Quad quad = pixels[i] < end ? LoadChannels(data + pixels[i] * planes.pixel_stride,
                                                         planes.channel_stride, channels)
                                          : Quad{};
        if (width == 1) {
          staged[i] = quad[0];
        } else {
          StoreQuad(quad, staged + place + i * width);
        }
      }
    });
  });
}

void StageCoordinates(const GridGeometry& geometry, int64_t sample, const void* grid, int64_t first,
                      PointChunk& chunk) {
  const Planes& planes = geometry.grid;
  WithElement(planes.format, [&]<typename T>(T) {
    const T* from = static_cast<const T*>(grid) + planes.Offset(sample, 0, first);
    if (planes.pixel_stride > 1)
      return (geometry.rank == 2 ? Deinterleave<2, T> : Deinterleave<3, T>)(from, chunk);
    for (int axis = 0; axis < geometry.rank; ++axis)
      Convert(from + axis * planes.channel_stride, chunk.count, chunk.coordinate[axis]);
  });
  for (float* row : chunk.coordinate) std::fill(row + chunk.count, row + PaddedCount(chunk), 0.0F);
}

void UnstageGridGradient(const GridGeometry& geometry, int64_t sample, const PointChunk& chunk, int64_t first,
                         void* grid) {
  const Planes& planes = geometry.grid;
  WithElement(planes.format, [&]<typename T>(T) {
    T* to = static_cast<T*>(grid) + planes.Offset(sample, 0, first);
    if (planes.pixel_stride > 1) return (geometry.rank == 2 ? Interleave<2, T> : Interleave<3, T>)(chunk, to);
    for (int axis = 0; axis < geometry.rank; ++axis)
      Convert(chunk.gradient[axis], chunk.count, to + axis * planes.channel_stride);
  });
}

}  // namespace sluice::cpu
