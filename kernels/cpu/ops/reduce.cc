#include <array>
#include <limits>
#include <type_traits>

#include "core/ops/ops.h"
#include "kernels/cpu/ops/runs.h"
#include "kernels/cpu/runtime/kernel.h"
#include "kernels/shared/indexing_math.h"

namespace sluice::cpu {
namespace {

// The input's loops fall into those that the output keeps and those that it reduces. Whichever has the
// innermost is the one that runs in vectors.
template <Update kHow, typename T, typename Total>
class ReduceKernel final : public CpuKernel {
 public:
  ReduceKernel(const KernelSpec& spec, const Context& context, const ReduceLoops<T, Total>& loops)
      : CpuKernel(context),
        loops_(loops),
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
      Total total = kEmpty;
      for (int part = 0; part < parts_; ++part) total = Updated(kHow, total, partials_.In(args, part)[i]);
      out[i] = static_cast<T>(total);
    }
    return absl::OkStatus();
  }

 private:
  static constexpr int64_t kChunk = 512;
  // The sum or the maximum of nothing.
  static constexpr Total kEmpty = kHow == Update::kAdd          ? 0
                                  : std::is_floating_point_v<T> ? -std::numeric_limits<Total>::infinity()
                                                                : std::numeric_limits<Total>::lowest();

  // Up to kChunk outputs, whose first terms are `stride` apart.
  template <typename Result>
  void ReduceChunk(const T* x, int64_t count, int64_t stride, Range terms, Result* out) const {
    std::array<Total, kChunk> totals;
    std::fill_n(totals.begin(), count, kEmpty);
    const Strides& strides = reduced_.strides[0];
    if (stride == 1) {
      ForEachRun(reduced_.sizes, strides, terms, [&](int64_t, int64_t offset, int64_t length) {
        loops_.columns({length, count, strides.back(), 1}, x + offset, totals.data());
      });
    } else {
      ForEachBlock(reduced_.sizes, strides, terms, [&](int64_t, int64_t offset, const Block& block) {
        for (int64_t i = 0; i < count; ++i) totals[i] = loops_.all(block, x + offset + i * stride, totals[i]);
      });
    }
    for (int64_t i = 0; i < count; ++i) out[i] = static_cast<Result>(totals[i]);
  }

  template <typename Result>
  void Reduce(const T* x, Range outputs, Range terms, Result* out) const {
    const int64_t stride = kept_.strides[0].back();
    ForEachRun(kept_.sizes, kept_.strides[0], outputs, [&](int64_t position, int64_t offset, int64_t length) {
      for (int64_t i = 0; i < length; i += kChunk) {
        ReduceChunk(x + offset + i * stride, std::min(kChunk, length - i), stride, terms,
                    out + outputs.begin + position + i);
      }
    });
  }

  ReduceLoops<T, Total> loops_;
  int64_t outputs_;
  int parts_;
  int64_t terms_ = 0;
  LoopNest kept_;
  LoopNest reduced_;
  bool divide_terms_ = false;
  Scratch<Total> partials_;
};

template <Update kHow, typename T, typename Total>
std::unique_ptr<CpuKernel> MakeReduce(const KernelSpec& spec, const Context& context,
                                      const ReduceLoops<T, Total>& loops) {
  return std::make_unique<ReduceKernel<kHow, T, Total>>(spec, context, loops);
}

std::unique_ptr<CpuKernel> MakeReduceSum(const KernelSpec& spec, const Context& context) {
  const BlockLoops& loops = *context.code->elements->blocks;
  if (spec.inputs[0].dtype == DType::kF32) return MakeReduce<Update::kAdd>(spec, context, loops.sum_floats);
  return MakeReduce<Update::kAdd>(spec, context, loops.sum_integers);
}

std::unique_ptr<CpuKernel> MakeReduceMax(const KernelSpec& spec, const Context& context) {
  const BlockLoops& loops = *context.code->elements->blocks;
  if (spec.inputs[0].dtype == DType::kF32) return MakeReduce<Update::kMax>(spec, context, loops.max_floats);
  return MakeReduce<Update::kMax>(spec, context, loops.max_integers);
}

const KernelEntry kReduceSumEntry(ops::kReduceSum, MakeReduceSum);
const KernelEntry kReduceMaxEntry(ops::kReduceMax, MakeReduceMax);

}  // namespace

}  // namespace sluice::cpu
