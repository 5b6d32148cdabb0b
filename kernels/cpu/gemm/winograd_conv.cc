// Images are cut into tiles. Transformed, a tile or a 3x3 filter has one value on each of 36 planes, and on
// each plane the convolution is a matrix product over tiles, input channels and output channels.
//
// Parts repeat each other's transforms. So where the bits must not depend on the threads, these kernels still
// make one part for each thread, but cut their sums by the whole's sizes.
#include "kernels/cpu/gemm/winograd_conv.h"

#include <array>

#include "kernels/cpu/gemm/blocking.h"
#include "kernels/cpu/gemm/epilogue.h"

namespace sluice::cpu {
namespace {

constexpr int64_t kPlanes = int64_t{kWinogradSpan} * kWinogradSpan;
constexpr int64_t kTaps = 9;

// In floats on one plane: the most that a thread keeps of the transformed weights, and of the images.
constexpr int64_t kResidentWeights = int64_t{128} * 128;
constexpr int64_t kResidentImages = int64_t{32} * 1024;
// The output channels in a block of weights, where they are too many to keep.
constexpr int64_t kBlockColumns = 64;

// The cycles that transforms take: for a vector of a tile's channels, and for one filter, which waits for
// memory however wide the vectors are.
constexpr double kTileCycles = 150;
constexpr double kFilterCycles = 20;
// Those in which main memory delivers one packed filter. They pass while products are computed.
constexpr double kPackedFilterCycles = 33;

int64_t TileCount(int64_t batch, const Patches& patches) {
  return batch * CeilDiv(patches.y.points, kWinogradTile) * CeilDiv(patches.x.points, kWinogradTile);
}

double Cycles(int64_t tiles, int64_t channels, int64_t columns, bool packed, const VectorCode& code) {
  const auto filters = static_cast<double>(channels * columns);
  const double products = kPlanes * MultiplyCycles({{0, tiles}, {0, columns}, {0, channels}}, code);
  return kTileCycles * static_cast<double>(tiles * (channels + columns)) / code.lanes +
         (packed ? std::max(products, kPackedFilterCycles * filters) : products + kFilterCycles * filters);
}

// The input's gradient is a convolution of dy with the weights mirrored and transposed.
ConvShape Reversed(const ConvShape& shape) {
  const auto reverse = [](const PatchAxis& axis) {
    return PatchAxis{
        .pixels = axis.points, .points = axis.pixels, .taps = axis.taps, .origin = -2 - axis.origin};
  };
  return {shape.batch,
          {reverse(shape.input.y), reverse(shape.input.x), shape.out_channels},
          shape.input.channels};
}

template <typename Base>
class WinogradKernel : public Base {
 protected:
  // How a thread's cell is cut up. If one block holds all its weights, they stay transformed throughout.
  struct Blocks {
    int64_t tiles = 0;
    int64_t channels = 0;
    int64_t columns = 0;
    bool resident = false;
  };
  // A thread's matrices, one for each plane.
  struct Planes {
    Base::template Scratch<float> scratch;
    int64_t stride = 0;
  };

  WinogradKernel(const ConvShape& shape, const Context& context) : Base(context), shape_(shape) {}

  const ConvShape& shape() const { return shape_; }
  int64_t panel_width() const { return this->code().gemm->panel_width; }

  Planes ReservePlanes(int64_t floats, int parts) {
    return {this->template Reserve<float>(kPlanes * SkewedStride(floats), parts), SkewedStride(floats)};
  }

  // The squares of pixels that a tile reads and writes. Those outside the image are at `outside`.
  std::array<const float*, kPlanes> InputSquare(const float* x, int64_t tile, const float* outside) const {
    const auto& [vertical, horizontal, channels] = shape_.input;
    return Square<kWinogradSpan>(x, tile, {vertical.origin, vertical.pixels},
                                 {horizontal.origin, horizontal.pixels}, channels, outside);
  }
  template <typename Pointer>
  auto OutputSquare(Pointer y, int64_t tile, Pointer outside) const {
    return Square<kWinogradTile>(y, tile, {0, shape_.input.y.points}, {0, shape_.input.x.points},
                                 shape_.out_channels, outside);
  }

