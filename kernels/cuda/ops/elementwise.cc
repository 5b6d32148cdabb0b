// Elementwise ops, alone and in groups, whose kernels are generated.

#include "core/ops/ops.h"
#include "kernels/cuda/ops/elementwise_source.h"
#include "kernels/cuda/ops/generated_kernel.h"
#include "kernels/cuda/runtime/ops.h"
#include "kernels/cuda/switches.h"
#include "kernels/cuda/tiling.h"

namespace sluice::cuda {
namespace {

// Returns the word after them.
uint64_t* PutAddresses(std::span<void* const> inputs, std::span<void* const> outputs, uint64_t* word) {
  for (const auto& operands : {inputs, outputs}) {
    for (void* address : operands) *word++ = reinterpret_cast<uintptr_t>(address);
  }
  return word;
}

class GroupLauncher {
 public:
  GroupLauncher(const KernelSpec& spec, cudaKernel_t kernel, const GroupSource& source)
      : kernel_(kernel),
        table_(source.table),
        words_(source.words),
        sizes_(MemberSizes(spec)),
        summed_(spec.attrs.As<ops::GroupAttrs>().summed) {}

  absl::Status operator()(CudaStream& stream, const KernelArgs& args) {
    for (size_t first = 0; first < sizes_.size(); first += table_.capacity) {
      const size_t members = std::min(table_.capacity, sizes_.size() - first);
      const int64_t blocks = FillTable(args, first, members);
      words_[GroupTable::kFinishing] = 0;
      RETURN_IF_ERROR(LaunchFunction(kernel_, words_.data(), blocks, stream));
      if (!summed_) continue;
      words_[GroupTable::kFinishing] = 1;
      RETURN_IF_ERROR(LaunchFunction(kernel_, words_.data(), static_cast<int64_t>(members), stream));
    }
    return absl::OkStatus();
  }

 private:
  // Returns the blocks that the members need.
  int64_t FillTable(const KernelArgs& args, size_t first, size_t members) {
    const auto part_of = [&](std::span<void* const> operands, size_t member) {
      const size_t each = operands.size() / sizes_.size();
      return operands.subspan(member * each, each);
    };
    words_[GroupTable::kWorkspace] = reinterpret_cast<uintptr_t>(args.workspace);
    int64_t blocks = 0;
    for (size_t row = 0; row <= table_.capacity; ++row) {
      words_[GroupTable::kStarts + row] = blocks;
      if (row >= members) continue;
      const size_t member = first + row;
      *PutAddresses(part_of(args.inputs, member), part_of(args.outputs, member), &words_[table_.RowOf(row)]) =
          sizes_[member];
      blocks += CeilDiv(sizes_[member], kGroupBlockElements);
    }
    return blocks;
  }

  cudaKernel_t kernel_;
  GroupTable table_;
  std::vector<uint64_t> words_;
  std::vector<int64_t> sizes_;
  bool summed_;
};

}  // namespace

absl::StatusOr<Launcher> PrepareElementwise(const Preparation& preparation) {
  ElementwiseSource source = PrintElementwise(preparation.spec, Enabled(Optimization::kWideAccess));
  ASSIGN_OR_RETURN(cudaKernel_t kernel, LoadedKernel(source.text, preparation.architecture));
  return [kernel, blocks = source.blocks, words = std::move(source.words)](CudaStream& stream,
                                                                           const KernelArgs& args) mutable {
    PutAddresses(args.inputs, args.outputs, words.data());
    return LaunchFunction(kernel, words.data(), blocks, stream);
  };
}

absl::StatusOr<Launcher> PrepareSum(const Preparation& preparation, const std::vector<TensorType>& terms,
                                    const TensorType& sum) {
  ExprBuilder builder;
  const auto term = [&](int number) { return Cast(builder.Input(number, terms[number].dtype), DType::kF32); };
  Scalar total = term(0);
  for (int number = 1; number < std::ssize(terms); ++number) total = total + term(number);
  return PrepareElementwise(
      preparation.For({&ops::kElementwise,
                       ops::ElementwiseAttrs{builder.Finish({Cast(total, sum.dtype)}), sum.shape},
                       terms,
                       {sum}}));
}

namespace {

absl::StatusOr<Launcher> PrepareElementwiseGroup(const Preparation& preparation) {
  const GroupSource source = PrintElementwiseGroup(preparation.spec, Enabled(Optimization::kWideAccess));
  ASSIGN_OR_RETURN(cudaKernel_t kernel, LoadedKernel(source.text, preparation.architecture));
  return GroupLauncher(preparation.spec, kernel, source);
}

const KernelEntry kElementwiseEntry(ops::kElementwise, PrepareElementwise);
const KernelEntry kElementwiseGroupEntry(ops::kElementwiseGroup, PrepareElementwiseGroup);

}  // namespace
}  // namespace sluice::cuda
