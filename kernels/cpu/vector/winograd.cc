// The transforms of Winograd's F(4x4, 3x3) (Lavin and Gray, "Fast algorithms for convolutional neural
// networks"): y = A'[(G w G') * (B' x B)]A.
#include "kernels/cpu/vector/epilogue.h"

namespace sluice::cpu::SLUICE_ISA {
namespace {

// The polynomials are evaluated at 0, a, -a, b, -b and infinity. These round less than the usual 1 and 2.
constexpr float kA = 0.625F;
constexpr float kB = 1.5F;
constexpr float kA2 = kA * kA;
constexpr float kB2 = kB * kB;
// The reciprocals of the Lagrange denominators at 0, a and b.
constexpr float kScale0 = 1 / (kA2 * kB2);
constexpr float kScaleA = 1 / (2 * kA2 * (kA2 - kB2));
constexpr float kScaleB = 1 / (2 * kB2 * (kB2 - kA2));

template <int kSize>
struct Line {
  Vector at[kSize];
};
using Points = Line<kWinogradSpan>;

// The values at the six points of a polynomial, from its even and odd terms at a and b.
SLUICE_PORTABLE Points Evaluate(const Vector& first, const Vector& even_a, const Vector& odd_a,
                                const Vector& even_b, const Vector& odd_b, const Vector& last) {
  return {{first, even_a + kA * odd_a, even_a - kA * odd_a, even_b + kB * odd_b, even_b - kB * odd_b, last}};
}

// B'
struct Input {
  static constexpr int kSize = kWinogradSpan;
  static SLUICE_PORTABLE Points Apply(const Line<kSize>& line) {
    const Vector* x = line.at;
    return Evaluate(kA2 * kB2 * x[0] + (x[4] - (kA2 + kB2) * x[2]), x[4] - kB2 * x[2], x[3] - kB2 * x[1],
                    x[4] - kA2 * x[2], x[3] - kA2 * x[1], kA2 * kB2 * x[1] + (x[5] - (kA2 + kB2) * x[3]));
  }
};

// G, and its transpose.
struct Weight {
  static constexpr int kSize = 3;
  static SLUICE_PORTABLE Points Apply(const Line<kSize>& line) {
    const Vector* w = line.at;
    return Evaluate(kScale0 * w[0], kScaleA * (w[0] + kA2 * w[2]), kScaleA * w[1],
                    kScaleB * (w[0] + kB2 * w[2]), kScaleB * w[1], w[2]);
  }
  static SLUICE_PORTABLE Line<kSize> Undo(const Points& points) {
    const Vector* p = points.at;
    const Vector even_a = p[1] + p[2];
    const Vector even_b = p[3] + p[4];
    return {{kScale0 * p[0] + kScaleA * even_a + kScaleB * even_b,
             kScaleA * kA * (p[1] - p[2]) + kScaleB * kB * (p[3] - p[4]),
             p[5] + kScaleA * kA2 * even_a + kScaleB * kB2 * even_b}};
  }
};

// A, and its transpose.
struct Output {
  static constexpr int kSize = kWinogradTile;
  static SLUICE_PORTABLE Points Apply(const Line<kSize>& line) {
    const Vector* y = line.at;
    return Evaluate(y[0], y[0] + kA2 * y[2], y[1] + kA2 * y[3], y[0] + kB2 * y[2], y[1] + kB2 * y[3], y[3]);
  }
  static SLUICE_PORTABLE Line<kSize> Undo(const Points& points) {
    const Vector* p = points.at;
    const Vector even_a = p[1] + p[2];
    const Vector even_b = p[3] + p[4];
    const Vector odd_a = p[1] - p[2];
    const Vector odd_b = p[3] - p[4];
    return {{p[0] + even_a + even_b, kA * odd_a + kB * odd_b, kA2 * even_a + kB2 * even_b,
             p[5] + kA2 * kA * odd_a + kB2 * kB * odd_b}};
  }
};

// Applies `along` to the columns of a square of kIn, and then to the rows of the result.
template <int kIn, int kOut, typename Read, typename Along, typename Write>
SLUICE_PORTABLE void BothWays(Read read, Along along, Write write) {
  Line<kOut> columns[kIn];
#pragma GCC unroll 6
  for (int x = 0; x < kIn; ++x) {
    Line<kIn> column;
#pragma GCC unroll 6
    for (int y = 0; y < kIn; ++y) column.at[y] = read(y * kIn + x);
    columns[x] = along(column);
  }
#pragma GCC unroll 6
  for (int y = 0; y < kOut; ++y) {
    Line<kIn> row;
#pragma GCC unroll 6
    for (int x = 0; x < kIn; ++x) row.at[x] = columns[x].at[y];
    const Line<kOut> result = along(row);
#pragma GCC unroll 6
    for (int x = 0; x < kOut; ++x) write(y * kOut + x, result.at[x]);
  }
}

template <typename Transform>
__attribute__((flatten)) void Spread(const float* const* square, Range channels, float* planes,
                                     int64_t stride) {
  for (int64_t i = 0; i < channels.size; i += kLanes) {
    BothWays<Transform::kSize, kWinogradSpan>(
        [&](int at) { return Load(square[at] + channels.begin + i); },
        [](const auto& line) { return Transform::Apply(line); },
        [&](int at, const Vector& value) { Store(value, planes + at * stride + i); });
  }
}

template <typename Transform, typename Write>
SLUICE_PORTABLE void Collect(const float* planes, int64_t stride, Write write) {
  BothWays<kWinogradSpan, Transform::kSize>([&](int at) { return Load(planes + at * stride); },
                                            [](const Points& points) { return Transform::Undo(points); },
                                            write);
}

template <bool kAccumulate>
__attribute__((flatten)) void CollectWeight(const float* planes, int64_t stride, int64_t channels,
                                            float* const* square) {
  for (int64_t i = 0; i < channels; i += kLanes) {
    Collect<Weight>(planes + i, stride, [&](int at, const Vector& value) {
      Store(kAccumulate ? value + Load(square[at] + i) : value, square[at] + i);
    });
  }
}

__attribute__((flatten)) void CollectOutput(const float* planes, int64_t stride, int64_t channels,
                                            float* const* square, const float* bias,
                                            const float* const* residual, bool relu) {
  for (int64_t i = 0; i < channels; i += kLanes) {
    const Vector shift = bias == nullptr ? Vector{} : Load(bias + i);
    Collect<Output>(planes + i, stride, [&](int at, const Vector& value) {
      StoreFinished(value + shift, {nullptr, residual == nullptr ? nullptr : residual[at], relu}, i, kLanes,
                    square[at]);
    });
  }
}

}  // namespace

constinit const WinogradLoops kWinogradLoops{.spread_input = Spread<Input>,
                                             .spread_weight = Spread<Weight>,
                                             .spread_output = Spread<Output>,
                                             .collect_weight = CollectWeight<false>,
                                             .add_to_weight = CollectWeight<true>,
                                             .collect_output = CollectOutput};

}  // namespace sluice::cpu::SLUICE_ISA
