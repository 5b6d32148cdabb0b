// The forward pass and the input's gradient. Both multiply a matrix of patches by the weights.
#include "kernels/cpu/gemm/direct_conv.h"

#include <array>
#include <optional>
#include <span>

#include "kernels/cpu/gemm/blocking.h"
#include "kernels/cpu/gemm/epilogue.h"
#include "kernels/cpu/gemm/phases.h"
#include "kernels/cpu/runtime/streaming.h"

namespace sluice::cpu {
namespace {

// The most of a row of patches that one pass over the result takes in.
constexpr int64_t kDepth = 512;
// A bf16 result cannot be added to, so it takes the whole depth in one pass. More would overflow the cache.
constexpr int64_t kNarrowDepth = 4608;
// With fewer channels, copying patches together is cheaper than following a pointer for each tap.
constexpr int64_t kFewChannels = 8;
// The last rows fetch the next weights, slowly enough for main memory to keep up.
constexpr int64_t kFetchingRows = int64_t{16} * kTileRows;
constexpr int64_t kManyRows = 256;
constexpr int64_t kGatheredRows = int64_t{4} * kTileRows;

class DirectConv final : public PackingKernel, public Leader {
 public:
  DirectConv(const ConvShape& shape, bool gradient, const ConvOptions& options, const Context& context)
      : PackingKernel(context),
        shape_(shape),
        gradient_(gradient),
        options_(options),
        loops_(*code().gemm->weights(options.weights)),
        channels_((gradient ? shape.out_channels : shape.input.channels) / (options.pairs ? 2 : 1)),
        columns_(gradient ? shape.input.channels : shape.out_channels) {
    for (ConvPhase& phase : PhasesOf(shape, gradient, channels_)) phases_.push_back(Plan(std::move(phase)));
    int64_t packed = 0;
    int64_t depth = 0;
    int64_t taps = 0;
    for (Phase& phase : phases_) {
      phase.first_packed = packed_floats_;
      packed_floats_ += std::ssize(phase.taps) * channels_ * RoundUp(columns_, code().lanes);
      parts_ = std::max(parts_, phase.grid.parts());
      packed = std::max(packed, phase.panel_stride * phase.block_columns / code().gemm->panel_width);
      depth = std::max(depth, phase.block_taps * phase.block_channels);
      taps = std::max(taps, phase.block_taps);
    }
    packed_ = Reserve<float>(options.packed ? 0 : packed, parts_);
    spare_ = Reserve<float>(depth * (channels_ < kFewChannels ? kGatheredRows : 1), parts_);
    pointers_ = Reserve<const float*>(taps * kTileRows, parts_);
  }

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    Lead(args, nullptr);
    return absl::OkStatus();
  }

  bool Leads(int parts, int64_t unit) const override {
    return phases_.size() == 1 && phases_[0].grid.column_parts == 1 && parts_ <= parts &&
           columns_ % unit == 0;
  }

  void Lead(const KernelArgs& args, const Follow* follow) const override {
    context().Parallel(parts_, [&](int part) {
      for (const Phase& phase : phases_) {
        if (part < phase.grid.parts()) RunCell(args, phase, part, follow);
      }
    });
  }

  int64_t packed_floats() const override { return packed_floats_; }

  void Pack(const KernelArgs& args) const override {
    context().Parallel(parts_, [&](int part) {
      const Range columns = AlignedShare(columns_, code().gemm->panel_width, parts_, part);
      for (const Phase& phase : phases_) {
        ForEachWeightBlock(phase, columns, [&](const Block& block) {
          PackWeights(Input(args, 0), phase, block, PackedPanels(Output(args), phase, block));
        });
      }
    });
  }

 private:
  // As many weights as are packed at once: whole taps, or some channels of one.
  struct Block {
    Range taps;
    Range channels;
    Range columns;

    int64_t depth() const { return taps.size * channels.size; }
  };
  struct Phase : ConvPhase {
    Grid grid;

