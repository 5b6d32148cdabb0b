// dw is the transposed matrix of patches times dy: a sum over pixels, taken a block at a time.
#include <optional>

#include "kernels/cpu/blocking.h"
#include "kernels/cpu/direct_conv.h"

namespace sluice::cpu {
namespace {

constexpr int64_t kBlockPixels = 128;
constexpr int64_t kBlockRows = 384;
// Cores that add to parts of one row take lines from each other, by their prefetchers.
constexpr int64_t kSharedRowCycles = 1000;

class DirectWeightGradient final : public CpuKernel {
 public:
  DirectWeightGradient(const ConvShape& shape, bool transposed_dy, const Context& context)
      : CpuKernel(context), patches_(shape.input), transposed_dy_(transposed_dy) {
    const auto& [y, x, channels] = patches_;
    const int64_t unit = code().gemm->panel_width;
    const Grid whole{y.taps * x.taps * channels, shape.out_channels, shape.batch * y.points * x.points, unit};
    grid_ = ChooseGrid(whole, context.threads, true, [&](const Grid& grid, const Grid::Cell& cell) {
      const int64_t copied = cell.depth.size * (cell.rows.size + cell.columns.size);
      const int64_t added = grid.layers > 1 ? 2 * cell.rows.size * cell.columns.size : 0;
      const int64_t shared = grid.column_parts > 1
                                 ? kSharedRowCycles * cell.rows.size * CeilDiv(cell.depth.size, kBlockPixels)
                                 : 0;
      return MultiplyCycles(cell, code()) + static_cast<double>(copied + added) / 2 +
             static_cast<double>(shared);
    });
    const Grid::Cell cell = grid_.CellOf(0);
    block_pixels_ = EvenBlock(cell.depth.size, kBlockPixels, 4);
    block_rows_ = EvenBlock(cell.rows.size, kBlockRows, kTileRows);
    block_columns_ = EvenBlock(cell.columns.size, kPackedFloats / kBlockPixels, unit);
    panel_stride_ = SkewedStride(block_pixels_ * unit);
    packed_ = Reserve<float>(panel_stride_ * block_columns_ / unit, grid_.parts());
    gathered_ = Reserve<float>(block_pixels_ * SkewedStride(block_rows_), grid_.parts());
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

  Lookahead OperandsOf(const KernelArgs& args, const Grid::Cell& cell, const Block& block) const {
    const auto& [rows, columns, pixels] = block;
    Lookahead ahead;
    if (rows.begin == cell.rows.begin && !transposed_dy_) {
      FetchAhead(ahead, Input(args, 1) + pixels.begin * grid_.columns + columns.begin, columns.size,
                 pixels.size, grid_.columns);
    }
    // Only where the patches are the pixels themselves. Elsewhere each pixel is used several times.
    const auto& [y, x, channels] = patches_;
    if (y.taps * x.taps == 1 && y.pixels == y.points && x.pixels == x.points)
      FetchAhead(ahead, Input(args, 0) + pixels.begin * channels + rows.begin, rows.size, pixels.size,
                 channels);
    return ahead;
  }

  void Multiply(const KernelArgs& args, int part, const Grid::Cell& cell, const Block& block,
                Lookahead next) const {
    const auto& [rows, columns, pixels] = block;
    const float* dy = Input(args, 1);
    const Panels panels{packed_.In(args, part), columns.size, panel_stride_};
    if (rows.begin == cell.rows.begin && transposed_dy_) {
      code().gemm->pack_transposed(dy + columns.begin * grid_.depth + pixels.begin, grid_.depth,
                                   {0, pixels.size}, panels);
    } else if (rows.begin == cell.rows.begin) {
      code().gemm->pack(dy + pixels.begin * grid_.columns + columns.begin, grid_.columns, {0, pixels.size},
                        panels);
    }
    float* gathered = gathered_.In(args, part);
    const int64_t stride = SkewedStride(block_rows_);
    code().gemm->gather(patches_, Input(args, 0), pixels, rows, gathered, stride);
    float* dw = cell.layer == 0 ? Output(args) : layers_.In(args, cell.layer - 1);
    PaceFor(next, code(), rows.size, pixels.size, columns.size);
    MultiplyRows(
        code(), {gathered, rows.size, pixels.size, 1, stride}, panels,
        {dw + rows.begin * grid_.columns + columns.begin, grid_.columns, pixels.begin > cell.depth.begin},
        &next);
  }

  Patches patches_;
  bool transposed_dy_;
  Grid grid_;
  int64_t block_pixels_ = 0;
  int64_t block_rows_ = 0;
  int64_t block_columns_ = 0;
  int64_t panel_stride_ = 0;
  Scratch<float> packed_;
  Scratch<float> gathered_;
  Scratch<float> layers_;
};

}  // namespace

std::unique_ptr<CpuKernel> MakeDirectWeightGradient(const ConvShape& shape, bool transposed_dy,
                                                    const Context& context) {
  return std::make_unique<DirectWeightGradient>(shape, transposed_dy, context);
}

}  // namespace sluice::cpu
