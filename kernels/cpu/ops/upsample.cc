// Nearest upsampling and its gradient, a line of the smaller image at a time. Memory bounds both, so the
// baseline's vectors are wide enough.
#include <emmintrin.h>

#include <cstring>
#include <vector>

#include "core/ops/ops.h"
#include "kernels/cpu/runtime/kernel.h"
#include "kernels/cpu/vector/quad_loops.h"
#include "kernels/shared/float_format.h"
#include "kernels/shared/nearest.h"
#include "kernels/shared/unroll.h"

namespace sluice::cpu {
namespace {

// A result this large leaves the caches before it is read again, so it may as well pass them by.
constexpr int64_t kStreamedBytes = int64_t{8} << 20;

constexpr int64_t kPrefetchBytes = 2048;

// Element i of the result is the first target of source i, and one more ends the last.
std::vector<int64_t> FirstTargets(const NearestAxis& axis) {
  std::vector<int64_t> firsts(axis.sources + 1);
  for (int64_t source = 0; source <= axis.sources; ++source) firsts[source] = FirstTargetFrom(axis, source);
  return firsts;
}

// A pixel's channels move in whole vectors. The last may run into the pixels after it, which are written
// later; so only the last few pixels of a line need exact lengths.
template <typename T>
class UpsampleKernel final : public CpuKernel {
 public:
  UpsampleKernel(const KernelSpec& spec, const Context& context)
      : CpuKernel(context),
        gradient_(spec.op == &ops::kUpsampleGrad),
        geometry_(NearestGeometryOf(spec, gradient_)),
        source_line_(geometry_.x.sources * geometry_.depth),
        target_line_(geometry_.x.targets * geometry_.depth),
        streams_(!gradient_ && geometry_.doubles() && geometry_.depth % kVector == 0 &&
                 spec.outputs[0].bytes() >= kStreamedBytes),
        parts_(context.PartsFor(spec.inputs[0].size() + spec.outputs[0].size())) {}

