// grid_sample and its gradients, a block of one sample's channels at a time: stage the image, visit the
// points in chunks, and unstage the image's gradient.
#include "kernels/shared/grid_sample.h"

#include <cstring>

#include "core/ops/ops.h"
#include "kernels/cpu/ops/grid_sample_staging.h"
#include "kernels/cpu/runtime/kernel.h"
#include "kernels/cpu/vector/sampling_loops.h"

namespace sluice::cpu {
namespace {

// Each thread that shares a sample adds to its own copy of the image's gradient, and summing more copies
// than this would cost what they gain.
constexpr int kMaxGradientCopies = 8;

int BlockWidthFor(int64_t channels) { return channels == 1 ? 1 : channels <= 8 ? 4 : kMaxBlockWidth; }

class GridSampleKernel final : public CpuKernel {
 public:
  GridSampleKernel(const KernelSpec& spec, const Context& context)
      : CpuKernel(context),
        geometry_(GridGeometryOf(spec)),
        gradient_(spec.op == &ops::kGridSampleGrad),
        input_grad_(gradient_ && spec.attrs.As<ops::GridSampleAttrs>().input_grad),
        grid_grad_(gradient_ && spec.attrs.As<ops::GridSampleAttrs>().grid_grad),
        width_(BlockWidthFor(geometry_.channels)),
        // With no channels, one empty block gives the grid its gradient of zeros.
        blocks_(std::max<int64_t>(CeilDiv(geometry_.channels, width_), 1)) {
    const GridGeometry& g = geometry_;
    const int64_t taps = TapCount(g.axis_taps, g.rank);
    sparse_ = 2 * taps * g.points < g.pixels;
    stages_image_ = !sparse_ && (!gradient_ || grid_grad_);

    const int64_t block_work = taps * g.points * width_ + (input_grad_ ? g.pixels : 0);
    parts_ = context.PartsFor(g.samples * blocks_ * block_work);
    team_ = std::min(context.PartsFor(block_work), input_grad_ ? kMaxGradientCopies : parts_);
    const int64_t left_over = g.samples % parts_;
    shared_samples_ = 2 * left_over <= team_ ? left_over : 0;

    const int64_t owners = std::clamp<int64_t>(g.samples - shared_samples_, 1, parts_);
    const int64_t image_floats = (g.pixels + kSparePixels) * width_;
    if (stages_image_) image_ = Reserve<float>(image_floats, owners);
    if (sparse_) listed_ = Reserve<float>(taps * kChunkPoints * width_, parts_);
    if (input_grad_) image_grad_ = Reserve<float>(image_floats, std::max<int64_t>(owners, team_));
    if (grid_grad_ && blocks_ > 1) grid_sums_ = Reserve<float>(g.rank * g.points, owners);
  }

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    const int64_t owned = geometry_.samples - shared_samples_;
    if (owned > 0) {
      context().Parallel(parts_, [&](int part) {
        const Range samples = ShareOf(owned, parts_, part);
        for (int64_t i = 0; i < samples.size; ++i) RunSample(args, samples.begin + i, part, 1);
      });
    }
    for (int64_t sample = owned; sample < geometry_.samples; ++sample) RunSample(args, sample, 0, team_);
    return absl::OkStatus();
  }

 private:
  // A block of channels, for a team whose scratch memory is that of the parts from `owner` on.
  struct Task {
    const KernelArgs& args;
    int64_t sample;
    Range channels;
    int owner;
    int team;
  };

  ChannelBlock BlockOf(const Planes& planes, const Task& task) const {
    return {planes, task.sample, task.channels, width_};
  }

  void RunSample(const KernelArgs& args, int64_t sample, int owner, int team) const {
    for (int64_t block = 0; block < blocks_; ++block) {
      const int64_t first = block * width_;
      const Task task{
          args, sample, {first, std::min<int64_t>(width_, geometry_.channels - first)}, owner, team};
      if (stages_image_) context().Parallel(team, [&](int member) { StageImage(task, member); });
      context().Parallel(team, [&](int member) { VisitPoints(task, member); });
      if (input_grad_) context().Parallel(team, [&](int member) { UnstageGradient(task, member); });
    }
  }

  void StageImage(const Task& task, int member) const {
    float* image = image_.In(task.args, task.owner);
    const Range pixels = ShareOf(geometry_.pixels, task.team, member);
    Stage(BlockOf(geometry_.x, task), task.args.inputs[gradient_ ? 1 : 0], pixels,
          image + pixels.begin * width_);
    if (member == 0) std::fill_n(image + geometry_.pixels * width_, kSparePixels * width_, 0.0F);
  }