    int64_t block_taps = 0;
    int64_t block_channels = 0;
    int64_t block_columns = 0;
    int64_t panel_stride = 0;
    int64_t first_packed = 0;  // Where its weights begin among the packed ones.
  };

  Phase Plan(ConvPhase geometry) const {
    Phase phase{std::move(geometry)};
    const int64_t taps = std::ssize(phase.taps);
    const int64_t unit = code().gemm->panel_width;
    const Grid whole{shape_.batch * phase.patches.y.points * phase.patches.x.points, columns_,
                     std::max<int64_t>(taps * channels_, 1), unit};
    phase.grid = ChooseGrid(whole, context().threads, false, [&](const Grid& grid, const Grid::Cell& cell) {
      // Each thread reads the pixels that it uses, and packs the weights that it uses.
      const double cycles =
          MultiplyCycles(cell, code()) + static_cast<double>(cell.rows.size * channels_) / 2;
      const auto weights = static_cast<double>(cell.depth.size * cell.columns.size);
      // Results that are cut by columns must move between cores, since their readers cut by rows.
      const int64_t moved = grid.column_parts > 1 ? cell.rows.size * cell.columns.size : 0;
      return cycles + (options_.packed ? weights / 8 : weights) + static_cast<double>(moved);
    });
    const int64_t most = options_.narrow ? kNarrowDepth : kDepth;
    phase.block_channels = EvenBlock(channels_, most);
    phase.block_taps = EvenBlock(taps, (most + most / 8) / channels_);
    const int64_t depth = phase.block_taps * phase.block_channels;
    // The weights share the cache with the block that is fetched next. With many rows it counts for more that
    // each block of columns reads them all.
    const bool fetches = options_.packed || phase.grid.CellOf(0).rows.size < kManyRows;
    const int64_t budget = fetches ? kPackedFloats / 2 : kPackedFloats;
    phase.block_columns = EvenBlock(phase.grid.CellOf(0).columns.size, budget / depth, unit);
    phase.panel_stride = SkewedStride(depth * unit);
    return phase;
  }

  float* ResultAt(const KernelArgs& args, const Phase& phase, const Point& point, int64_t column) const {
    return Output(args) + ((phase.ResultPixel(point) * columns_ + column) >> int{options_.narrow});
  }

  // A phase without taps has one empty block for each block of columns.
  template <typename Visit>
  void ForEachWeightBlock(const Phase& phase, Range all_columns, Visit visit) const {
    ForEachBlock(all_columns, phase.block_columns, [&](Range columns) {
      if (phase.taps.empty()) visit(Block{{}, {0, channels_}, columns});
      ForEachBlock({0, std::ssize(phase.taps)}, phase.block_taps, [&](Range taps) {
        ForEachBlock({0, channels_}, phase.block_channels,
                     [&](Range channels) { visit(Block{taps, channels, columns}); });
      });
    });
  }

  // Packed weights have the panels of all columns for one block of depth, then those for the next.
  Panels PackedPanels(float* packed, const Phase& phase, const Block& block) const {
    const int64_t depth_before = block.taps.begin * channels_ + block.channels.begin;
    return {packed + phase.first_packed + depth_before * RoundUp(columns_, code().lanes) +
                block.columns.begin * block.depth(),
            block.columns.size, block.depth() * code().gemm->panel_width};
  }

