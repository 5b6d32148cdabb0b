// The inner loops of the CPU kernels. This folder is compiled once for each instruction set.
//
// The linker keeps one copy of any inline function, perhaps the widest. So the code here calls none that
// it shares with the rest of the program: no standard library beyond C's.
#pragma once

#include <cstdint>

#include "core/backend/mesh.h"
#include "core/base/portable.h"
#include "kernels/shared/cast.h"

namespace sluice::cpu {

inline constexpr int kLineFloats = 16;  // In a cache line.

// Loops whose untyped operands are all f32, or all bf16.
template <typename Loops>
struct ByElement {
  Loops f32;
  Loops bf16;
};

// ---- Batch norm

// Elements [begin, end) of a tensor, in lines of `width`; the last may be short. An array of per-column
// values is one line, and several such arrays follow each other.
struct Lines {
  int64_t begin = 0;
  int64_t end = 0;
  int64_t width = 0;
};

// dz is dy, plus dy2, and 0 where y <= 0. Without y, only dy is given.
struct MaskedGradient {
  const void* dy = nullptr;
  const void* dy2 = nullptr;
  const void* y = nullptr;
  void* dz = nullptr;
};

// `affine` is the three arrays of a CenteredAffine.
struct BatchNormLoops {
  // Adds to the totals of x and x^2.
  void (*moments)(const Lines& lines, const void* x, double* totals);
  void (*normalize)(const Lines& lines, const void* x, const float* affine, const void* residual, bool relu,
                    void* y);
  // Adds to the totals of dz and dz * (x - center).
  void (*grad_sums)(const Lines& lines, const MaskedGradient& gradient, const void* x, const float* center,
                    double* totals);
  // dx = affine(x) + dz * a fourth array.
  void (*grad_input)(const Lines& lines, const void* dz, const void* x, const float* affine, void* dx);
};

// ---- Windows over channels-last images

// Along one axis, tap t of point p reads the pixel origin + p * step + t * tap_step, which may be padding.
struct PatchAxis {
  int64_t pixels = 1;
  int64_t points = 1;
  int64_t taps = 1;
  int64_t step = 1;
  int64_t origin = 0;
  int64_t tap_step = 1;
};

// Also a matrix, with a row for each (image, y point, x point) and a column for each (y tap, x tap, channel).
struct Patches {
  PatchAxis y;
  PatchAxis x;
  int64_t channels = 1;
};

// Each writes one row of pixels, counted over all images.
struct PoolLoops {
  void (*max)(const Patches& windows, int64_t row, const void* x, void* y, uint8_t* choice);
  void (*max_grad)(const Patches& windows, int64_t row, const void* dy, const uint8_t* choice, void* dx);
};

// ---- Matrix products

// The rows of the left operand and of the result that stay in registers together.
inline constexpr int kTileRows = 6;

// A right operand, cut into panels of GemmLoops::panel_width columns, each dense. The last is only as many
// vectors wide as it needs, and is filled up with zeros.
struct Panels {
  float* data = nullptr;
  int64_t width = 0;   // Of them all, in columns.
  int64_t stride = 0;  // From one panel to the next.
};

// What is added to sums, and done to them, as they are stored. Each pointer may be null, and else is to the
// term of the first result. The residual is laid out as the results are, and may be their memory.
struct Epilogue {
  const float* bias = nullptr;
  const float* residual = nullptr;
  bool relu = false;
};

// Memory that is fetched into the cache, a little at a time, while products are computed. They use it up.
struct Lookahead {
  // Runs of bytes, `stride` apart. Addresses are numbers, since they may lie beyond any buffer.
  struct Region {
    uintptr_t next = 0;
    uintptr_t run_end = 0;
    uintptr_t stop = 0;  // Where a run after the last would begin.
    uintptr_t run = 0;
    uintptr_t stride = 0;
  };
  static constexpr int kMostRegions = 10;

