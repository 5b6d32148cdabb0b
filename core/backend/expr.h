// Scalar expressions held as data: the body of every elementwise op.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "core/backend/scalar_ops.h"
#include "core/tensor.h"

namespace sluice {

enum class ScalarOp : uint8_t {
  kInput,     // The node's input number `args[0]`.
  kConstant,  // `constant`, which may be infinite or NaN.
  kCast,      // To bool: not zero. Float to integer: toward zero, saturating at 64 bits, NaN gives 0.
  kSelect,    // args[0], a bool, ? args[1] : args[2].
#define SLUICE_ENUMERATOR(enumerator, ...) enumerator,
  SLUICE_ARITHMETIC_OPS(SLUICE_ENUMERATOR) SLUICE_COMPARISON_OPS(SLUICE_ENUMERATOR)
      SLUICE_FLOAT_OPS(SLUICE_ENUMERATOR)
#undef SLUICE_ENUMERATOR
};

std::string_view NameOf(ScalarOp op);
// How many earlier instructions it reads.
int ArityOf(ScalarOp op);

struct Instr {
  ScalarOp op = ScalarOp::kConstant;
  DType dtype = DType::kF32;  // Of the result: any but f64.
  std::array<int, 3> args{};  // Indices of earlier instructions, of one type but for select's first.
  double constant = 0;

  bool operator==(const Instr& other) const;
};

// Straight-line code with one result for each output of its node.
struct Expr {
  std::vector<Instr> code;
  std::vector<int> results;

  bool operator==(const Expr&) const = default;
};

std::string ToString(const Expr& expr);

// Without the instructions that no result needs.
Expr Pruned(const Expr& expr);

// Checks the operand types of each instruction, given those of the node's inputs.
absl::Status CheckTypes(const Expr& expr, const std::vector<DType>& inputs);

class ExprBuilder;

// An instruction's result, with operators so that formulas read as formulas.
struct Scalar {
  ExprBuilder* builder = nullptr;
  int index = -1;

  DType dtype() const;
  // A constant of this scalar's type.
  Scalar Like(double constant) const;
};

// Builds an Expr, sharing equal instructions.
class ExprBuilder {
 public:
  Scalar Input(int number, DType dtype);
  Scalar Constant(double constant, DType dtype);
  Scalar Cast(Scalar value, DType dtype);
  Scalar Apply(ScalarOp op, const std::vector<Scalar>& args);
  // Repeats `expr` over other inputs, and returns the value of each of its instructions.
  std::vector<Scalar> Inline(const Expr& expr, const std::vector<Scalar>& inputs);

  // The instructions that `results` need.
  Expr Finish(const std::vector<Scalar>& results) const;

  const Instr& instr(Scalar value) const { return code_[value.index]; }

 private:
  Scalar Emit(const Instr& instr);

  std::vector<Instr> code_;
};

inline Scalar Apply(ScalarOp op, Scalar a) { return a.builder->Apply(op, {a}); }
inline Scalar Apply(ScalarOp op, Scalar a, Scalar b) { return a.builder->Apply(op, {a, b}); }
inline Scalar Select(Scalar condition, Scalar yes, Scalar no) {
  return yes.builder->Apply(ScalarOp::kSelect, {condition, yes, no});
}
inline Scalar Cast(Scalar value, DType dtype) { return value.builder->Cast(value, dtype); }
inline Scalar operator-(Scalar a) { return Apply(ScalarOp::kNeg, a); }

#define SLUICE_SCALAR_OPERATOR(symbol, op)                                                        \
  inline Scalar operator symbol(Scalar a, Scalar b) { return Apply(ScalarOp::op, a, b); }         \
  inline Scalar operator symbol(Scalar a, double b) { return Apply(ScalarOp::op, a, a.Like(b)); } \
  inline Scalar operator symbol(double a, Scalar b) { return Apply(ScalarOp::op, b.Like(a), b); }
SLUICE_SCALAR_OPERATOR(+, kAdd)
SLUICE_SCALAR_OPERATOR(-, kSub)
SLUICE_SCALAR_OPERATOR(*, kMul)
SLUICE_SCALAR_OPERATOR(/, kDiv)
SLUICE_SCALAR_OPERATOR(<, kLess)
SLUICE_SCALAR_OPERATOR(<=, kLessEqual)
SLUICE_SCALAR_OPERATOR(==, kEqual)
#undef SLUICE_SCALAR_OPERATOR

}  // namespace sluice
