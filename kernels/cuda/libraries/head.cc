// The head, in pieces of consecutive rows. The host never learns which labels are negative, so those rows are
// computed too, and masked.
#include "kernels/cuda/head_sizes.h"
#include "kernels/cuda/libraries/matmul.h"
#include "kernels/cuda/runtime/ops.h"
#include "kernels/cuda/switches.h"
#include "kernels/shared/head_piece.h"

namespace sluice::cuda {
namespace {

// (labels, values...) -> the values, with 0 in the rows whose label is negative.
absl::StatusOr<Launcher> PrepareRowMask(const Preparation& preparation, std::span<const TensorType> values) {
  KernelSpec spec{.op = &ops::kElementwise,
                  .inputs = {{DType::kI64, {values[0].shape[0], 1}}},
                  .outputs = {values.begin(), values.end()}};
  ExprBuilder builder;
  const Scalar left_out = builder.Input(0, DType::kI64) < 0;
  std::vector<Scalar> results;
  for (const TensorType& type : values) {
    const Scalar value = builder.Input(static_cast<int>(spec.inputs.size()), type.dtype);
    results.push_back(Select(left_out, value.Like(0), value));
    spec.inputs.push_back(type);
  }
  spec.attrs = ops::ElementwiseAttrs{builder.Finish(results), values[0].shape};
  return PrepareElementwise(preparation.For(spec));
}

class PiecewiseHead {
 public:
  explicit PiecewiseHead(const KernelSpec& spec)
      : sizes_(spec), rows_(spec.inputs[0].shape[0]), by_row_(InputsByRow(spec)) {
    std::ranges::copy(OutputsByRow(spec), std::back_inserter(by_row_));
  }

  absl::Status Prepare(const Preparation& preparation) {
    KernelSpec spec = preparation.spec;
    if (const TensorType stored = spec.inputs[1]; stored.dtype != spec.inputs[0].dtype) {
      spec.inputs[1].dtype = spec.inputs[0].dtype;
      ASSIGN_OR_RETURN(widen_, PrepareSum(preparation, {stored}, spec.inputs[1]));
    }
    if (spec.attrs.As<ops::HeadAttrs>().differentiates()) {
      ASSIGN_OR_RETURN(mask_gradients_,
                       PrepareRowMask(preparation, std::span(spec.inputs).last(ops::kHeadSumGradients)));
    }
    ASSIGN_OR_RETURN(mask_sums_, PrepareRowMask(preparation, std::span(spec.outputs).first(ops::kHeadSums)));
    const Preparation pieces = preparation.For(spec, sizes_.end);
    ASSIGN_OR_RETURN(full_, PreparePiece(pieces, sizes_.piece_rows, true, rows_ >= 2 * sizes_.piece_rows));
    if (const int64_t rest = rows_ % sizes_.piece_rows; rest > 0) {
      ASSIGN_OR_RETURN(last_, PreparePiece(pieces, rest, false, true));
    }
    return absl::OkStatus();
  }

  absl::Status operator()(CudaStream& stream, const KernelArgs& args) const {
    char* const workspace = static_cast<char*>(args.workspace);
    HeadPlaces places(args);
    const std::span inputs = std::span(places.addresses).subspan(HeadPlaces::kInputs, args.inputs.size());
    places.addresses[HeadPlaces::kLogits] = workspace;
    places.addresses[HeadPlaces::kOnes] = workspace + sizes_.ones;
    if (widen_) {
      inputs[1] = workspace + sizes_.wide_weight;
      RETURN_IF_ERROR(widen_(stream, {args.inputs.subspan(1, 1), inputs.subspan(1, 1)}));
    }
    if (mask_gradients_) {
      const std::span copies = inputs.last(ops::kHeadSumGradients);
      for (size_t i = 0; i < copies.size(); ++i)
        copies[i] = workspace + sizes_.sum_gradients + i * sizes_.sum_bytes;
      RETURN_IF_ERROR(Mask(mask_gradients_, stream, args, args.inputs.last(copies.size()), copies));
    }
    for (int64_t row = 0; row < rows_; row += sizes_.piece_rows) {
      HeadPlaces piece = places;
      for (const auto& [place, row_bytes] : by_row_)
        piece.addresses[place] = static_cast<char*>(places.addresses[place]) + row * row_bytes;
      for (const Stage& stage : row + sizes_.piece_rows <= rows_ ? full_ : last_) {
        RETURN_IF_ERROR(stage.step.Run(piece, row == 0, workspace + sizes_.end,
                                       [&](const KernelArgs& own) { return stage.launch(stream, own); }));
      }
    }
    const std::span sums = args.outputs.first(ops::kHeadSums);
    return Mask(mask_sums_, stream, args, sums, sums);
  }

 private:
  struct Stage {
    HeadStep step;
    Launcher launch;
  };

  // For use as the `first` piece, as a `later` one, or both.
  static absl::StatusOr<std::vector<Stage>> PreparePiece(const Preparation& head, int64_t rows, bool first,
                                                         bool later) {
    std::vector<Stage> stages;
    for (const HeadStep& step : HeadSteps(head.spec, rows, Enabled(Optimization::kEpilogues))) {
      if (step.pieces != HeadStep::Pieces::kAll && !(step.adds() ? later : first)) continue;
      const Preparer prepare = step.adds() ? PrepareAddingMatMul : KernelEntry::Find(*step.spec.op);
      ASSIGN_OR_RETURN(Launcher launch, prepare(head.For(step.spec)));
      stages.push_back({step, std::move(launch)});
    }
    return stages;
  }

  static absl::Status Mask(const Launcher& mask, CudaStream& stream, const KernelArgs& head,
                           std::span<void* const> values, std::span<void* const> results) {
    std::array<void*, 1 + ops::kHeadSums> inputs{head.inputs[ops::kHeadLabels]};
    std::ranges::copy(values, inputs.begin() + 1);
    return mask(stream, {std::span(inputs).first(1 + values.size()), results});
  }

  HeadSizes sizes_;
  int64_t rows_;
  std::vector<HeadRows> by_row_;
  Launcher widen_;  // These two may be null.
  Launcher mask_gradients_;
  Launcher mask_sums_;
  std::vector<Stage> full_;
  std::vector<Stage> last_;  // A shorter piece.
};

absl::StatusOr<Launcher> PrepareHead(const Preparation& preparation) {
  if (preparation.spec.inputs[0].size() == 0) return ZeroOutputs(preparation.spec);
  PiecewiseHead head(preparation.spec);
  RETURN_IF_ERROR(head.Prepare(preparation));
  return head;
}

const KernelEntry kHeadEntry(ops::kHead, PrepareHead);

}  // namespace
}  // namespace sluice::cuda