 private:
  // Each axis is given as the first tile's first pixel, and the number of pixels.
  template <int kSide, typename Pointer>
  std::array<Pointer, size_t{kSide} * kSide> Square(Pointer images, int64_t tile, Range y, Range x,
                                                    int64_t channels, Pointer outside) const {
    const int64_t across = CeilDiv(shape_.input.x.points, kWinogradTile);
    const int64_t down = CeilDiv(shape_.input.y.points, kWinogradTile);
    const int64_t image = tile / across / down;
    const int64_t top = y.begin + tile / across % down * kWinogradTile;
    const int64_t left = x.begin + tile % across * kWinogradTile;
    std::array<Pointer, size_t{kSide} * kSide> square;
    square.fill(outside);
    for (int64_t i = std::max<int64_t>(0, -top); i < std::min<int64_t>(kSide, y.size - top); ++i) {
      for (int64_t j = std::max<int64_t>(0, -left); j < std::min<int64_t>(kSide, x.size - left); ++j) {
        square[i * kSide + j] = images + ((image * y.size + top + i) * x.size + left + j) * channels;
      }
    }
    return square;
  }

  ConvShape shape_;
};

// On each plane, [tiles, channels] times [channels, columns].
class WinogradConv final : public WinogradKernel<PackingKernel> {
 public:
  WinogradConv(const ConvShape& forward, bool gradient, const ConvOptions& options, const Context& context)
      : WinogradKernel(gradient ? Reversed(forward) : forward, context),
        gradient_(gradient),
        options_(options) {
    const int64_t channels = shape().input.channels;
    grid_ = ChooseGrid(
        {TileCount(shape().batch, shape().input), shape().out_channels, channels, panel_width()},
        context.team.value_or(context.threads), false, [&](const Grid& /*grid*/, const Grid::Cell& cell) {
          return Cycles(cell.rows.size, channels, cell.columns.size, options.packed, code());
        });
    const Grid::Cell cell = grid_.CellOf(0);
    blocks_.resident = channels * cell.columns.size <= kResidentWeights && cell.rows.size > 2 * kBlockTiles &&
                       (!context.team || channels <= kBlockChannels);
    blocks_.tiles =
        EvenBlock(cell.rows.size, blocks_.resident ? kBlockTiles : kResidentImages / channels, kTileRows);
    blocks_.channels = EvenBlock(channels, blocks_.resident || options.packed ? channels : kBlockChannels);
    blocks_.columns =
        EvenBlock(cell.columns.size, blocks_.resident ? cell.columns.size : kBlockColumns, panel_width());
    const int parts = grid_.parts();
    if (!options.packed) {
      tap_stride_ = SkewedStride(blocks_.channels * blocks_.columns);
      taps_ = Reserve<float>(kTaps * tap_stride_, parts);
      weights_ = ReservePlanes(blocks_.channels * blocks_.columns, parts);
    }
    inputs_ = ReservePlanes(blocks_.tiles * channels, parts);
    outputs_ = ReservePlanes(blocks_.tiles * blocks_.columns, parts);
    outside_ = Reserve<float>(std::max(channels, blocks_.columns), parts);
  }

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    context().Parallel(grid_.parts(), [&](int part) { RunCell(args, part); });
    return absl::OkStatus();
  }

  int64_t packed_floats() const override { return kPlanes * packed_plane(); }

  void Pack(const KernelArgs& args) const override {
    context().Parallel(grid_.parts(), [&](int part) {
      const Range share = AlignedShare(grid_.columns, panel_width(), grid_.parts(), part);
      ForEachBlock(share, panel_width(), [&](Range columns) {
        ForEachBlock({0, grid_.depth}, blocks_.channels, [&](Range channels) {
          float* panel = Output(args) + columns.begin * grid_.depth;
          SpreadWeights(Input(args, 0), taps_.In(args, part), channels, columns,
                        panel + channels.begin * columns.size, packed_plane());
        });
      });
    });
  }

 private:
  static constexpr int64_t kBlockTiles = 24;      // With resident weights.
  static constexpr int64_t kBlockChannels = 128;  // Without.

  // Packed weights have each plane's matrix as panels of the whole depth.
  int64_t packed_plane() const { return grid_.depth * grid_.columns; }

