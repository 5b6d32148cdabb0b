// dw is the transposed matrix of patches times dy: a sum over pixels, taken a block at a time.
#include "kernels/cpu/blocking.h"
#include "kernels/cpu/direct_conv.h"

namespace sluice::cpu {
namespace {

constexpr int64_t kBlockPixels = 128;
constexpr int64_t kBlockRows = 384;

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
      return MultiplyCycles(cell, code()) + static_cast<double>(copied + added) / 2;
    });
    const Grid::Cell cell = grid_.CellOf(0);
    block_pixels_ = EvenBlock(cell.depth.size, kBlockPixels);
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
  void RunCell(const KernelArgs& args, int part) const {
    const Grid::Cell cell = grid_.CellOf(part);
    const float* dy = Input(args, 1);
    float* dw = cell.layer == 0 ? Output(args) : layers_.In(args, cell.layer - 1);
    float* gathered = gathered_.In(args, part);
    const int64_t stride = SkewedStride(block_rows_);
    ForEachBlock(cell.columns, block_columns_, [&](Range columns) {
      const Panels panels{packed_.In(args, part), columns.size, panel_stride_};
      ForEachBlock(cell.depth, block_pixels_, [&](Range pixels) {
        if (transposed_dy_) {
          code().gemm->pack_transposed(dy + columns.begin * grid_.depth + pixels.begin, grid_.depth,
                                       {0, pixels.size}, panels);
        } else {
          code().gemm->pack(dy + pixels.begin * grid_.columns + columns.begin, grid_.columns,
                            {0, pixels.size}, panels);
        }
        ForEachBlock(cell.rows, block_rows_, [&](Range rows) {
          code().gemm->gather(patches_, Input(args, 0), pixels, rows, gathered, stride);
          MultiplyRows(code(), {gathered, rows.size, pixels.size, 1, stride}, panels,
                       {dw + rows.begin * grid_.columns + columns.begin, grid_.columns,
                        pixels.begin > cell.depth.begin});
        });
      });
    });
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
