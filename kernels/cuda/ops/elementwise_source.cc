#include "kernels/cuda/ops/elementwise_source.h"

#include <algorithm>
#include <bit>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/substitute.h"
#include "core/ops/ops.h"
#include "kernels/cuda/ops/source_text.h"
#include "kernels/cuda/tiling.h"
#include "kernels/shared/iteration.h"

namespace sluice::cuda {
namespace {

// A thread loads all of its inputs before it stores, since outputs may lie over them.
constexpr std::string_view kCommon = R"(constexpr int kWidest = $0;
constexpr bool kRagged = $1;

template <int kLanes>
__device__ __forceinline__ void Compute(const Word* word, const Word* tensor, Index first, float* sums) {
$2#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
$3  }
$4}

// The pack at `first`, or as much of it as there is.
__device__ __forceinline__ void Take(const Word* word, const Word* tensor, Index first, Index size, float* sums) {
  if (first + kWidest <= size) {
    Compute<kWidest>(word, tensor, first, sums);
  } else if constexpr (kRagged) {
#pragma unroll 1
    for (; first < size; ++first) Compute<1>(word, tensor, first, sums);
  }
}
)";

constexpr std::string_view kSingle = R"(
extern "C" __global__ void __launch_bounds__(kThreads$2) $0(const __grid_constant__ Arguments arguments) {
  const Word* const word = arguments.word;
  Take(word, word, (Index(blockIdx.x) * kThreads + threadIdx.x) * kWidest, $1, nullptr);
}
)";

// GroupTable describes the words. A summed group's blocks leave their sums in the workspace.
constexpr std::string_view kGroup = R"(
constexpr int kCapacity = $1, kOperands = $2, kSums = $3, kBlockElements = $4;

__device__ __forceinline__ float SumOverBlock(float value) {
  __shared__ float of_warp[kThreads / 32];
  for (int distance = 1; distance < 32; distance *= 2) value += __shfl_xor_sync(~0U, value, distance);
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = 0;
  for (int warp = 0; warp < kThreads / 32; ++warp) value += of_warp[warp];
  return value;
}

extern "C" __global__ void __launch_bounds__(kThreads) $0(const __grid_constant__ Arguments arguments) {
  const Word* const word = arguments.word;
  float* const partials = static_cast<float*>(word[$5].address);
  const bool finishing = kSums > 0 && word[$6].integer != 0;
  const auto start = [&](unsigned member) { return unsigned(word[$7 + member].integer); };
  unsigned member = 0;
  for (int step = kCapacity / 2; step > 0; step /= 2) member += start(member + step) <= blockIdx.x ? step : 0;
  if (finishing) member = blockIdx.x;
  const Word* const tensor = word + $8 + member * (kOperands + 1);

  float sums[kSums + 1] = {};
  if (finishing) {
    for (unsigned block = start(member) + threadIdx.x; block < start(member + 1); block += kThreads) {
      for (int k = 0; k < kSums; ++k) sums[k] += partials[Index(block) * kSums + k];
    }
  } else {
    const Index first = Index(blockIdx.x - start(member)) * kBlockElements + threadIdx.x * kWidest;
#pragma unroll 1
    for (int done = 0; done < kBlockElements; done += kThreads * kWidest)
      Take(word, tensor, first + done, Index(tensor[kOperands].integer), sums);
  }
#pragma unroll
  for (int k = 0; k < kSums; ++k) {
    const float total = SumOverBlock(sums[k]);
    float* const output = static_cast<float*>(tensor[kOperands - kSums + k].address);
    if (threadIdx.x == 0) *(finishing ? output : partials + Index(blockIdx.x) * kSums + k) = total;
  }
}
)";

// Eight make 128 bits of 16-bit floats, but would take too many registers beside 64-bit integers.
int WidestFor(const KernelSpec& spec) {
  const auto has = [&](int64_t bytes) {
    const auto streams = [&](const TensorType& type) {
      return SizeOf(type.dtype) == bytes && type.size() > 1;
    };
    return std::ranges::any_of(spec.inputs, streams) || std::ranges::any_of(spec.outputs, streams);
  };
  return has(2) && !has(8) ? kWideHalves : kWideLanes;
}

// Prints all but the __global__ function.
class Printer : public SourceWords {
 public:
  // The first `reserved` words are the caller's.
  Printer(const KernelSpec& spec, size_t reserved)
      : SourceWords(reserved), spec_(spec), nest_(BroadcastLoops(spec.outputs[0], spec.inputs)) {}

  const LoopNest& nest() const { return nest_; }