  void RunCell(const KernelArgs& args, int part) const {
    const Grid::Cell cell = grid_.CellOf(part);
    float* inputs = inputs_.scratch.In(args, part);
    float* outside = outside_.In(args, part);
    ForEachBlock(cell.rows, blocks_.tiles, [&](Range tiles) {
      std::fill_n(outside, grid_.depth, 0.0F);
      for (int64_t i = 0; i < tiles.size; ++i) {
        code().winograd->spread_input(InputSquare(Input(args, 0), tiles.begin + i, outside).data(),
                                      {0, grid_.depth}, inputs + i * grid_.depth, inputs_.stride);
      }
      ForEachBlock(cell.columns, blocks_.columns, [&](Range columns) {
        ForEachBlock(cell.depth, blocks_.channels, [&](Range channels) {
          Lookahead later;
          if (options_.packed) {
            MultiplyPlanes(args, part, tiles.size, channels, columns.size,
                           static_cast<float*>(args.inputs[1]) + columns.begin * grid_.depth, packed_plane(),
                           later);
            return;
          }
          float* weights = weights_.scratch.In(args, part);
          if (!blocks_.resident || tiles.begin == cell.rows.begin)
            SpreadWeights(Input(args, 1), taps_.In(args, part), channels, columns, weights, weights_.stride);
          FetchNextWeights(later, Input(args, 1), cell, channels, columns);
          PaceFor(later, code(), tiles.size, kPlanes * channels.size, columns.size);
          MultiplyPlanes(args, part, tiles.size, channels, columns.size, weights, weights_.stride, later);
        });
        CollectOutputs(args, part, tiles, columns);
      });
    });
  }

  // The first of a block's weights for one tap.
  const float* MatrixOf(const float* weights, int64_t tap, Range channels, Range columns) const {
    return weights + tap * grid_.depth * grid_.columns +
           (gradient_ ? columns.begin * grid_.depth + channels.begin
                      : channels.begin * grid_.columns + columns.begin);
  }

  // Those of the cell's next block, if it has one.
  void FetchNextWeights(Lookahead& ahead, const float* weights, const Grid::Cell& cell, Range channels,
                        Range columns) const {
    const auto next = [](Range block, Range all) {
      const int64_t begin = block.begin + block.size;
      return Range{begin, std::min(block.size, all.begin + all.size - begin)};
    };
    channels = next(channels, cell.depth);
    if (channels.size == 0) {
      channels = {0, blocks_.channels};
      columns = next(columns, cell.columns);
    }
    for (int64_t tap = 0; tap < kTaps && columns.size > 0; ++tap) {
      FetchAhead(ahead, MatrixOf(weights, tap, channels, columns), (gradient_ ? channels : columns).size,
                 (gradient_ ? columns : channels).size, gradient_ ? grid_.depth : grid_.columns);
    }
  }

  // Once nothing is left of `later`, each plane fetches the weights of the next.
  void MultiplyPlanes(const KernelArgs& args, int part, int64_t tiles, Range channels, int64_t columns,
                      float* weights, int64_t stride, Lookahead& later) const {
    Lookahead next;
    for (int64_t plane = 0; plane < kPlanes; ++plane) {
      const float* inputs = inputs_.scratch.In(args, part) + plane * inputs_.stride + channels.begin;
      float* outputs = outputs_.scratch.In(args, part) + plane * outputs_.stride;
      next.first = next.count = 0;
      if (plane + 1 < kPlanes) FetchAhead(next, weights + (plane + 1) * stride, channels.size * columns);
      PaceFor(next, code(), tiles, channels.size, columns);
      MultiplyRows(code(), {inputs, tiles, channels.size, grid_.depth, 1},
                   {weights + plane * stride, columns, channels.size * panel_width()},
                   {outputs, columns, channels.begin > 0}, later.first < later.count ? &later : &next);
    }
  }

  void CollectOutputs(const KernelArgs& args, int part, Range tiles, Range columns) const {
    float* outside = outside_.In(args, part);
    const auto [bias, residual, relu] = EpilogueAt(args, options_.relu, columns.begin, columns.begin);
    std::array<const float*, size_t{kWinogradTile} * kWinogradTile> terms{};
    for (int64_t i = 0; i < tiles.size; ++i) {
      if (residual != nullptr) terms = OutputSquare<const float*>(residual, tiles.begin + i, outside);
      code().winograd->collect_output(
          outputs_.scratch.In(args, part) + i * columns.size, outputs_.stride, columns.size,
          OutputSquare(Output(args) + columns.begin, tiles.begin + i, outside).data(), bias,
          residual == nullptr ? nullptr : terms.data(), relu);
    }
  }