  void RunCell(const KernelArgs& args, const Phase& phase, int part, const Follow* follow) const {
    const Grid::Cell cell = phase.grid.CellOf(part);
    auto* weights = static_cast<float*>(args.inputs[1]);
    // Each block is multiplied once the next is known, so that it can fetch that one's weights.
    std::optional<Block> waiting;
    const auto multiply = [&](Lookahead& next, const Follow* then) {
      if (!waiting) return;
      const Panels panels = options_.packed
                                ? PackedPanels(weights, phase, *waiting)
                                : Panels{packed_.In(args, part), waiting->columns.size, phase.panel_stride};
      if (!options_.packed) PackWeights(weights, phase, *waiting, panels);
      PaceFor(next, code(), std::min(cell.rows.size, kFetchingRows), waiting->depth(), waiting->columns.size);
      MultiplyBlock(args, phase, part, cell.rows, *waiting, panels, next, {then, part, cell.rows, columns_});
    };
    ForEachWeightBlock(phase, cell.columns, [&](const Block& block) {
      Lookahead next = WeightsOf(weights, phase, block);
      multiply(next, nullptr);
      waiting = block;
    });
    Lookahead nothing;
    multiply(nothing, follow);
  }

  // The first of the block's weights for one of its taps.
  const void* MatrixOf(const void* weights, const Phase& phase, const Block& block, int64_t tap) const {
    const int64_t within = gradient_
                               ? block.columns.begin * channels_ + block.channels.begin
                               : block.channels.begin * columns_ + block.columns.begin / values_per_word();
    const int64_t before = phase.taps[block.taps.begin + tap].weight * channels_ * columns_ + within;
    return static_cast<const std::byte*>(weights) + before * SizeOf(options_.weights);
  }

  int64_t values_per_word() const { return options_.pairs ? 2 : 1; }

  Lookahead WeightsOf(float* weights, const Phase& phase, const Block& block) const {
    Lookahead ahead;
    if (options_.packed) {
      FetchAhead(ahead, PackedPanels(weights, phase, block).data, block.depth() * block.columns.size);
      return ahead;
    }
    for (int64_t tap = 0; tap < block.taps.size; ++tap) {
      const auto* matrix = static_cast<const float*>(MatrixOf(weights, phase, block, tap));
      const auto words = [&](int64_t values) {
        return CeilDiv(values * SizeOf(options_.weights), sizeof(float));
      };
      if (gradient_) {
        FetchAhead(ahead, matrix, words(block.channels.size), block.columns.size, words(channels_));
      } else {
        FetchAhead(ahead, matrix, words(block.columns.size / values_per_word()),
                   block.channels.size * values_per_word(), words(columns_ / values_per_word()));
      }
    }
    return ahead;
  }

  void PackWeights(const void* weights, const Phase& phase, const Block& block, const Panels& panels) const {
    for (int64_t tap = 0; tap < block.taps.size; ++tap) {
      const void* matrix = MatrixOf(weights, phase, block, tap);
      const Range rows{tap * block.channels.size, block.channels.size};
      if (gradient_) {
        loops_.pack_transposed(matrix, channels_, rows, panels);
      } else if (options_.pairs) {
        code().gemm->pack_pairs(matrix, columns_, 2 * rows.size, rows.begin, panels);
      } else {
        loops_.pack(matrix, columns_, rows, panels);
      }
    }
  }

  // Adds what a tile that begins at `point` reads through one tap, if its points are in one row.
  void FetchPixels(Lookahead& ahead, const Patches& patches, const float* images, const Point& point,
                   const Tap& tap, Range wanted) const {
    const auto [y, x, channels] = patches;
    const int64_t size = shape_.batch * y.pixels * x.pixels * channels;
    const int64_t row = point.image * y.pixels + y.origin + point.y * y.step;
    const int64_t first =
        (row * x.pixels + x.origin + point.x * x.step) * channels + tap.offset + wanted.begin;
    if (first >= 0 && first < size)
      FetchAhead(ahead, images + first, wanted.size, kTileRows, x.step * channels);
  }