  // For outputs of at most `largest` elements. If `ragged`, their last pack may be incomplete.
  std::string Print(int64_t largest, int lanes, bool ragged, bool summed) {
    std::string before = Coordinates(nest_.sizes);
    for (size_t input = 0; input < spec_.inputs.size(); ++input) {
      absl::StrAppend(&before, "  const auto x", input, " = ",
                      LoadOf(absl::StrCat("tensor[", input, "]"), spec_.inputs[input].dtype, nest_.sizes,
                             nest_.strides[input]),
                      ";\n");
    }
    const Expr& expr = spec_.attrs.As<Expr>();
    std::string lane;
    for (size_t index = 0; index < expr.code.size(); ++index) absl::StrAppend(&lane, Statement(expr, index));
    std::string after;
    for (size_t output = 0; output < spec_.outputs.size(); ++output) {
      const DType dtype = spec_.outputs[output].dtype;
      if (summed) {
        absl::SubstituteAndAppend(&lane, "    sums[$0] += v$1;\n", output, expr.results[output]);
        continue;
      }
      absl::SubstituteAndAppend(&before, "  $0 y$1[kLanes];\n", ComputedType(dtype), output);
      absl::SubstituteAndAppend(&lane, "    y$0[i] = v$1;\n", output,
                                ValueToStore(expr, expr.results[output]));
      absl::SubstituteAndAppend(&after, "  Store<$0>(tensor[$1], first, y$2);\n", StoredType(dtype),
                                spec_.inputs.size() + output, output);
    }
    return Prelude(largest) + absl::Substitute(kCommon, lanes, ragged, before, lane, after);
  }

 private:
  std::string Statement(const Expr& expr, size_t index) {
    const Instr& instr = expr.code[index];
    const std::string variable = absl::StrCat("    ", ComputedType(instr.dtype), " v", index);
    if (instr.op == ScalarOp::kInput) return absl::StrCat(variable, " = x", instr.args[0], ".lane[i];\n");
    if (instr.op == ScalarOp::kConstant) return absl::StrCat(variable, " = ", ConstantOf(instr), ";\n");
    return absl::StrCat(
        variable, "; ",
        Assignment(expr, static_cast<int>(index), [](int value) { return absl::StrCat("v", value); }), "\n");
  }

  const KernelSpec& spec_;
  LoopNest nest_;
};

// An elementwise op over vectors that stands for each of the group's members.
KernelSpec AnyMemberOf(const KernelSpec& group) {
  const Shape vector{kGroupBlockElements};
  const Expr& expr = group.attrs.As<Expr>();
  KernelSpec member{.attrs = group.attrs};
  member.inputs.resize(group.inputs.size() / group.attrs.As<ops::GroupAttrs>().members);
  for (size_t i = 0; i < group.inputs.size(); ++i) {
    TensorType& input = member.inputs[i % member.inputs.size()];
    input.dtype = group.inputs[i].dtype;
    if (group.inputs[i].size() != 1) input.shape = vector;
  }
  for (const int result : expr.results) member.outputs.push_back({expr.code[result].dtype, vector});
  return member;
}

// A power of two, so that groups of like size share their source.
size_t CapacityFor(size_t members, size_t operands, size_t instructions) {
  constexpr size_t kMostWords = 32764 / sizeof(uint64_t);  // CUDA's limit for a kernel's parameters.
  constexpr size_t kLeast = 16;
  const size_t room = (kMostWords - instructions - GroupTable::kStarts - 1) / (operands + 2);
  return std::min(std::bit_ceil(std::max(members, kLeast)), std::bit_floor(room));
}

}  // namespace

ElementwiseSource PrintElementwise(const KernelSpec& spec, bool wide) {
  Printer printer(spec, spec.inputs.size() + spec.outputs.size());
  const int64_t size = printer.nest().size();
  const int64_t row = printer.nest().sizes.back();
  // Packs may not straddle rows, so only a single row can have a ragged end.
  const auto suits = [&](int lanes) { return wide && row >= lanes && (row == size || row % lanes == 0); };
  const int lanes = suits(WidestFor(spec)) ? WidestFor(spec) : suits(kWideLanes) ? kWideLanes : 1;
  // With so many addresses to keep, ptxas would spill some to make room for one more block.
  const bool crowded = row != size && spec.outputs.size() > 2;
  const std::string entry =
      absl::Substitute(kSingle, kElementwiseName, printer.IndexArgument(size), crowded ? ", 1" : "");
  const std::string common = printer.Print(size, lanes, size % lanes != 0, /*summed=*/false);
  return {common + entry, printer.words(), CeilDiv(size, int64_t{kBlockThreads} * lanes)};
}

GroupSource PrintElementwiseGroup(const KernelSpec& spec, bool wide) {
  const KernelSpec member = AnyMemberOf(spec);
  const std::vector<int64_t> sizes = MemberSizes(spec);
  const size_t operands = member.inputs.size() + member.outputs.size();
  const GroupTable table{CapacityFor(sizes.size(), operands, spec.attrs.As<Expr>().code.size()), operands};
  const bool summed = spec.attrs.As<ops::GroupAttrs>().summed;
  Printer printer(member, table.RowOf(table.capacity));
  const std::string common =
      printer.Print(std::ranges::max(sizes), wide ? WidestFor(member) : 1, /*ragged=*/wide, summed);
  const std::string entry =
      absl::Substitute(kGroup, kElementwiseName, table.capacity, operands, summed ? member.outputs.size() : 0,
                       kGroupBlockElements, GroupTable::kWorkspace, GroupTable::kFinishing,
                       GroupTable::kStarts, table.RowOf(0));
  return {common + entry, printer.words(), table};
}

}  // namespace sluice::cuda
