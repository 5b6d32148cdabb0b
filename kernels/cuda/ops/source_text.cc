#include "kernels/cuda/ops/source_text.h"

#include <bit>
#include <limits>

#include "absl/strings/str_cat.h"
#include "absl/strings/substitute.h"
#include "kernels/cuda/device/geometry.h"
#include "kernels/shared/cast.h"

namespace sluice::cuda {
namespace {

// NVRTC has no headers.
constexpr std::string_view kPrelude = R"(using Index = $0;
constexpr int kThreads = $1;
union Word { void* address; long long integer; float real; };
struct Arguments { Word word[$2]; };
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

)";

bool ComputesAsFloat(DType dtype) { return IsFloat(dtype) || dtype == DType::kBool; }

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

}  // namespace

std::string_view StoredType(DType dtype) {
  if (dtype == DType::kF32) return "float";
  if (dtype == DType::kF16) return "Half";
  if (dtype == DType::kBF16) return "BFloat";
  if (dtype == DType::kI64) return "long long";
  return dtype == DType::kI32 ? "int" : "unsigned char";
}

std::string_view ComputedType(DType dtype) { return ComputesAsFloat(dtype) ? "float" : "long long"; }

std::string Assignment(const Expr& expr, int index, absl::FunctionRef<std::string(int)> name) {
  const Instr& instr = expr.code[index];
  std::string operands;
  for (int i = 0; i < ArityOf(instr.op); ++i) {
    absl::SubstituteAndAppend(&operands, "const $0 $1 = $2; ", ComputedType(expr.code[instr.args[i]].dtype),
                              "abc"[i], name(instr.args[i]));
  }
  return absl::StrCat("{ ", operands, name(index), " = ", FormulaOf(instr, expr.code[instr.args[0]].dtype),
                      "; }");
}

int ValueToStore(const Expr& expr, int result) {
  const Instr& instr = expr.code[result];
  const bool rounds =
      instr.op == ScalarOp::kCast && SizeOf(instr.dtype) == 2 && IsFloat(expr.code[instr.args[0]].dtype);
  return rounds ? instr.args[0] : result;
}

std::string SourceWords::Argument(uint64_t bits, std::string_view member) {
  words_.push_back(bits);
  return absl::StrCat("word[", words_.size() - 1, "].", member);
}

std::string SourceWords::IndexArgument(int64_t value) {
  return absl::StrCat("Index(", Argument(value, "integer"), ")");
}

std::string SourceWords::ConstantOf(const Instr& instr) {
  if (!ComputesAsFloat(instr.dtype)) return Argument(SaturatingCast(instr.constant), "integer");
  const double value =
      instr.dtype == DType::kBool ? static_cast<double>(instr.constant != 0) : instr.constant;
  return Argument(std::bit_cast<uint32_t>(static_cast<float>(value)), "real");
}

std::string SourceWords::Coordinates(const std::vector<int64_t>& sizes) {
  std::string text = "  [[maybe_unused]] Index at0 = first, outer;\n";
  for (size_t loop = sizes.size() - 1; loop > 0; --loop) {
    absl::SubstituteAndAppend(&text,
                              "  outer = Quotient(at0, word + $1);\n"
                              "  const Index at$0 = at0 - outer * Index(word[$1].integer);\n  at0 = outer;\n",
                              loop, words_.size());
    const Divisor divisor = DivisorOf(sizes[loop]);
    words_.insert(words_.end(), {divisor.value, divisor.multiplier, divisor.shift});
  }
  return text;
}

std::string SourceWords::LoadOf(std::string_view tensor, DType dtype, const std::vector<int64_t>& sizes,
                                const Strides& strides) {
  const std::string operand = absl::StrCat("<", StoredType(dtype), ", kLanes>(", tensor, ", ");
  if (strides == TensorType{.shape = sizes}.strides()) return absl::StrCat("Load", operand, "first)");
  std::string offset = "0";
  for (size_t loop = 0; loop < strides.size(); ++loop) {
    if (strides[loop] != 0) absl::StrAppend(&offset, " + at", loop, " * ", IndexArgument(strides[loop]));
  }
  // Inputs are dense, so if the innermost stride is 1 the others are multiples of that loop's size.
  if (strides.back() == 1) return absl::StrCat("Load", operand, offset, ")");
  return absl::StrCat("Gather", operand, offset, ", ",
                      strides.back() == 0 ? "0" : IndexArgument(strides.back()), ")");
}

std::string SourceWords::Prelude(int64_t largest) const {
  // This leaves room for the last block's idle threads.
  const bool narrow = largest <= std::numeric_limits<int32_t>::max();
  return absl::Substitute(kPrelude, narrow ? "unsigned" : "unsigned long long", kBlockThreads, words_.size());
}

}  // namespace sluice::cuda
