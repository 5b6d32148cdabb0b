// dw is the transposed matrix of patches times dy: a sum over pixels, taken a block at a time.
#include <optional>

#include "kernels/cpu/gemm/blocking.h"
#include "kernels/cpu/gemm/direct_conv.h"

namespace sluice::cpu {
namespace {

constexpr int64_t kBlockRows = 384;
constexpr int64_t kUnpairedPixels = 16;  // Few enough for the first-level cache.
// Cores that add to parts of one row take lines from each other, by their prefetchers.
constexpr int64_t kSharedRowCycles = 1000;

class DirectWeightGradient final : public CpuKernel {
 public:
  DirectWeightGradient(const ConvShape& shape, const ConvOptions& options, const Context& context)
      : CpuKernel(context),
        patches_(shape.input),
        transposed_dy_(options.transposed_dy),
        adds_(options.adds),
        per_word_(options.pairs ? 2 : 1) {
    const auto& [y, x, channels] = patches_;
    const int64_t unit = code().gemm->panel_width;
    // Each pass over the result should outlast the result's way from memory, which wide vectors make harder.
    const int64_t most_depth = code().lanes < 16 ? 128 : 256;
    const Grid whole{y.taps * x.taps * channels, shape.out_channels, shape.batch * y.points * x.points, unit,
                     per_word_};
    grid_ = ChooseGrid(whole, context.threads, true, [&](const Grid& grid, const Grid::Cell& cell) {
      const int64_t copied = cell.depth.size * (cell.rows.size + cell.columns.size);
      const int64_t added = grid.layers > 1 ? 2 * cell.rows.size * cell.columns.size : 0;
      const int64_t shared = grid.column_parts > 1
                                 ? kSharedRowCycles * cell.rows.size * CeilDiv(cell.depth.size, most_depth)
                                 : 0;
      return (MultiplyCycles(cell, code()) + static_cast<double>(copied) / 2 + static_cast<double>(shared)) /
                 static_cast<double>(per_word_) +
             static_cast<double>(added) / 2;
    });
    const Grid::Cell cell = grid_.CellOf(0);
    block_pixels_ = EvenBlock(cell.depth.size, most_depth * per_word_, 4);
    block_rows_ = EvenBlock(cell.rows.size, kBlockRows, kTileRows);
    block_columns_ = EvenBlock(cell.columns.size, kPackedFloats / most_depth, unit);
    panel_stride_ = SkewedStride(block_pixels_ / per_word_ * unit);
    packed_ = Reserve<float>(panel_stride_ * block_columns_ / unit, grid_.parts());
    gathered_ = Reserve<float>(block_pixels_ / per_word_ * SkewedStride(block_rows_), grid_.parts());
    if (options.pairs && !PatchesArePixels())
      unpaired_ = Reserve<float>(kUnpairedPixels * block_rows_ / 2, grid_.parts());
    patches_.channels /= per_word_;
    layers_ = Reserve<float>(grid_.rows * grid_.columns, grid_.layers - 1);
  }

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    context().Parallel(grid_.parts(), [&](int part) { RunCell(args, part); });
    AddLayers(context(), layers_.In(args), layers_.In(args, 1) - layers_.In(args), grid_.layers - 1,
              grid_.rows * grid_.columns, Output(args));
    return absl::OkStatus();
  }

 private:
  struct Block {
    Range rows;
    Range columns;
    Range pixels;
  };

  void RunCell(const KernelArgs& args, int part) const {
    const Grid::Cell cell = grid_.CellOf(part);
    // Each block is multiplied once the next is known, so that it can fetch that one's operands.
    std::optional<Block> waiting;
    ForEachBlock(cell.columns, block_columns_, [&](Range columns) {
      ForEachBlock(cell.depth, block_pixels_, [&](Range pixels) {
        ForEachBlock(cell.rows, block_rows_, [&](Range rows) {
          const Block block{rows, columns, pixels};
          if (waiting) Multiply(args, part, cell, *waiting, OperandsOf(args, cell, block));
          waiting = block;
        });
      });
    });
    if (waiting) Multiply(args, part, cell, *waiting, {});
  }

  bool PatchesArePixels() const {
    const auto same = [](const PatchAxis& axis) {
      return axis.taps == 1 && axis.step == 1 && axis.origin == 0 && axis.pixels == axis.points;
    };
    return same(patches_.y) && same(patches_.x);
  }

