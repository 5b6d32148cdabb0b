#include <cmath>

#include "kernels/cpu/vector/stored.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

struct Span {
  int64_t begin;
  int64_t end;
};

// The taps of a window that are not padding.
Span TapsInside(const PatchAxis& axis, int64_t point) {
  const int64_t first = axis.origin + point * axis.step;
  return {Max(0, -first), Min(axis.taps, axis.pixels - first)};
}

// The windows that cover a pixel.
Span PointsOver(const PatchAxis& axis, int64_t pixel) {
  const int64_t at = pixel - axis.origin;
  return {Max(0, at - axis.taps + axis.step) / axis.step, Min(axis.points, at / axis.step + 1)};
}

// Calls visit(T{}, channel) with vectors for T, and then with single floats.
template <typename Visit>
SLUICE_PORTABLE void ForEachChannel(int64_t channels, Visit visit) {
  int64_t channel = 0;
  for (; channel + kLanes <= channels; channel += kLanes) visit(Vector{}, channel);
  for (; channel < channels; ++channel) visit(Like<float, float>::Type{}, channel);
}

// Left to itself, GCC widens bytes one at a time.
template <typename T>
SLUICE_PORTABLE auto ReadBytes(const uint8_t* from) {
  using Words = Like<int32_t, T>::Type;
  const auto bytes = Read<typename Like<uint8_t, T>::Type>(from);
#ifdef __AVX512F__
  if constexpr (sizeof(T) == sizeof(__m512i))
    return BitCast<Words>(_mm512_maskz_cvtepu8_epi32(0xffff, BitCast<__m128i>(bytes)));
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == sizeof(__m256i))
    return BitCast<Words>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(BitCast<int64_t>(bytes))));
#endif
  return __builtin_convertvector(bytes, Words);
}

template <typename E, bool kChooses>
__attribute__((flatten)) void MaxPoolRow(const Patches& windows, int64_t row, const E* x, E* y,
                                         uint8_t* choice) {
  const PatchAxis vertical = windows.y;
  const PatchAxis horizontal = windows.x;
  const int64_t channels = windows.channels;
  const int64_t point_y = row % vertical.points;
  const Span taps_y = TapsInside(vertical, point_y);
  const int64_t top = row / vertical.points * vertical.pixels + vertical.origin + point_y * vertical.step;
  for (int64_t point_x = 0; point_x < horizontal.points; ++point_x) {
    const Span taps_x = TapsInside(horizontal, point_x);
    const int64_t corner = top * horizontal.pixels + horizontal.origin + point_x * horizontal.step;
    const int64_t at = (row * horizontal.points + point_x) * channels;
    ForEachChannel(channels, [&]<typename T>(T zeros, int64_t channel) {
      using Taps = Like<int32_t, T>::Type;
      const auto tap = [&](int64_t i, int64_t j) {
        return Taps{} + static_cast<int32_t>(i * horizontal.taps + j);
      };
      T best = zeros - INFINITY;
      Taps chosen = tap(taps_y.begin, taps_x.begin);
      // A NaN wins. Keeping those apart keeps the chain of maxima short.
      T nans = zeros;
      Taps nans_chosen = chosen;
      for (int64_t i = taps_y.begin; i < taps_y.end; ++i) {
        for (int64_t j = taps_x.begin; j < taps_x.end; ++j) {
          const T pixel = Read<T>(x + (corner + i * horizontal.pixels + j) * channels + channel);
          chosen = pixel > best ? tap(i, j) : chosen;
          best = pixel > best ? pixel : best;
          nans_chosen = pixel == pixel ? nans_chosen : tap(i, j);  // NOLINT(misc-redundant-expression)
          nans = pixel == pixel ? nans : pixel;                    // NOLINT(misc-redundant-expression)
        }
      }
      Write(nans == 0 ? best : nans, y + at + channel);
      if constexpr (kChooses)
        Write(__builtin_convertvector(nans == 0 ? chosen : nans_chosen, typename Like<uint8_t, T>::Type),
              choice + at + channel);
    });
  }
}

// `choice` may be null.
template <typename E>
void MaxPool(const Patches& windows, int64_t row, const void* x, void* y, uint8_t* choice) {
  (choice == nullptr ? MaxPoolRow<E, false> : MaxPoolRow<E, true>)(windows, row, static_cast<const E*>(x),
                                                                   static_cast<E*>(y), choice);
}

template <typename E>
__attribute__((flatten)) void MaxPoolGrad(const Patches& windows, int64_t row, const void* dy,
                                          const uint8_t* choice, void* dx) {
  const PatchAxis vertical = windows.y;
  const PatchAxis horizontal = windows.x;
  const int64_t channels = windows.channels;
  const int64_t pixel_y = row % vertical.pixels;
  const Span points_y = PointsOver(vertical, pixel_y);
  const int64_t top = row / vertical.pixels * vertical.points;
  Span points_x{0, 0};
  for (int64_t pixel_x = 0; pixel_x < horizontal.pixels; ++pixel_x) {
    // As PointsOver, without its divisions.
    const int64_t from_origin = pixel_x - horizontal.origin;
    while (points_x.begin * horizontal.step + horizontal.taps <= from_origin) ++points_x.begin;
    while (points_x.end < horizontal.points && points_x.end * horizontal.step <= from_origin) ++points_x.end;
    ForEachChannel(channels, [&]<typename T>(T sum, int64_t channel) {
      for (int64_t point_y = points_y.begin; point_y < points_y.end; ++point_y) {
        const int64_t i = pixel_y - vertical.origin - point_y * vertical.step;
        for (int64_t point_x = points_x.begin; point_x < points_x.end; ++point_x) {
          const auto tap =
              static_cast<int32_t>(i * horizontal.taps + from_origin - point_x * horizontal.step);
          const int64_t at = ((top + point_y) * horizontal.points + point_x) * channels + channel;
          sum += ReadBytes<T>(choice + at) == tap ? Read<T>(static_cast<const E*>(dy) + at) : T{};
        }
      }
      Write(sum, static_cast<E*>(dx) + (row * horizontal.pixels + pixel_x) * channels + channel);
    });
  }
}

template <typename E>
constexpr PoolLoops kLoops{MaxPool<E>, MaxPoolGrad<E>};

}  // namespace

constinit const ByElement<PoolLoops> kPoolLoops{kLoops<float>, kLoops<BFloat>};

}  // namespace sluice::cpu::SLUICE_ISA
