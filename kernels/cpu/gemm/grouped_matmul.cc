// Batched and grouped matrix products.
//
// Each result is cut into strips of columns, and each strip into tiles of rows. All the tiles form one list,
// of which each thread takes a stretch of equal cost. So threads share out small products whole and divide
// large ones. Sums are never divided, so results do not depend on the threads.
#include <cmath>
#include <cstring>

#include "kernels/cpu/gemm/blocking.h"
#include "kernels/cpu/gemm/grouped_matmul.h"
#include "kernels/cpu/vector/element_loops.h"
#include "kernels/shared/grouped_products.h"

namespace sluice::cpu {
namespace {

// A block of each of the three matrices is at most this high and wide.
constexpr int64_t kBlockSide = 256;
static_assert(kBlockSide * kBlockSide <= kPackedFloats);

// Less work than this is not worth waking a thread for.
constexpr double kPartCycles = 8000;

// How a series is cut up.
struct Cuts {
  int64_t strip_width = 0;
  int64_t strips = 0;
  int64_t strip_tiles = 0;
  int64_t depth_block = 0;
};

// Consecutive tiles of one series, counted by product, then strip, then row.
struct Stretch {
  size_t series = 0;
  Range tiles;
};

// One product's operands, as bytes of any float type.
struct Operands {
  const std::byte* a;
  const std::byte* b;
  const std::byte* bias;
  std::byte* result;
};

// A block of an operand, in f32.
struct FloatBlock {
  const float* data;
  int64_t pitch;
};

double CyclesOf(const ProductSeries& series, const VectorCode& code) {
  if (series.result().size() == 0) return 0;
  // Packing b takes about as long as some more rows would, and storing the result as some more terms.
  const Grid::Cell work{{0, series.a.rows + kTileRows}, {0, series.b.columns}, {0, series.a.columns + 16}};
  return static_cast<double>(series.count) * (MultiplyCycles(work, code) + 200);
}

class ProductsKernel final : public CpuKernel {
 public:
  ProductsKernel(Products products, const Context& context)
      : CpuKernel(context),
        series_(std::move(products.series)),
        element_bytes_(SizeOf(products.dtype)),
        widen_(products.dtype == DType::kF32 ? nullptr : code().elements->load(products.dtype)),
        narrow_(products.dtype == DType::kF32 ? nullptr : code().elements->store(products.dtype)) {
    ShareOut();
    ReserveScratch();
  }

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    context().Parallel(static_cast<int>(parts_.size()), [&](int part) {
      for (const Stretch& stretch : parts_[part]) Run(args, part, stretch);
    });
    return absl::OkStatus();
  }

 private:
  void ShareOut() {
    double total = 0;
    for (const ProductSeries& series : series_) total += CyclesOf(series, code());
    parts_.resize(static_cast<size_t>(std::clamp<double>(total / kPartCycles, 1, context().threads)));
    const double share = total / static_cast<double>(parts_.size());
    cuts_.resize(series_.size());
    double before = 0;
    for (size_t i = 0; i < series_.size(); ++i) {
      const double cycles = CyclesOf(series_[i], code());
      if (cycles == 0) continue;
      cuts_[i] = Cut(series_[i], cycles / static_cast<double>(series_[i].count) / share);
      const int64_t tiles = series_[i].count * cuts_[i].strips * cuts_[i].strip_tiles;
      int64_t begin = 0;
      for (size_t part = 0; begin < tiles; ++part) {
        const double reach = std::clamp((static_cast<double>(part + 1) * share - before) / cycles, 0.0, 1.0);
        const int64_t end =
            part + 1 == parts_.size() ? tiles : std::llround(reach * static_cast<double>(tiles));
        if (end > begin) parts_[part].push_back({i, {begin, end - begin}});
        begin = end;
      }
      before += cycles;
    }
  }

  // Each of the `threads` that share a product gets a piece that is near square, and so reads the least.
  Cuts Cut(const ProductSeries& series, double threads) const {
    const auto [rows, columns, by_columns] = series.result();
    const double square = std::sqrt(threads * static_cast<double>(columns) / static_cast<double>(rows));
    const int64_t strips = std::max<int64_t>(std::llround(std::min(square, threads)), 1);
    const int64_t width =
        EvenBlock(columns, std::min(CeilDiv(columns, strips), kBlockSide), code().gemm->panel_width);
    return {width, CeilDiv(columns, width), CeilDiv(rows, kTileRows),
            EvenBlock(series.a.columns, kBlockSide)};
  }

  // Down long columns, a tile's reads would all fall into a few cache sets.
  bool CopiesA(const DenseMatrix& a) const {
    return widen_ != nullptr || (a.by_columns && a.rows >= kBlockSide);
  }

  void ReserveScratch() {
    int64_t packed = 0;
    int64_t copied = 0;
    int64_t sums = 0;
    const auto room = [](int64_t rows, int64_t columns) {
      return SkewedStride(rows) * SkewedStride(columns);
    };
    for (size_t i = 0; i < series_.size(); ++i) {
      const Cuts& cuts = cuts_[i];
      const int64_t rows = std::min(series_[i].a.rows, kBlockSide);
      packed = std::max(packed, cuts.depth_block * cuts.strip_width);
      if (CopiesA(series_[i].a)) copied = std::max(copied, room(rows, cuts.depth_block));
      if (widen_ == nullptr) continue;
      copied = std::max(copied, room(cuts.depth_block, cuts.strip_width));
      sums = std::max(sums, rows * cuts.strip_width);
    }
    packed_ = Reserve<float>(packed, std::ssize(parts_));
    copied_ = Reserve<float>(copied, std::ssize(parts_));
    sums_ = Reserve<float>(sums, std::ssize(parts_));
    bias_ = Reserve<float>(widen_ != nullptr ? kBlockSide : 0, std::ssize(parts_));
  }

