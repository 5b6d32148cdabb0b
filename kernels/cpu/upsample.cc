// Nearest upsampling and its gradient, a line of the smaller image at a time. Memory bounds both, so the
// baseline's vectors are wide enough.
#include <cstring>
#include <vector>

#include "kernels/cpu/kernel.h"
#include "kernels/nearest.h"

namespace sluice::cpu {
namespace {

// Element i of the result is the first target of source i, and one more ends the last.
std::vector<int64_t> FirstTargets(const NearestAxis& axis) {
  std::vector<int64_t> firsts(axis.sources + 1);
  for (int64_t source = 0; source <= axis.sources; ++source) firsts[source] = FirstTargetFrom(axis, source);
  return firsts;
}

class UpsampleKernel final : public CpuKernel {
 public:
  UpsampleKernel(const KernelSpec& spec, const Context& context, bool gradient)
      : CpuKernel(context),
        gradient_(gradient),
        geometry_(NearestGeometryOf(spec, gradient)),
        source_line_(geometry_.x.sources * geometry_.depth),
        target_line_(geometry_.x.targets * geometry_.depth),
        parts_(context.PartsFor(spec.inputs[0].size() + spec.outputs[0].size())) {}

  absl::Status Prepare() override {
    first_y_ = FirstTargets(geometry_.y);
    first_x_ = FirstTargets(geometry_.x);
    return absl::OkStatus();
  }

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    const NearestAxis& axis = geometry_.y;
    context().Parallel(parts_, [&](int part) {
      const Range lines = ShareOf(geometry_.planes * axis.sources, parts_, part);
      int64_t plane = lines.begin / axis.sources;
      int64_t y = lines.begin % axis.sources;
      for (int64_t line = lines.begin; line < lines.begin + lines.size; ++line) {
        const int64_t target = (plane * axis.targets + first_y_[y]) * target_line_;
        const int64_t count = first_y_[y + 1] - first_y_[y];
        if (gradient_) {
          Gather(Input(args, 0) + target, count, Output(args) + line * source_line_);
        } else if (count > 0) {
          Spread(Input(args, 0) + line * source_line_, count, Output(args) + target);
        }
        if (++y < axis.sources) continue;
        y = 0;
        ++plane;
      }
    });
    return absl::OkStatus();
  }

 private:
  bool DoublesScalars() const { return geometry_.depth == 1 && geometry_.doubles(); }

  // One line into `count` equal ones.
  void Spread(const float* source, int64_t count, float* target) const {
    const int64_t width = geometry_.x.sources;
    const int64_t depth = geometry_.depth;
    if (DoublesScalars()) {
      float* below = target + target_line_;
#pragma omp simd
      for (int64_t x = 0; x < width; ++x)
        target[2 * x] = target[2 * x + 1] = below[2 * x] = below[2 * x + 1] = source[x];
      return;
    }
    for (int64_t x = 0; x < width; ++x) {
      for (int64_t to = first_x_[x]; to < first_x_[x + 1]; ++to) {
        if (depth == 1)
          target[to] = source[x];
        else
          std::memcpy(target + to * depth, source + x * depth, depth * sizeof(float));
      }
    }
    for (int64_t copy = 1; copy < count; ++copy)
      std::memcpy(target + copy * target_line_, target, target_line_ * sizeof(float));
  }

  // The sum of `count` lines, which may be none, into one.
  void Gather(const float* target, int64_t count, float* source) const {
    const int64_t width = geometry_.x.sources;
    const int64_t depth = geometry_.depth;
    if (geometry_.doubles()) {
      const float* below = target + target_line_;
      if (depth == 1) {
#pragma omp simd
        for (int64_t x = 0; x < width; ++x)
          source[x] = target[2 * x] + target[2 * x + 1] + below[2 * x] + below[2 * x + 1];
        return;
      }
      for (int64_t x = 0; x < width; ++x, source += depth, target += 2 * depth, below += 2 * depth) {
#pragma omp simd
        for (int64_t c = 0; c < depth; ++c)
          source[c] = target[c] + target[depth + c] + below[c] + below[depth + c];
      }
      return;
    }
    std::memset(source, 0, source_line_ * sizeof(float));
    for (int64_t line = 0; line < count; ++line, target += target_line_) {
      for (int64_t x = 0; x < width; ++x) {
        for (int64_t from = first_x_[x]; from < first_x_[x + 1]; ++from) {
#pragma omp simd
          for (int64_t c = 0; c < depth; ++c) source[x * depth + c] += target[from * depth + c];
        }
      }
    }
  }

  bool gradient_;
  NearestGeometry geometry_;
  int64_t source_line_;
  int64_t target_line_;
  int parts_;
  std::vector<int64_t> first_y_;
  std::vector<int64_t> first_x_;
};

}  // namespace

std::unique_ptr<CpuKernel> MakeUpsample(const KernelSpec& spec, const Context& context) {
  return std::make_unique<UpsampleKernel>(spec, context, false);
}
std::unique_ptr<CpuKernel> MakeUpsampleGrad(const KernelSpec& spec, const Context& context) {
  return std::make_unique<UpsampleKernel>(spec, context, true);
}

}  // namespace sluice::cpu