  void MultiplyBlock(const KernelArgs& args, const Phase& phase, int part, Range rows, const Block& block,
                     const Panels& panels, Lookahead& next, Progress progress) const {
    const Patches& patches = phase.patches;
    const std::span<const Tap> taps = std::span(phase.taps).subspan(block.taps.begin, block.taps.size);
    const bool gathered = channels_ < kFewChannels && !taps.empty();
    float* spare = spare_.In(args, part);  // The gathered patches, or else the zeros that padding reads.
    const float** pointers = pointers_.In(args, part);
    std::array<float*, kTileRows> results{};
    TileProduct product{.a = pointers,
                        .segments = gathered ? 1 : block.taps.size,
                        .depth = gathered ? block.taps.size * channels_ : block.channels.size,
                        .b = panels,
                        .c = results.data(),
                        .accumulate = block.taps.begin > 0 || block.channels.begin > 0,
                        .pairs = options_.pairs,
                        .narrow = options_.narrow};
    const bool last = block.taps.begin + block.taps.size == std::ssize(phase.taps) &&
                      block.channels.begin + block.channels.size == channels_;
    if (!taps.empty()) std::fill_n(spare, product.depth, 0.0F);
    Lookahead pixels;
    Point point(patches, rows.begin);
    ForEachBlock(rows, gathered ? kGatheredRows : rows.size, [&](Range some) {
      if (gathered)
        code().gemm->gather(patches, Input(args, 0), some, {block.taps.begin * channels_, product.depth},
                            spare, product.depth);
      ForEachTile({0, some.size}, [&](Range tile) {
        for (int64_t i = 0; i < tile.size; ++i, point.Advance(patches)) {
          results[i] = ResultAt(args, phase, point, block.columns.begin);
          if (gathered) {
            pointers[i] = spare + (tile.begin + i) * product.depth;
          } else {
            FindTaps(patches, Input(args, 0) + block.channels.begin, point, taps, spare, pointers + i,
                     kTileRows);
          }
        }
        product.rows = static_cast<int>(tile.size);
        // The first block adds the residual, before anything is written over it.
        if (!product.accumulate)
          product.epilogue = EpilogueAt(args, false, block.columns.begin, results[0] - Output(args));
        product.epilogue.relu = options_.relu && last;
        const bool late = rows.begin + rows.size - some.begin - tile.begin <= kFetchingRows;
        product.ahead = late && next.first < next.count ? &next : &pixels;
        pixels.first = pixels.count = 0;
        if (product.ahead == &pixels && !gathered && !taps.empty())
          FetchPixels(pixels, patches, Input(args, 0), point, taps[0], block.channels);
        if (pixels.pace == 0 && pixels.count > 0)
          PaceFor(pixels, code(), kTileRows, product.segments * product.depth, panels.width);
        code().gemm->multiply(product);
        progress.Reach(some.begin + tile.begin + tile.size);
      });
    });
  }

  ConvShape shape_;
  bool gradient_;
  ConvOptions options_;
  const WeightLoops& loops_;
  int64_t channels_;  // Of the images that are read, in words.
  int64_t columns_;   // The result's channels.
  std::vector<Phase> phases_;
  int parts_ = 1;
  int64_t packed_floats_ = 0;
  Scratch<float> packed_;
  Scratch<float> spare_;
  Scratch<const float*> pointers_;
};

}  // namespace

bool MultipliesPairs(const ConvShape& shape, ConvPass pass, const ConvOptions& options,
                     const Context& context) {
  const auto& [y, x, channels] = shape.input;
  if (!context.code->gemm->multiplies_pairs() || shape.groups > 1 || channels % 2 != 0 ||
      shape.out_channels % 2 != 0)
    return false;
  if (pass == ConvPass::kGradWeight) return !options.narrow && !options.transposed_dy;
  const int64_t depth = y.taps * x.taps * (pass == ConvPass::kForward ? channels : shape.out_channels) / 2;
  return !options.narrow || depth <= kNarrowDepth;
}

std::unique_ptr<PackingKernel> MakeDirectConv(const ConvShape& shape, ConvPass pass,
                                              const ConvOptions& options, const Context& context) {
  return std::make_unique<DirectConv>(shape, pass == ConvPass::kGradInput, options, context);
}

}  // namespace sluice::cpu