  void Run(const KernelArgs& args, int part, const Stretch& stretch) const {
    const size_t i = stretch.series;
    const ProductSeries& series = series_[i];
    const Cuts& cuts = cuts_[i];
    const int64_t end = stretch.tiles.begin + stretch.tiles.size;
    for (int64_t tile = stretch.tiles.begin; tile < end;) {
      const int64_t strip = tile / cuts.strip_tiles;
      const int64_t skipped = strip / cuts.strips * element_bytes_;
      const Operands operands{Input<std::byte>(args, i) + skipped * series.a.size(),
                              Input<std::byte>(args, series_.size() + i) + skipped * series.b.size(),
                              Input<std::byte>(args, 2 * series_.size() + i),
                              Output<std::byte>(args, i) + skipped * series.result().size()};
      const int64_t left = strip % cuts.strips * cuts.strip_width;
      const Range columns{left, std::min(cuts.strip_width, series.b.columns - left)};
      const int64_t top = tile % cuts.strip_tiles * kTileRows;
      const int64_t height = std::min((end - tile) * kTileRows, series.a.rows - top);
      const int64_t row_block = EvenBlock(height, kBlockSide / kTileRows * kTileRows, kTileRows);
      ForEachBlock({top, height}, row_block,
                   [&](Range rows) { Multiply(args, part, i, operands, rows, columns); });
      tile = (strip + 1) * cuts.strip_tiles;
    }
  }

  // One block of a result.
  void Multiply(const KernelArgs& args, int part, size_t index, const Operands& operands, Range rows,
                Range columns) const {
    const auto& [a, b, count] = series_[index];
    std::byte* const result = operands.result + (rows.begin * b.columns + columns.begin) * element_bytes_;
    Destination sums{reinterpret_cast<float*>(result), b.columns};
    if (narrow_ != nullptr) sums = {sums_.In(args, part), columns.size};
    if (operands.bias != nullptr) {
      float* const wide = widen_ != nullptr ? bias_.In(args, part) : nullptr;
      sums.bias = Read({1, b.columns}, operands.bias, {0, 1}, columns, wide).data;
    }

    float* const copy = copied_.In(args, part);
    const auto add_terms = [&](Range depth) {
      const Panels panels{packed_.In(args, part), columns.size, depth.size * code().gemm->panel_width};
      const FloatBlock right = Read(b, operands.b, depth, columns, widen_ != nullptr ? copy : nullptr);
      const auto pack = b.by_columns ? code().gemm->pack_transposed : code().gemm->pack;
      pack(right.data, right.pitch, {0, depth.size}, panels);
      const FloatBlock left = Read(a, operands.a, rows, depth, CopiesA(a) ? copy : nullptr);
      MultiplyRows(
          code(),
          {left.data, rows.size, depth.size, a.by_columns ? 1 : left.pitch, a.by_columns ? left.pitch : 1},
          panels, sums);
      sums.accumulate = true;
      sums.bias = nullptr;
    };
    if (a.columns == 0) add_terms({});  // The zeros, or the bias, must still be written.
    ForEachBlock({0, a.columns}, cuts_[index].depth_block, add_terms);

    for (int64_t row = 0; narrow_ != nullptr && row < rows.size; ++row) {
      const float* from = sums.data + row * sums.row_stride;
      narrow_(result + row * b.columns * element_bytes_, from, from, from, columns.size);
    }
  }

  // Where it lies, unless there is a place to `copy` it to.
  FloatBlock Read(const DenseMatrix& matrix, const std::byte* data, Range rows, Range columns,
                  float* copy) const {
    const std::byte* first = data + matrix.OffsetOf(rows.begin, columns.begin) * element_bytes_;
    if (copy == nullptr) return {reinterpret_cast<const float*>(first), matrix.pitch()};
    const int64_t runs = (matrix.by_columns ? columns : rows).size;
    const int64_t length = (matrix.by_columns ? rows : columns).size;
    const int64_t pitch = SkewedStride(length);
    for (int64_t run = 0; run < runs; ++run) {
      const std::byte* from = first + run * matrix.pitch() * element_bytes_;
      if (widen_ != nullptr) {
        widen_(copy + run * pitch, from, from, from, length);
      } else {
        std::memcpy(copy + run * pitch, from, length * sizeof(float));
      }
    }
    return {copy, pitch};
  }

  std::vector<ProductSeries> series_;
  std::vector<Cuts> cuts_;                   // For each series.
  std::vector<std::vector<Stretch>> parts_;  // For each thread.
  int64_t element_bytes_;
  ElementLoop widen_;  // Both are null for f32.
  ElementLoop narrow_;
  Scratch<float> packed_;
  Scratch<float> copied_;  // A block of b until it is packed, then one of a.
  Scratch<float> sums_;
  Scratch<float> bias_;
};

}  // namespace

std::unique_ptr<CpuKernel> MakeGroupedMatMul(const KernelSpec& spec, const Context& context) {
  return std::make_unique<ProductsKernel>(ProductsOf(spec), context);
}

}  // namespace sluice::cpu