  Region regions[kMostRegions];
  int first = 0;
  int count = 0;
  int pace = 0;  // In bytes, for each step of a product's depth.
};

// Up to kTileRows rows of C (+)= A B. Each row of A comes in `segments` pieces of `depth` elements.
struct TileProduct {
  const float* const* a = nullptr;  // [segments][kTileRows]
  int64_t a_step = 1;               // From one element of a piece to the next.
  int64_t segments = 1;
  int64_t depth = 0;
  Panels b;
  float* const* c = nullptr;
  int rows = kTileRows;
  bool accumulate = false;
  Epilogue epilogue;  // With `accumulate` it has no residual.
  Lookahead* ahead = nullptr;
  // Whether each word of A and B is two bf16 values that follow each other in depth.
  bool pairs = false;
  bool narrow = false;  // With `pairs` and without `accumulate`: C and the residual are bf16.
};

// Writes one pixel from its sums.
using FinishLoop = void(const float* sums, const Epilogue& epilogue, int64_t channels, float* y);

// Memory that a product fetches as it goes: `bytes` for each kFetchUnit of its results.
struct FetchedRun {
  uintptr_t next = 0;
  int64_t bytes = 0;
};
inline constexpr int64_t kFetchUnit = 256;

// The rows of a tile of a weight gradient with several inputs in a group.
inline constexpr int kGroupTileRows = 4;

// Channel n of row i of C is the sum, over k and a group's inputs m, of a[k][i][first + m] * b[k][m *
// channels + n]. `first` is where the inputs of n's group begin. A group has one input and one channel, or
// else whole vectors of channels.
struct GroupProduct {
  const float* const* a = nullptr;  // [depth][a_pitch]
  int64_t a_pitch = 0;
  const float* const* b = nullptr;
  int64_t depth = 0;
  // If so, each m has a row of its own: that is the sum over k of a[k][i][first + m] * b[k][n].
  bool inputs_apart = false;
  int64_t group_inputs = 1;
  int64_t group_channels = 1;
  int64_t channels = 0;
  float* const* c = nullptr;
  int64_t rows = 0;  // In `a` and `c`, the last is repeated to the end of its tile.
  Epilogue epilogue;
  FetchedRun ahead[2];
};

// Some columns of sums = x w, where x has few rows. It reads each weight once, where it lies.
struct FewRowsProduct {
  const float* x = nullptr;  // [rows, depth]
  const void* w = nullptr;   // That of the first column.
  int64_t w_stride = 0;
  float* sums = nullptr;  // Each row has room for whole vectors.
  int64_t sums_stride = 0;
  int64_t rows = 0;
  int64_t depth = 0;
  int64_t columns = 0;
};

// For a right operand of one float type, which they widen as they read it.
struct WeightLoops {
  // As in GemmLoops.
  void (*pack)(const void* source, int64_t stride, Range rows, const Panels& panels);
  void (*pack_transposed)(const void* source, int64_t stride, Range rows, const Panels& panels);
  // w is [depth, columns], or, if transposed, [columns, depth].
  void (*few_rows)(const FewRowsProduct& product);
  void (*few_rows_transposed)(const FewRowsProduct& product);
};

struct GemmLoops {
  int64_t panel_width;
  // Writes `rows` of the panels. Element (k, n) of the source is at k * stride + n, or, if transposed, at
  // n * stride + k, with k counted from the first of `rows`.
  void (*pack)(const float* source, int64_t stride, Range rows, const Panels& panels);
  void (*pack_transposed)(const float* source, int64_t stride, Range rows, const Panels& panels);
  // Copies a block of the patch matrix to rows that lie `stride` apart.
  void (*gather)(const Patches& patches, const float* images, Range rows, Range columns, float* out,
                 int64_t stride);
  void (*multiply)(const TileProduct& product);
  FinishLoop* finish;
  void (*multiply_groups)(GroupProduct& product);

  bool (*multiplies_pairs)();
  // Make a row of words from each two of `count` rows of bf16 values. A last odd one is paired with zeros.
  // Rows are written in whole vectors.
  void (*pack_pairs)(const void* source, int64_t stride, int64_t count, int64_t first_row,
                     const Panels& panels);
  void (*pair_rows)(const void* source, int64_t stride, int64_t count, int64_t width, float* out,
                    int64_t out_stride);

  const WeightLoops* (*weights)(DType dtype);
};

// ---- Winograd's transforms

inline constexpr int kWinogradTile = 4;  // The side of a square of outputs.
inline constexpr int kWinogradSpan = 6;  // That of the inputs that it reads, and of any transformed square.

// A square is a pointer to the channels of each pixel or tap. Transformed, it has those channels on each of
// kWinogradSpan^2 planes, `stride` apart. Channels come in whole vectors.
struct WinogradLoops {
  using Spread = void (*)(const float* const* square, Range channels, float* planes, int64_t stride);
  using Collect = void (*)(const float* planes, int64_t stride, int64_t channels, float* const* square);

  Spread spread_input, spread_weight, spread_output;
  Collect collect_weight, add_to_weight;
  // The residual is a square too. It and the bias may be null.
  void (*collect_output)(const float* planes, int64_t stride, int64_t channels, float* const* square,
                         const float* bias, const float* const* residual, bool relu);
};

// ---- All of it

// Writes the values of kernels/shared/random.h at first, first + step, and so on.
using RandomLoop = void(uint64_t key, bool normal, int64_t first, int64_t step, int64_t count, float* out);

// Each is in the header of its name.
struct ElementLoops;
struct SamplingLoops;
struct CrossEntropyLoops;
struct NormLoops;
struct AttentionLoops;

struct VectorCode {
  const char* name;
  int lanes;  // Floats in a vector.
  const ElementLoops* elements;
  const ByElement<BatchNormLoops>* batch_norm;
  const ByElement<PoolLoops>* pool;
  const GemmLoops* gemm;
  const WinogradLoops* winograd;
  const SamplingLoops* sampling;
  const AttentionLoops* attention;
  const NormLoops* norm;
  const CrossEntropyLoops* cross_entropy;
  RandomLoop* random;
};

#define SLUICE_DECLARE_VECTOR_CODE(isa) \
  namespace isa {                       \
  extern const VectorCode kVectorCode;  \
  }

}  // namespace sluice::cpu
