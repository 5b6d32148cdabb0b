#include "kernels/cuda/elementwise_source.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/substitute.h"
#include "kernels/cast.h"
#include "kernels/cuda/device/geometry.h"
#include "kernels/iteration.h"

namespace sluice::cuda {
namespace {

// NVRTC has no headers. A thread loads all of its inputs before it stores, since outputs may lie over them.
constexpr std::string_view kKernel = R"(using Index = $0;
constexpr int kLanes = $1;
union Word { void* address; long long integer; float real; };
struct Arguments { Word word[$2]; };
struct Half {
  Half() = default;
  __device__ explicit Half(float a) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(a)); }
  __device__ operator float() const { float a; asm("cvt.f32.f16 %0, %1;" : "=f"(a) : "h"(bits)); return a; }
  unsigned short bits;
};
struct BFloat {
  BFloat() = default;
  __device__ explicit BFloat(float a) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(a)); }
  __device__ operator float() const { return __uint_as_float(unsigned{bits} << 16); }
  unsigned short bits;
};
template <typename T>
struct alignas(sizeof(T) * kLanes < 16 ? sizeof(T) * kLanes : 16) Pack { T lane[kLanes]; };

template <typename T>
__device__ __forceinline__ Pack<T>& PackAt(const Word& tensor, Index offset) {
  return *reinterpret_cast<Pack<T>*>(static_cast<T*>(tensor.address) + offset);
}
template <typename T>
__device__ __forceinline__ Pack<T> Gather(const Word& tensor, Index offset, Index step) {
  Pack<T> pack;
#pragma unroll
  for (int i = 0; i < kLanes; ++i) pack.lane[i] = static_cast<const T*>(tensor.address)[offset + i * step];
  return pack;
}
__device__ __forceinline__ long long Truncate(float a) {
  constexpr long long kMost = 0x7FFFFFFFFFFFFFFF;
  return a != a ? 0 : a >= 0x1p63f ? kMost : a <= -0x1p63f ? -kMost - 1 : static_cast<long long>(a);
}

extern "C" __global__ void __launch_bounds__($3) $4(const __grid_constant__ Arguments arguments) {
  const Word* const word = arguments.word;
  const Index first = (Index(blockIdx.x) * $3 + threadIdx.x) * kLanes;
$5#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
$6  }
$7}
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

class Printer {
 public:
  explicit Printer(const KernelSpec& spec)
      : spec_(spec),
        nest_(BroadcastLoops(spec.outputs[0], spec.inputs)),
        lanes_(LanesFor(nest_.sizes.back())),
        words_(spec.inputs.size() + spec.outputs.size()) {}

  ElementwiseSource Print() {
    std::string before = absl::StrCat("  if (first >= ", IndexArgument(nest_.size()), ") return;\n");
    absl::StrAppend(&before, Coordinates());
    for (size_t input = 0; input < spec_.inputs.size(); ++input) {
      absl::StrAppend(&before, "  const auto x", input, " = ", LoadOf(input), ";\n");
    }
    const Expr& expr = spec_.attrs.expr();
    std::string lane;
    for (size_t index = 0; index < expr.code.size(); ++index) absl::StrAppend(&lane, Statement(expr, index));
    std::string after;
    for (size_t output = 0; output < spec_.outputs.size(); ++output) {
      const std::string_view type = StoredType(spec_.outputs[output].dtype);
      absl::SubstituteAndAppend(&before, "  Pack<$0> y$1;\n", type, output);
      absl::SubstituteAndAppend(&lane, "    y$1.lane[i] = static_cast<$0>(v$2);\n", type, output,
                                expr.results[output]);
      absl::SubstituteAndAppend(&after, "  PackAt<$0>(word[$2], first) = y$1;\n", type, output,
                                spec_.inputs.size() + output);
    }
    // No input is larger than the output, and this leaves room for the last block's idle threads.
    const bool narrow = nest_.size() <= std::numeric_limits<int32_t>::max();
    return {absl::Substitute(kKernel, narrow ? "unsigned" : "unsigned long long", lanes_, words_.size(),
                             kBlockThreads, kElementwiseName, before, lane, after),
            words_, lanes_};
  }

 private:
  std::string Argument(uint64_t bits, std::string_view member) {
    words_.push_back(bits);
    return absl::StrCat("word[", words_.size() - 1, "].", member);
  }
  std::string IndexArgument(int64_t value) { return absl::StrCat("Index(", Argument(value, "integer"), ")"); }

  // The first element's position in each loop: at0, at1 and so on.
  std::string Coordinates() {
    std::string text = "  [[maybe_unused]] Index at0 = first;\n";
    for (size_t loop = nest_.sizes.size() - 1; loop > 0; --loop) {
      absl::SubstituteAndAppend(&text, "  const Index at$0 = at0 % $1;\n  at0 /= $1;\n", loop,
                                IndexArgument(nest_.sizes[loop]));
    }
    return text;
  }

  bool LiesLikeOutput(const Strides& strides) const {
    return strides == TensorType{.shape = nest_.sizes}.strides();
  }

  std::string LoadOf(size_t input) {
    const Strides& strides = nest_.strides[input];
    const std::string operand =
        absl::StrCat("<", StoredType(spec_.inputs[input].dtype), ">(word[", input, "], ");
    if (LiesLikeOutput(strides)) return absl::StrCat("PackAt", operand, "first)");
    std::string offset = "0";
    for (size_t loop = 0; loop < strides.size(); ++loop) {
      if (strides[loop] != 0) absl::StrAppend(&offset, " + at", loop, " * ", IndexArgument(strides[loop]));
    }
    // Inputs are dense, so if the innermost stride is 1 the others are multiples of that loop's size.
    if (strides.back() == 1) return absl::StrCat("PackAt", operand, offset, ")");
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
  int lanes_;
  std::vector<uint64_t> words_;
};

}  // namespace

ElementwiseSource PrintElementwise(const KernelSpec& spec) { return Printer(spec).Print(); }

}  // namespace sluice::cuda