  void UnstageGradient(const Task& task, int member) const {
    constexpr int64_t kTile = 256;
    const Range pixels = ShareOf(geometry_.pixels, task.team, member);
    for (int64_t done = 0; done < pixels.size; done += kTile) {
      const Range tile{pixels.begin + done, std::min(kTile, pixels.size - done)};
      float* sums = image_grad_.In(task.args, task.owner) + tile.begin * width_;
      for (int copy = 1; copy < task.team; ++copy) {
        const float* terms = image_grad_.In(task.args, task.owner + copy) + tile.begin * width_;
#pragma omp simd
        for (int64_t i = 0; i < tile.size * width_; ++i) sums[i] += terms[i];
      }
      Unstage(BlockOf(geometry_.x, task), sums, tile, task.args.outputs[0]);
    }
  }

  void VisitPoints(const Task& task, int member) const {
    const SamplingLoops& all = *code().sampling;
    const ChannelLoops& loops = width_ == 1 ? all.one : width_ == 4 ? all.four : all.sixteen;
    const PointLoops point_loops = all.for_points(geometry_);
    const KernelArgs& args = task.args;
    float* image_grad = input_grad_ ? image_grad_.In(args, task.owner + member) : nullptr;
    if (input_grad_) std::memset(image_grad, 0, (geometry_.pixels + kSparePixels) * width_ * sizeof(float));

    PointChunk chunk;
    alignas(kCacheLine) float values[kChunkPoints * kMaxBlockWidth];
    const Range share = ShareOf(geometry_.points, task.team, member);
    for (int64_t done = 0; done < share.size; done += kChunkPoints) {
      const Range points{share.begin + done, std::min<int64_t>(kChunkPoints, share.size - done)};
      chunk.count = static_cast<int>(points.size);
      StageCoordinates(geometry_, task.sample, args.inputs.back(), points.begin, chunk);
      point_loops.locate(geometry_, chunk);
      if (!gradient_) {
        loops.blend(chunk, ImageFor(task, member, chunk), values);
        Unstage(BlockOf(geometry_.y, task), values, points, args.outputs[0]);
        continue;
      }
      Stage(BlockOf(geometry_.y, task), args.inputs[0], points, values);
      std::fill(values + points.size * width_, values + PaddedCount(chunk) * width_, 0.0F);
      if (input_grad_) loops.scatter(chunk, values, image_grad);
      if (grid_grad_) {
        loops.correlate(ImageFor(task, member, chunk), values, chunk);
        point_loops.differentiate(chunk);
        StoreGridGradient(task, points, chunk);
      }
    }
  }

  // The staged image that the chunk's taps read. For a sparse grid that is just those taps, renumbered.
  const float* ImageFor(const Task& task, int member, PointChunk& chunk) const {
    if (!sparse_) return image_.In(task.args, task.owner);
    float* listed = listed_.In(task.args, task.owner + member);
    const int count = PaddedCount(chunk);
    for (int tap = 0; tap < chunk.taps; ++tap) {
      StageListed(BlockOf(geometry_.x, task), task.args.inputs[gradient_ ? 1 : 0], chunk.pixel[tap], count,
                  geometry_.pixels, listed + tap * count * width_);
      for (int i = 0; i < count; ++i) chunk.pixel[tap][i] = tap * count + i;
    }
    return listed;
  }

  // It is a sum over the blocks, which stays in f32 until the last.
  void StoreGridGradient(const Task& task, Range points, PointChunk& chunk) const {
    const bool last = task.channels.begin + width_ >= geometry_.channels;
    for (int axis = 0; blocks_ > 1 && axis < geometry_.rank; ++axis) {
      float* gradient = chunk.gradient[axis];
      float* sums = grid_sums_.In(task.args, task.owner) + axis * geometry_.points + points.begin;
      if (task.channels.begin > 0) {
#pragma omp simd
        for (int64_t i = 0; i < points.size; ++i) gradient[i] += sums[i];
      }
      if (!last) std::copy_n(gradient, points.size, sums);
    }
    if (last) UnstageGridGradient(geometry_, task.sample, chunk, points.begin, task.args.outputs.back());
  }

  GridGeometry geometry_;
  bool gradient_;
  bool input_grad_;
  bool grid_grad_;
  int width_;
  int64_t blocks_;
  bool sparse_ = false;  // The grid reads so little of the image that staging all of it would not pay.
  bool stages_image_ = false;
  // Each part takes whole samples. A few that are left over are shared by a team, one after another.
  int parts_ = 1;
  int team_ = 1;
  int64_t shared_samples_ = 0;
  Scratch<float> image_, listed_, image_grad_, grid_sums_;
};

const KernelEntry kGridSampleEntry(ops::kGridSample, Make<GridSampleKernel>);
const KernelEntry kGridSampleGradEntry(ops::kGridSampleGrad, Make<GridSampleKernel>);

}  // namespace

}  // namespace sluice::cpu