  // Packs each tap's matrix into panels. The transform treats all elements alike, so it keeps that form.
  void SpreadWeights(const float* weights, float* taps, Range channels, Range columns, float* planes,
                     int64_t stride) const {
    std::array<const float*, kTaps> square{};
    for (int64_t tap = 0; tap < kTaps; ++tap) {
      const Panels panels{taps + tap * tap_stride_, columns.size, channels.size * panel_width()};
      (gradient_ ? code().gemm->pack_transposed : code().gemm->pack)(
          MatrixOf(weights, tap, channels, columns), gradient_ ? grid_.depth : grid_.columns,
          {0, channels.size}, panels);
      square[gradient_ ? kTaps - 1 - tap : tap] = panels.data;
    }
    code().winograd->spread_weight(square.data(), {0, channels.size * columns.size}, planes, stride);
  }

  bool gradient_;
  ConvOptions options_;
  Grid grid_;
  Blocks blocks_;
  int64_t tap_stride_ = 0;
  Scratch<float> taps_;
  Planes weights_;
  Planes inputs_;
  Planes outputs_;
  Scratch<float> outside_;
};

// On each plane, [channels, tiles] times [tiles, columns].
class WinogradWeightGradient final : public WinogradKernel<CpuKernel> {
 public:
  WinogradWeightGradient(const ConvShape& shape, const Context& context) : WinogradKernel(shape, context) {
    const Grid whole{.rows = shape.input.channels,
                     .columns = shape.out_channels,
                     .depth = TileCount(shape.batch, shape.input),
                     .column_unit = panel_width(),
                     .row_unit = code().lanes};
    grid_ = ChooseGrid(whole, context.team.value_or(context.threads), !context.team,
                       [&](const Grid& grid, const Grid::Cell& cell) {
                         const int64_t added =
                             grid.layers > 1 ? kTaps * cell.rows.size * cell.columns.size : 0;
                         return Cycles(cell.depth.size, cell.rows.size, cell.columns.size, false, code()) +
                                static_cast<double>(added);
                       });
    const Grid::Cell cell = grid_.CellOf(0);
    const Grid::Cell sized = context.team ? whole.CellOf(0) : cell;
    blocks_.resident =
        sized.rows.size * sized.columns.size <= kResidentWeights && cell.depth.size > 2 * kBlockTiles;
    blocks_.tiles =
        EvenBlock(cell.depth.size, blocks_.resident ? kBlockTiles : kResidentImages / sized.rows.size);
    blocks_.channels =
        EvenBlock(cell.rows.size, blocks_.resident ? cell.rows.size : kBlockChannels, kTileRows);
    blocks_.columns =
        EvenBlock(cell.columns.size, blocks_.resident ? cell.columns.size : kBlockColumns, panel_width());
    const int parts = grid_.parts();
    input_pitch_ = SkewedStride(cell.rows.size);
    weights_ = ReservePlanes(blocks_.channels * blocks_.columns, parts);
    inputs_ = ReservePlanes(blocks_.tiles * input_pitch_, parts);
    outputs_ = ReservePlanes(blocks_.tiles * blocks_.columns, parts);
    zeros_ = Reserve<float>(std::max(grid_.rows, grid_.columns), parts);
    layers_ = Reserve<float>(kTaps * grid_.rows * grid_.columns, grid_.layers - 1);
  }

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    context().Parallel(grid_.parts(), [&](int part) { RunCell(args, part); });
    AddLayers(context(), layers_.In(args), layers_.In(args, 1) - layers_.In(args), grid_.layers - 1,
              kTaps * grid_.rows * grid_.columns, Output(args));
    return absl::OkStatus();
  }

 private:
  static constexpr int64_t kBlockTiles = 64;     // With resident weights.
  static constexpr int64_t kBlockChannels = 24;  // Without.

