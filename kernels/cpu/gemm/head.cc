// The head, in pieces of the rows whose labels count. Those are known only at the launch, so there are
// kernels for pieces of several heights, and the last piece is filled up with rows that count for nothing.
#include <cstring>

#include "core/base/status.h"
#include "kernels/cpu/gemm/adding_product.h"
#include "kernels/cpu/gemm/blocking.h"
#include "kernels/cpu/gemm/onednn.h"
#include "kernels/cpu/runtime/widening.h"
#include "kernels/shared/head_piece.h"

namespace sluice::cpu {
namespace {

constexpr int64_t kPieceHeights = 16;

// Each piece packs the whole weight twice, which takes as long as some 16 more rows would.
int64_t MostRowsOfPiece(const KernelSpec& spec, const Context& context) {
  const int64_t rows = std::max(384, 64 * context.threads) * ProductSpeedup(spec.inputs[0].dtype, context);
  return spec.attrs.As<ops::HeadAttrs>().piece_rows.value_or(rows);
}

class HeadKernel final : public CpuKernel {
 public:
  HeadKernel(const KernelSpec& spec, const Context& context)
      : CpuKernel(context),
        rows_(spec.inputs[0].shape[0]),
        most_rows_(EvenBlock(rows_, MostRowsOfPiece(spec, context))),
        row_unit_(RoundUp(CeilDiv(most_rows_, kPieceHeights), kTileRows)) {
    for (const HeadRows& rows : InputsByRow(spec)) inputs_.push_back(Compacted(rows));
    for (const HeadRows& rows : OutputsByRow(spec)) outputs_.push_back(Compacted(rows));
    for (const TensorType& type : spec.outputs) output_bytes_.push_back(type.bytes());
    int64_t workspace = 0;
    for (int64_t rows = row_unit_; rows < most_rows_ + row_unit_; rows += row_unit_) {
      std::vector<Stage>& stages = heights_.emplace_back();
      for (HeadStep& step : HeadSteps(spec, std::min(rows, most_rows_), /*epilogue=*/false)) {
        std::unique_ptr<CpuKernel> kernel = KernelFor(step);
        workspace = std::max(workspace, kernel->workspace_bytes());
        stages.push_back({std::move(step), std::move(kernel)});
      }
    }
    const TensorType& logits = heights_.back()[0].step.spec.outputs[0];
    logits_ = Reserve<std::byte>(logits.bytes());
    ones_ = Reserve<float>(most_rows_);
    counted_ = Reserve<int64_t>(rows_);
    workspace_ = Reserve<std::byte>(workspace);
  }

  absl::Status Prepare() override {
    for (const std::vector<Stage>& stages : heights_) {
      for (const Stage& stage : stages) RETURN_IF_ERROR(stage.kernel->Prepare());
    }
    return absl::OkStatus();
  }

  absl::Status Launch(Stream& stream, const KernelArgs& args) override {
    int64_t count = 0;
    for (int64_t row = 0; row < rows_; ++row) {
      if (Input<int64_t>(args, ops::kHeadLabels)[row] >= 0) counted_.In(args)[count++] = row;
    }
    // The first piece writes the sums over all rows.
    for (size_t i = 0; i < (count == 0 ? output_bytes_.size() : outputs_.size()); ++i)
      std::fill_n(Output<std::byte>(args, i), output_bytes_[i], std::byte{});
    for (std::span<const int64_t> left(counted_.In(args), count); !left.empty();) {
      const int64_t height =
          std::min(RoundUp(EvenBlock(std::ssize(left), most_rows_), row_unit_), most_rows_);
      const auto rows = left.first(std::min(height, std::ssize(left)));
      RETURN_IF_ERROR(RunPiece(stream, args, rows, height, /*first=*/std::ssize(left) == count));
      left = left.subspan(rows.size());
    }
    return absl::OkStatus();
  }

 private:
  // A piece's rows of an operand, side by side.
  struct Compact : HeadRows {
    Scratch<std::byte> copy;
  };
  struct Stage {
    HeadStep step;
    std::unique_ptr<CpuKernel> kernel;
  };

  Compact Compacted(const HeadRows& rows) { return {rows, Reserve<std::byte>(most_rows_ * rows.row_bytes)}; }

  std::unique_ptr<CpuKernel> KernelFor(const HeadStep& step) const {
    if (!step.adds()) return MakeKernel(step.spec, context());
    KernelSpec spec = step.spec;
    // A row of ones is also a column.
    if (!std::exchange(spec.attrs.As<ops::Transposes>().a, true)) std::ranges::reverse(spec.inputs[0].shape);
    return MakeAddingProduct(spec, context());
  }

  absl::Status RunPiece(Stream& stream, const KernelArgs& args, std::span<const int64_t> rows, int64_t height,
                        bool first) const {
    const HeadPlaces whole(args);
    HeadPlaces piece = whole;
    piece.addresses[HeadPlaces::kLogits] = logits_.In(args);
    piece.addresses[HeadPlaces::kOnes] = ones_.In(args);
    const auto row_of = [&](const Compact& operand, int64_t row) {
      return static_cast<std::byte*>(whole.addresses[operand.place]) + row * operand.row_bytes;
    };
    for (const Compact& input : inputs_) {
      std::byte* next = input.copy.In(args);
      piece.addresses[input.place] = next;
      for (const int64_t row : rows) next = std::copy_n(row_of(input, row), input.row_bytes, next);
      // With no gradient of its sums, a row adds nothing.
      std::fill(next, input.copy.In(args) + height * input.row_bytes, std::byte{});
    }
    for (const Compact& output : outputs_) piece.addresses[output.place] = output.copy.In(args);
    for (const Stage& stage : heights_[(height - 1) / row_unit_]) {
      RETURN_IF_ERROR(stage.step.Run(piece, first, workspace_.In(args), [&](const KernelArgs& own) {
        return stage.kernel->Launch(stream, own);
      }));
    }
    for (const Compact& output : outputs_) {
      for (size_t i = 0; i < rows.size(); ++i)
        std::memcpy(row_of(output, rows[i]), output.copy.In(args) + i * output.row_bytes, output.row_bytes);
    }
    return absl::OkStatus();
  }

  int64_t rows_;
  int64_t most_rows_;
  int64_t row_unit_;  // Heights are multiples of it, or `most_rows_`.
  std::vector<Compact> inputs_;
  std::vector<Compact> outputs_;
  std::vector<int64_t> output_bytes_;
  std::vector<std::vector<Stage>> heights_;
  Scratch<std::byte> logits_;
  Scratch<float> ones_;
  Scratch<int64_t> counted_;
  Scratch<std::byte> workspace_;
};

// Without instructions for x's type, each product of each piece would widen its operands again.
std::unique_ptr<CpuKernel> MakeHead(const KernelSpec& spec, const Context& context) {
  const DType dtype = spec.inputs[0].dtype;
  const bool native = dtype == DType::kF32 || ProductSpeedup(dtype, context) > 1 ||
                      (dtype == DType::kBF16 && context.code->gemm->multiplies_pairs());
  return native ? Make<HeadKernel>(spec, context) : Widening(Make<HeadKernel>, spec, context, /*kept=*/1);
}

const KernelEntry kHeadEntry(ops::kHead, MakeHead);

}  // namespace
}  // namespace sluice::cpu