  absl::Status Prepare() override {
    first_y_ = FirstTargets(geometry_.y);
    first_x_ = FirstTargets(geometry_.x);
    const int64_t depth = geometry_.depth;
    const int64_t overrun = RoundUp(depth, gradient_ ? 4 : kVector) - depth;
    while (depth > 1 && roomy_ < geometry_.x.sources && (roomy_ + 1) * depth + overrun <= source_line_ &&
           first_x_[roomy_ + 1] * depth + overrun <= target_line_) {
      ++roomy_;
    }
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
          Gather(Input<T>(args, 0) + target, count, Output<T>(args) + line * source_line_);
        } else if (count > 0) {
          Spread(Input<Bits>(args, 0) + line * source_line_, count, Output<Bits>(args) + target);
        }
        if (++y < axis.sources) continue;
        y = 0;
        ++plane;
      }
      if (streams_) _mm_sfence();
    });
    return absl::OkStatus();
  }

 private:
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, float>;
  static constexpr int64_t kVector = sizeof(Quad) / sizeof(T);

  // One line into `count` equal ones.
  void Spread(const Bits* source, int64_t count, Bits* target) const {
    if (geometry_.doubles()) return SpreadTwice(source, target, target + target_line_);
    const int64_t depth = geometry_.depth;
    for (int64_t x = 0; x < geometry_.x.sources; ++x) {
      for (int64_t to = first_x_[x], end = first_x_[x + 1]; to < end; ++to) {
        if (depth == 1) {
          target[to] = source[x];
        } else {
          CopyPixel(source + x * depth, depth, x < roomy_, target + to * depth);
        }
      }
    }
    for (int64_t copy = 1; copy < count; ++copy)
      std::memcpy(target + copy * target_line_, target, target_line_ * sizeof(T));
  }

  void SpreadTwice(const Bits* source, Bits* top, Bits* below) const {
    const int64_t width = geometry_.x.sources;
    const int64_t depth = geometry_.depth;
    if (depth == 1) {
#pragma omp simd
      for (int64_t x = 0; x < width; ++x)
        top[2 * x] = top[2 * x + 1] = below[2 * x] = below[2 * x + 1] = source[x];
      return;
    }
    if (streams_) {
      for (Bits* line : {top, below}) StreamTwice(source, line);
      return;
    }
    for (int64_t x = 0, roomy = roomy_; x < width; ++x) {
      const int64_t left = 2 * x * depth;
      SLUICE_UNROLL
      for (Bits* to : {top + left, top + left + depth, below + left, below + left + depth})
        CopyPixel(source + x * depth, depth, x < roomy, to);
    }
  }

  void StreamTwice(const Bits* source, Bits* line) const {
    const int64_t vectors = geometry_.depth / kVector;
    auto* to = reinterpret_cast<__m128i*>(line);
    for (int64_t x = 0, width = geometry_.x.targets; x < width; ++x, to += vectors) {
      const auto* from = reinterpret_cast<const __m128i*>(source) + x / 2 * vectors;
#pragma GCC unroll 4
      for (int64_t i = 0; i < vectors; ++i) _mm_stream_si128(to + i, from[i]);
    }
  }

  static SLUICE_PORTABLE void CopyPixel(const Bits* from, int64_t depth, bool roomy, Bits* to) {
    if (roomy && depth <= kVector) {
      std::memcpy(to, from, sizeof(Quad));
    } else if (roomy && depth <= 8 * kVector) {
      for (int64_t c = 0; c < depth; c += kVector) std::memcpy(to + c, from + c, sizeof(Quad));
    } else {
      std::memcpy(to, from, depth * sizeof(T));
    }
  }

  // The sum of `count` lines, which may be none, into one.
  void Gather(const T* target, int64_t count, T* source) const {
    const int64_t depth = geometry_.depth;
    const int64_t line = target_line_;
    const int64_t first = geometry_.doubles() ? GatherTwice(target, target + line, source) : 0;
    for (int64_t x = first; x < geometry_.x.sources; ++x) {
      const auto sum = [&](int64_t channel, auto load) {
        decltype(load(target)) total{};
        for (int64_t row = 0; row < count; ++row) {
          for (int64_t column = first_x_[x]; column < first_x_[x + 1]; ++column)
            total += load(target + row * line + column * depth + channel);
        }
        return total;
      };
      if (x < roomy_) {
        for (int64_t c = 0; c < depth; c += 4)
          StoreQuad(sum(c, [](const T* from) { return LoadQuad(from); }), source + x * depth + c);
      } else {
        for (int64_t c = 0; c < depth; ++c)
          source[x * depth + c] = Narrow<T>(sum(c, [](const T* from) { return Widen(*from); }));
      }
    }
  }

  // Returns the pixels that it has done.
  int64_t GatherTwice(const T* top, const T* below, T* source) const {
    const int64_t depth = geometry_.depth;
    const int64_t width = depth == 1 ? geometry_.x.sources : roomy_;
    if (depth == 1) {
#pragma omp simd
      for (int64_t x = 0; x < width; ++x) {
        source[x] = Narrow<T>(Widen(top[2 * x]) + Widen(top[2 * x + 1]) + Widen(below[2 * x]) +
                              Widen(below[2 * x + 1]));
      }
      return width;
    }
    for (int64_t x = 0; x < width; ++x, source += depth, top += 2 * depth, below += 2 * depth) {
      for (int64_t c = 0; c < depth; c += 4) {
        // With many channels the reads jump about, which the hardware does not foresee.
        if (c % 8 == 0) {
          for (const T* line : {top, below})
            __builtin_prefetch(reinterpret_cast<const char*>(line + 2 * c) + kPrefetchBytes);
        }
        StoreQuad(
            LoadQuad(top + c) + LoadQuad(top + depth + c) + LoadQuad(below + c) + LoadQuad(below + depth + c),
            source + c);
      }
    }
    return width;
  }

  bool gradient_;
  NearestGeometry geometry_;
  int64_t source_line_;
  int64_t target_line_;
  bool streams_;
  int parts_;
  int64_t roomy_ = 0;  // The source pixels whose vectors, and those of their targets, end within the line.
  std::vector<int64_t> first_y_;
  std::vector<int64_t> first_x_;
};

std::unique_ptr<CpuKernel> MakeUpsampling(const KernelSpec& spec, const Context& context) {
  return WithElement(FormatOf(spec.inputs[0].dtype), [&]<typename T>(T) -> std::unique_ptr<CpuKernel> {
    return std::make_unique<UpsampleKernel<T>>(spec, context);
  });
}

const KernelEntry kUpsampleEntry(ops::kUpsample, MakeUpsampling);
const KernelEntry kUpsampleGradEntry(ops::kUpsampleGrad, MakeUpsampling);

}  // namespace

}  // namespace sluice::cpu