  const float* PixelsOf(const KernelArgs& args, const Block& block) const {
    return Input(args, 0) + block.pixels.begin * patches_.channels + block.rows.begin / per_word_;
  }

  Lookahead OperandsOf(const KernelArgs& args, const Grid::Cell& cell, const Block& block) const {
    const auto& [rows, columns, pixels] = block;
    Lookahead ahead;
    if (rows.begin == cell.rows.begin && !transposed_dy_) {
      FetchAhead(ahead, Input(args, 1) + (pixels.begin * grid_.columns + columns.begin) / per_word_,
                 columns.size / per_word_, pixels.size, grid_.columns / per_word_);
    }
    // Elsewhere each pixel is used several times.
    if (PatchesArePixels())
      FetchAhead(ahead, PixelsOf(args, block), rows.size / per_word_, pixels.size, patches_.channels);
    return ahead;
  }

  void PackGradient(const float* dy, const Block& block, const Panels& panels) const {
    const auto& [rows, columns, pixels] = block;
    const int64_t first = pixels.begin * grid_.columns + columns.begin;
    if (transposed_dy_) {
      code().gemm->pack_transposed(dy + columns.begin * grid_.depth + pixels.begin, grid_.depth,
                                   {0, pixels.size}, panels);
    } else if (per_word_ == 2) {
      code().gemm->pack_pairs(dy + first / 2, grid_.columns, pixels.size, 0, panels);
    } else {
      code().gemm->pack(dy + first, grid_.columns, {0, pixels.size}, panels);
    }
  }

  // Writes a row for each pixel, or for each two.
  void GatherPatches(const KernelArgs& args, int part, const Block& block, float* out, int64_t stride) const {
    const auto& [rows, columns, pixels] = block;
    if (per_word_ == 1) return code().gemm->gather(patches_, Input(args, 0), pixels, rows, out, stride);
    if (PatchesArePixels())
      return code().gemm->pair_rows(PixelsOf(args, block), 2 * patches_.channels, pixels.size, rows.size, out,
                                    stride);
    float* unpaired = unpaired_.In(args, part);
    ForEachBlock(pixels, kUnpairedPixels, [&](Range some) {
      code().gemm->gather(patches_, Input(args, 0), some, {rows.begin / 2, rows.size / 2}, unpaired,
                          rows.size / 2);
      code().gemm->pair_rows(unpaired, rows.size, some.size, rows.size,
                             out + (some.begin - pixels.begin) / 2 * stride, stride);
    });
  }

  void Multiply(const KernelArgs& args, int part, const Grid::Cell& cell, const Block& block,
                Lookahead next) const {
    const auto& [rows, columns, pixels] = block;
    const Panels panels{packed_.In(args, part), columns.size, panel_stride_};
    if (rows.begin == cell.rows.begin) PackGradient(Input(args, 1), block, panels);
    float* gathered = gathered_.In(args, part);
    const int64_t stride = SkewedStride(block_rows_);
    GatherPatches(args, part, block, gathered, stride);
    const int64_t depth = CeilDiv(pixels.size, per_word_);
    float* dw = cell.layer == 0 ? Output(args) : layers_.In(args, cell.layer - 1);
    const bool adds = pixels.begin > cell.depth.begin || (adds_ && cell.layer == 0);
    PaceFor(next, code(), rows.size, depth, columns.size);
    MultiplyRows(code(), {gathered, rows.size, depth, 1, stride, per_word_ == 2}, panels,
                 {dw + rows.begin * grid_.columns + columns.begin, grid_.columns, adds}, &next);
  }

  Patches patches_;  // With channels in words.
  bool transposed_dy_;
  bool adds_;
  int64_t per_word_;  // Values.
  Grid grid_;
  int64_t block_pixels_ = 0;
  int64_t block_rows_ = 0;
  int64_t block_columns_ = 0;
  int64_t panel_stride_ = 0;
  Scratch<float> packed_;
  Scratch<float> gathered_;
  Scratch<float> unpaired_;
  Scratch<float> layers_;
};

}  // namespace

std::unique_ptr<CpuKernel> MakeDirectWeightGradient(const ConvShape& shape, const ConvOptions& options,
                                                    const Context& context) {
  return std::make_unique<DirectWeightGradient>(shape, options, context);
}

}  // namespace sluice::cpu
