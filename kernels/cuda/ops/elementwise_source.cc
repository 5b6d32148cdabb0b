#include "kernels/cuda/ops/elementwise_source.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/substitute.h"
#include "core/ops/ops.h"
#include "kernels/cuda/tiling.h"
#include "kernels/shared/cast.h"
#include "kernels/shared/iteration.h"

namespace sluice::cuda {
namespace {

// NVRTC has no headers. A thread loads all of its inputs before it stores, since outputs may lie over them.
constexpr std::string_view kCommon = R"(using Index = $0;
constexpr int kWidest = $1;
constexpr bool kRagged = $2;
constexpr int kThreads = $3;
union Word { void* address; long long integer; float real; };
struct Arguments { Word word[$4]; };
struct Half {
  Half() = default;
  __device__ explicit Half(float a) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(a)); }
  __device__ operator float() const { float a; asm("cvt.f32.f16 %0, %1;" : "=f"(a) : "h"(bits)); return a; }
  __device__ static void Pair(unsigned& to, float a, float b) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(to) : "f"(a), "f"(b));
  }
  unsigned short bits;
};
struct BFloat {
  BFloat() = default;
  __device__ explicit BFloat(float a) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(a)); }
  __device__ operator float() const { return __uint_as_float(unsigned{bits} << 16); }
  __device__ static void Pair(unsigned& to, float a, float b) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(to) : "f"(a), "f"(b));
  }
  unsigned short bits;
};
template <typename T, int kLanes>
struct alignas(sizeof(T) * kLanes < 16 ? sizeof(T) * kLanes : 16) Pack { T lane[kLanes]; };

template <typename T, int kLanes>
__device__ __forceinline__ Pack<T, kLanes> Load(const Word& tensor, Index offset) {
  return *reinterpret_cast<const Pack<T, kLanes>*>(static_cast<const T*>(tensor.address) + offset);
}
template <typename T, int kLanes>
__device__ __forceinline__ Pack<T, kLanes> Gather(const Word& tensor, Index offset, Index step) {
  Pack<T, kLanes> pack;
#pragma unroll
  for (int i = 0; i < kLanes; ++i) pack.lane[i] = static_cast<const T*>(tensor.address)[offset + i * step];
  return pack;
}
template <typename T, typename Computed, int kLanes>
__device__ __forceinline__ void Store(const Word& tensor, Index offset, const Computed (&values)[kLanes]) {
  void* const address = static_cast<T*>(tensor.address) + offset;
  if constexpr (sizeof(T) == 2 && kLanes > 1) {
    Pack<unsigned, kLanes / 2> pairs;
#pragma unroll
    for (int i = 0; i < kLanes; i += 2) T::Pair(pairs.lane[i / 2], values[i], values[i + 1]);
    *static_cast<Pack<unsigned, kLanes / 2>*>(address) = pairs;
  } else {
    Pack<T, kLanes> pack;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) pack.lane[i] = static_cast<T>(values[i]);
    *static_cast<Pack<T, kLanes>*>(address) = pack;
  }
}
// The words are a Divisor's. A 32-bit index is below 2^31, so the sum does not wrap.
__device__ __forceinline__ Index Quotient(Index n, const Word* divisor) {
  if constexpr (sizeof(Index) == 8) return n / Index(divisor[0].integer);
  return (Index(1ULL * n * unsigned(divisor[1].integer) >> 32) + n) >> unsigned(divisor[2].integer);
}
__device__ __forceinline__ long long Truncate(float a) {
  constexpr long long kMost = 0x7FFFFFFFFFFFFFFF;
  return a != a ? 0 : a >= 0x1p63f ? kMost : a <= -0x1p63f ? -kMost - 1 : static_cast<long long>(a);
}

template <int kLanes>
__device__ __forceinline__ void Compute(const Word* word, const Word* tensor, Index first, float* sums) {
$5#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
$6  }
$7}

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

std::string_view StoredType(DType dtype) {
  if (dtype == DType::kF32) return "float";
  if (dtype == DType::kF16) return "Half";
  if (dtype == DType::kBF16) return "BFloat";
  if (dtype == DType::kI64) return "long long";
  return dtype == DType::kI32 ? "int" : "unsigned char";
}

bool ComputesAsFloat(DType dtype) { return IsFloat(dtype) || dtype == DType::kBool; }
std::string_view ComputedType(DType dtype) { return ComputesAsFloat(dtype) ? "float" : "long long"; }

std::string CastFormula(DType from, DType to) {
  if (to == DType::kBool) return "a != 0";
  return absl::StrCat("static_cast<", StoredType(to), ">(",
                      ComputesAsFloat(from) && !IsFloat(to) ? "Truncate(a)" : "a", ")");
}

