#include <array>
#include <limits>
#include <type_traits>

#include "core/ops/ops.h"
#include "kernels/cpu/ops/runs.h"
#include "kernels/cpu/runtime/kernel.h"
#include "kernels/cpu/runtime/streaming.h"
#include "kernels/shared/indexing_math.h"

namespace sluice::cpu {
namespace {

// The sum or the maximum of nothing.
template <typename Total>
constexpr Total Empty(Update how) {
  if (how == Update::kAdd) return 0;
  return std::is_floating_point_v<Total> ? -std::numeric_limits<Total>::infinity()
                                         : std::numeric_limits<Total>::lowest();
}

// For few outputs. Each thread has totals for them all, and reads its share of the input from end to end.
template <Update kHow, typename T, typename Total>
class FewTotalsKernel final : public StreamingKernel {
 public:
  FewTotalsKernel(const KernelSpec& spec, const Context& context, const ReduceLoops<T, Total>& loops)
      : StreamingKernel(spec.inputs[0].size(), context),
        loops_(loops),
        nest_(BroadcastLoops(spec.inputs[0], spec.outputs)),
        outputs_(spec.outputs[0].size()),
        totals_(Reserve<Total>(outputs_, parts())) {}

  void BeginPart(const KernelArgs& args, int part) const override {
    std::fill_n(totals_.In(args, part), outputs_, Empty<Total>(kHow));
  }

  void Run(const KernelArgs& args, int part, Range piece) const override {
    ForEachBlock(
        nest_.sizes, nest_.strides[0], piece, [&](int64_t position, int64_t offset, const Block& block) {
          const T* x = Input<T>(args, 0) + piece.begin + position;
          Total* totals = totals_.In(args, part) + offset;
          // Neighbouring loops are never both kept or both reduced.
          if (block.column_stride != 0)
            return loops_.columns({block.rows, block.columns, block.columns, 1}, x, totals);
          for (int64_t row = 0; row < block.rows; ++row, x += block.columns, totals += block.row_stride)
            *totals = loops_.all({1, block.columns, 0, 1}, x, *totals);
        });
  }

  void End(const KernelArgs& args) const override {
    Total* totals = totals_.In(args);
    for (int part = 1; part < parts(); ++part) {
      const Total* others = totals_.In(args, part);
      for (int64_t i = 0; i < outputs_; ++i) totals[i] = Updated(kHow, totals[i], others[i]);
    }
    std::transform(totals, totals + outputs_, Output<T>(args),
                   [](Total total) { return static_cast<T>(total); });
  }

 private:
  ReduceLoops<T, Total> loops_;
  LoopNest nest_;
  int64_t outputs_;
  Scratch<Total> totals_;
};

// Threads divide the outputs. The input's loops fall into those that the output keeps and those that it
// reduces. Whichever has the innermost is the one that runs in vectors.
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
  }

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    const int64_t stride = kept_.strides[0].back();
    context().Parallel(parts_, [&](int part) {
      const Range outputs = ShareOf(outputs_, parts_, part);
      ForEachRun(kept_.sizes, kept_.strides[0], outputs,
                 [&](int64_t position, int64_t offset, int64_t length) {
                   for (int64_t i = 0; i < length; i += kChunk) {
                     ReduceChunk(Input<T>(args, 0) + offset + i * stride, std::min(kChunk, length - i),
                                 stride, Output<T>(args) + outputs.begin + position + i);
                   }
                 });
    });
    return absl::OkStatus();
  }

 private:
  static constexpr int64_t kChunk = 512;

  // Up to kChunk outputs, whose first terms are `stride` apart.
  void ReduceChunk(const T* x, int64_t count, int64_t stride, T* out) const {
    const Range terms{0, terms_};
    std::array<Total, kChunk> totals;
    std::fill_n(totals.begin(), count, Empty<Total>(kHow));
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
    for (int64_t i = 0; i < count; ++i) out[i] = static_cast<T>(totals[i]);
  }

  ReduceLoops<T, Total> loops_;
  int64_t outputs_;
  int parts_;
  int64_t terms_ = 0;
  LoopNest kept_;
  LoopNest reduced_;
};

template <Update kHow, typename T, typename Total>
std::unique_ptr<CpuKernel> MakeReduce(const KernelSpec& spec, const Context& context,
                                      const ReduceLoops<T, Total>& loops) {
  constexpr int64_t kTermsPerTotal = 16;
  const int64_t terms = spec.inputs[0].size();
  if (spec.outputs[0].size() * context.PartsFor(terms) * kTermsPerTotal <= terms)
    return std::make_unique<FewTotalsKernel<kHow, T, Total>>(spec, context, loops);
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
