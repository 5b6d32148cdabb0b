#include <array>
#include <limits>
#include <type_traits>

#include "kernels/cpu/kernel.h"
#include "kernels/cpu/runs.h"

namespace sluice::cpu {
namespace {

template <typename T>
struct Sum {
  using Element = T;
  using Total = std::conditional_t<std::is_floating_point_v<T>, double, uint64_t>;  // Integers wrap.
  static constexpr Total kEmpty = 0;
  static Total Combine(Total a, Total b) { return a + b; }
};

template <typename T>
struct Max {
  using Element = T;
  using Total = T;
  static constexpr T kEmpty =
      std::is_floating_point_v<T> ? -std::numeric_limits<T>::infinity() : std::numeric_limits<T>::lowest();
  static T Combine(T a, T b) { return a > b || a != a ? a : b; }
};

// The input's loops fall into those that the output keeps and those that it reduces. Whichever has the
// innermost is the one that runs in vectors.
template <typename Op>
class ReduceKernel final : public CpuKernel {
 public:
  ReduceKernel(const KernelSpec& spec, const Context& context)
      : CpuKernel(context),
        outputs_(spec.outputs[0].size()),
        parts_(context.PartsFor(spec.inputs[0].size())) {
    const TensorType& input = spec.inputs[0];
    TensorType reduced = input;
    for (size_t axis = 0; axis < input.shape.size(); ++axis) {
      if (input.shape[axis] == spec.outputs[0].shape[axis]) reduced.shape[axis] = 1;
    }
    kept_ = CollapseLoops(spec.outputs[0], {input.strides()});
    reduced_ = CollapseLoops(reduced, {input.strides()});
    terms_ = reduced.size();
    // With few outputs, the threads divide each one's terms instead.
    divide_terms_ = parts_ > 1 && outputs_ <= kChunk * parts_ && terms_ > outputs_;
    if (divide_terms_) partials_ = Reserve<Total>(outputs_, parts_);
  }

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    const T* x = Input<T>(args, 0);
    T* out = Output<T>(args);
    context().Parallel(parts_, [&](int part) {
      if (divide_terms_) {
        Reduce(x, {0, outputs_}, ShareOf(terms_, parts_, part), partials_.In(args, part));
      } else {
        Reduce(x, ShareOf(outputs_, parts_, part), {0, terms_}, out);
      }
    });
    for (int64_t i = 0; divide_terms_ && i < outputs_; ++i) {
      Total total = Op::kEmpty;
      for (int part = 0; part < parts_; ++part) total = Op::Combine(total, partials_.In(args, part)[i]);
      out[i] = static_cast<T>(total);
    }
    return absl::OkStatus();
  }

 private:
  using T = Op::Element;
  using Total = Op::Total;
  static constexpr int64_t kChunk = 512;
  static constexpr int64_t kLanes = 16;

  static void Accumulate(const T* x, int64_t count, Total* totals) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) totals[i] = Op::Combine(totals[i], static_cast<Total>(x[i]));
  }

  // One output, whose terms lie side by side.
  Total ReduceAlong(const T* x, Range terms) const {
    std::array<Total, kLanes> lanes;
    lanes.fill(Op::kEmpty);
    ForEachRun(reduced_.sizes, reduced_.strides[0], terms, [&](int64_t, int64_t offset, int64_t length) {
      int64_t i = 0;
      for (; i + kLanes <= length; i += kLanes) Accumulate(x + offset + i, kLanes, lanes.data());
      Accumulate(x + offset + i, length - i, lanes.data());
    });
    Total total = Op::kEmpty;
    for (const Total lane : lanes) total = Op::Combine(total, lane);
    return total;
  }

  // Up to kChunk outputs that lie side by side in the input.
  template <typename Result>
  void ReduceAcross(const T* x, int64_t count, Range terms, Result* out) const {
    std::array<Total, kChunk> totals;
    std::fill_n(totals.begin(), count, Op::kEmpty);
    const int64_t stride = reduced_.strides[0].back();
    ForEachRun(reduced_.sizes, reduced_.strides[0], terms, [&](int64_t, int64_t offset, int64_t length) {
      for (int64_t i = 0; i < length; ++i) Accumulate(x + offset + i * stride, count, totals.data());
    });
    for (int64_t i = 0; i < count; ++i) out[i] = static_cast<Result>(totals[i]);
  }

  template <typename Result>
  void Reduce(const T* x, Range outputs, Range terms, Result* out) const {
    const int64_t stride = kept_.strides[0].back();
    ForEachRun(kept_.sizes, kept_.strides[0], outputs, [&](int64_t position, int64_t offset, int64_t length) {
      Result* run = out + outputs.begin + position;
      if (stride == 1) {
        for (int64_t i = 0; i < length; i += kChunk) {
          ReduceAcross(x + offset + i, std::min(kChunk, length - i), terms, run + i);
        }
      } else {
        for (int64_t i = 0; i < length; ++i)
          run[i] = static_cast<Result>(ReduceAlong(x + offset + i * stride, terms));
      }
    });
  }

  int64_t outputs_;
  int parts_;
  int64_t terms_ = 0;
  LoopNest kept_;
  LoopNest reduced_;
  bool divide_terms_ = false;
  Scratch<Total> partials_;
};

template <template <typename> class Op>
std::unique_ptr<CpuKernel> MakeReduce(const KernelSpec& spec, const Context& context) {
  if (spec.inputs[0].dtype == DType::kF32) return std::make_unique<ReduceKernel<Op<float>>>(spec, context);
  return std::make_unique<ReduceKernel<Op<int64_t>>>(spec, context);
}

}  // namespace

std::unique_ptr<CpuKernel> MakeReduceSum(const KernelSpec& spec, const Context& context) {
  return MakeReduce<Sum>(spec, context);
}
std::unique_ptr<CpuKernel> MakeReduceMax(const KernelSpec& spec, const Context& context) {
  return MakeReduce<Max>(spec, context);
}

}  // namespace sluice::cpu