// Over the operands a, b and c.
std::string FormulaOf(const Instr& instr, DType first_operand) {
#define SLUICE_EITHER(enumerator, name, arity, for_floats, for_integers) \
  case ScalarOp::enumerator:                                             \
    return ComputesAsFloat(first_operand) ? #for_floats : #for_integers;
#define SLUICE_FLOATS(enumerator, name, arity, for_floats) \
  case ScalarOp::enumerator:                               \
    return #for_floats;
  switch (instr.op) {
    // NOLINTBEGIN(bugprone-branch-clone): many formulas are the same for both kinds of number.
    SLUICE_ARITHMETIC_OPS(SLUICE_EITHER)
    SLUICE_COMPARISON_OPS(SLUICE_EITHER)
    // NOLINTEND(bugprone-branch-clone)
    SLUICE_FLOAT_OPS(SLUICE_FLOATS)
    case ScalarOp::kSelect:
      return "a != 0 ? b : c";
    default:
      return CastFormula(first_operand, instr.dtype);
  }
#undef SLUICE_EITHER
#undef SLUICE_FLOATS
}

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
class Printer {
 public:
  // The first `reserved` words are the caller's.
  Printer(const KernelSpec& spec, size_t reserved)
      : spec_(spec), nest_(BroadcastLoops(spec.outputs[0], spec.inputs)), words_(reserved) {}

  const LoopNest& nest() const { return nest_; }
  const std::vector<uint64_t>& words() const { return words_; }

  std::string IndexArgument(int64_t value) { return absl::StrCat("Index(", Argument(value, "integer"), ")"); }

  // For outputs of at most `largest` elements. If `ragged`, their last pack may be incomplete.
  std::string Print(int64_t largest, int lanes, bool ragged, bool summed) {
    std::string before = Coordinates();
    for (size_t input = 0; input < spec_.inputs.size(); ++input) {
      absl::StrAppend(&before, "  const auto x", input, " = ", LoadOf(input), ";\n");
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
    // No input is larger than the output, and this leaves room for the last block's idle threads.
    const bool narrow = largest <= std::numeric_limits<int32_t>::max();
    return absl::Substitute(kCommon, narrow ? "unsigned" : "unsigned long long", lanes, ragged, kBlockThreads,
                            words_.size(), before, lane, after);
  }

 private:
  std::string Argument(uint64_t bits, std::string_view member) {
    words_.push_back(bits);
    return absl::StrCat("word[", words_.size() - 1, "].", member);
  }

  // Storing rounds, so a last cast to a 16-bit float need not.
  static int ValueToStore(const Expr& expr, int result) {
    const Instr& instr = expr.code[result];
    const bool rounds =
        instr.op == ScalarOp::kCast && SizeOf(instr.dtype) == 2 && IsFloat(expr.code[instr.args[0]].dtype);
    return rounds ? instr.args[0] : result;
  }

  // The first element's position in each loop: at0, at1 and so on.
  std::string Coordinates() {
    std::string text = "  [[maybe_unused]] Index at0 = first, outer;\n";
    for (size_t loop = nest_.sizes.size() - 1; loop > 0; --loop) {
      absl::SubstituteAndAppend(
          &text,
          "  outer = Quotient(at0, word + $1);\n"
          "  const Index at$0 = at0 - outer * Index(word[$1].integer);\n  at0 = outer;\n",
          loop, words_.size());
      const Divisor divisor = DivisorOf(nest_.sizes[loop]);
      words_.insert(words_.end(), {divisor.value, divisor.multiplier, divisor.shift});
    }
    return text;
  }

  bool LiesLikeOutput(const Strides& strides) const {
    return strides == TensorType{.shape = nest_.sizes}.strides();
  }

  std::string LoadOf(size_t input) {
    const Strides& strides = nest_.strides[input];
    const std::string operand =
        absl::StrCat("<", StoredType(spec_.inputs[input].dtype), ", kLanes>(tensor[", input, "], ");
    if (LiesLikeOutput(strides)) return absl::StrCat("Load", operand, "first)");
    std::string offset = "0";
    for (size_t loop = 0; loop < strides.size(); ++loop) {
      if (strides[loop] != 0) absl::StrAppend(&offset, " + at", loop, " * ", IndexArgument(strides[loop]));
    }
    // Inputs are dense, so if the innermost stride is 1 the others are multiples of that loop's size.
    if (strides.back() == 1) return absl::StrCat("Load", operand, offset, ")");
    return absl::StrCat("Gather", operand, offset, ", ",
                        strides.back() == 0 ? "0" : IndexArgument(strides.back()), ")");
  }

  std::string ConstantOf(const Instr& instr) {
    if (!ComputesAsFloat(instr.dtype)) return Argument(SaturatingCast(instr.constant), "integer");
    const double value =
        instr.dtype == DType::kBool ? static_cast<double>(instr.constant != 0) : instr.constant;
    return Argument(std::bit_cast<uint32_t>(static_cast<float>(value)), "real");
  }

  std::string Statement(const Expr& expr, size_t index) {
    const Instr& instr = expr.code[index];
    const std::string variable = absl::StrCat("    ", ComputedType(instr.dtype), " v", index);
    if (instr.op == ScalarOp::kInput) return absl::StrCat(variable, " = x", instr.args[0], ".lane[i];\n");
    if (instr.op == ScalarOp::kConstant) return absl::StrCat(variable, " = ", ConstantOf(instr), ";\n");
    std::string operands;
    for (int i = 0; i < ArityOf(instr.op); ++i) {
      absl::SubstituteAndAppend(&operands, "const auto $0 = v$1; ", "abc"[i], instr.args[i]);
    }
    return absl::StrCat(variable, "; { ", operands, "v", index, " = ",
                        FormulaOf(instr, expr.code[instr.args[0]].dtype), "; }\n");
  }

  const KernelSpec& spec_;
  LoopNest nest_;
  std::vector<uint64_t> words_;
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