  void RunCell(const KernelArgs& args, int part) const {
    const Grid::Cell cell = grid_.CellOf(part);
    float* dw = cell.layer == 0 ? Output(args) : layers_.In(args, cell.layer - 1);
    float* inputs = inputs_.scratch.In(args, part);
    float* weights = weights_.scratch.In(args, part);
    float* outputs = outputs_.scratch.In(args, part);
    float* zeros = zeros_.In(args, part);
    std::fill_n(zeros, std::max(grid_.rows, grid_.columns), 0.0F);
    ForEachBlock(cell.depth, blocks_.tiles, [&](Range tiles) {
      const bool first = tiles.begin == cell.depth.begin;
      const bool last = tiles.begin + tiles.size == cell.depth.begin + cell.depth.size;
      for (int64_t i = 0; i < tiles.size; ++i) {
        code().winograd->spread_input(InputSquare(Input(args, 0), tiles.begin + i, zeros).data(), cell.rows,
                                      inputs + i * input_pitch_, inputs_.stride);
      }
      ForEachBlock(cell.columns, blocks_.columns, [&](Range columns) {
        SpreadGradient(Input(args, 1), zeros, tiles, columns, outputs);
        ForEachBlock(cell.rows, blocks_.channels, [&](Range channels) {
          for (int64_t plane = 0; plane < kPlanes; ++plane) {
            MultiplyRows(code(),
                         {inputs + plane * inputs_.stride + channels.begin - cell.rows.begin, channels.size,
                          tiles.size, 1, input_pitch_},
                         {outputs + plane * outputs_.stride, columns.size, tiles.size * panel_width()},
                         {weights + plane * weights_.stride, columns.size, blocks_.resident && !first});
          }
          if (last || !blocks_.resident)
            CollectWeights(weights, channels, columns, !blocks_.resident && !first, dw);
        });
      });
    });
  }

  // Transforms dy straight into panels.
  void SpreadGradient(const float* dy, const float* zeros, Range tiles, Range columns, float* planes) const {
    for (int64_t i = 0; i < tiles.size; ++i) {
      const auto square = OutputSquare(dy, tiles.begin + i, zeros);
      ForEachBlock(columns, panel_width(), [&](Range panel) {
        code().winograd->spread_output(square.data(), panel,
                                       planes + (panel.begin - columns.begin) * tiles.size + i * panel.size,
                                       outputs_.stride);
      });
    }
  }

  void CollectWeights(const float* planes, Range channels, Range columns, bool accumulate, float* dw) const {
    const auto collect = accumulate ? code().winograd->add_to_weight : code().winograd->collect_weight;
    std::array<float*, kTaps> square{};
    for (int64_t i = 0; i < channels.size; ++i) {
      for (int64_t tap = 0; tap < kTaps; ++tap)
        square[tap] = dw + (tap * grid_.rows + channels.begin + i) * grid_.columns + columns.begin;
      collect(planes + i * columns.size, weights_.stride, columns.size, square.data());
    }
  }

  Grid grid_;
  Blocks blocks_;
  int64_t input_pitch_ = 0;
  Planes weights_;
  Planes inputs_;
  Planes outputs_;
  Scratch<float> zeros_;
  Scratch<float> layers_;
};

}  // namespace

bool WinogradPays(const ConvShape& shape, bool packed, const Context& context) {
  const auto& [y, x, channels] = shape.input;
  const auto fits = [](const PatchAxis& axis) {
    return axis.taps == 3 && axis.step == 1 && axis.tap_step == 1;
  };
  const VectorCode& code = *context.code;
  if (!fits(y) || !fits(x) || channels % code.lanes != 0 || shape.out_channels % code.lanes != 0)
    return false;

  const double direct = MultiplyCycles(
      {{0, shape.batch * y.points * x.points}, {0, shape.out_channels}, {0, kTaps * channels}}, code);
  constexpr double kMargin = 1.15;  // Its products are smaller, and so further from the peak rate.
  return kMargin * Cycles(TileCount(shape.batch, shape.input), channels, shape.out_channels, packed, code) <
         direct;
}

std::unique_ptr<PackingKernel> MakeWinogradConv(const ConvShape& shape, ConvPass pass,
                                                const ConvOptions& options, const Context& context) {
  return std::make_unique<WinogradConv>(shape, pass == ConvPass::kGradInput, options, context);
}

std::unique_ptr<CpuKernel> MakeWinogradWeightGradient(const ConvShape& shape, const Context& context) {
  return std::make_unique<WinogradWeightGradient>(shape, context);
}

}  // namespace sluice::cpu
