#include "core/backend/expr.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/base/status.h"

namespace sluice {
namespace {

enum class Family : uint8_t { kStructural, kArithmetic, kComparison, kFloat };

struct ScalarOpInfo {
  std::string_view name;
  int arity;
  Family family;
};

#define SLUICE_ARITHMETIC(enumerator, name, arity, ...) {name, arity, Family::kArithmetic},
#define SLUICE_COMPARISON(enumerator, name, arity, ...) {name, arity, Family::kComparison},
#define SLUICE_FLOAT(enumerator, name, arity, ...) {name, arity, Family::kFloat},
constexpr ScalarOpInfo kInfo[] = {{"input", 0, Family::kStructural},
                                  {"constant", 0, Family::kStructural},
                                  {"cast", 1, Family::kStructural},
                                  {"select", 3, Family::kStructural},
                                  SLUICE_ARITHMETIC_OPS(SLUICE_ARITHMETIC)
                                      SLUICE_COMPARISON_OPS(SLUICE_COMPARISON)
                                          SLUICE_FLOAT_OPS(SLUICE_FLOAT)};

const ScalarOpInfo& InfoOf(ScalarOp op) { return kInfo[static_cast<size_t>(op)]; }

absl::Status CheckInstr(const Expr& expr, const Instr& instr, const std::vector<DType>& inputs) {
  const ScalarOpInfo& info = InfoOf(instr.op);
  const auto arg = [&](int i) { return expr.code[instr.args[i]].dtype; };
  if (instr.dtype == DType::kF64) {
    return Invalid("a model cannot compute in f64; its float types are f32, f16 and bf16");
  }
  if (instr.op == ScalarOp::kInput && inputs.at(instr.args[0]) != instr.dtype) {
    return Failed("an expression reads ", NameOf(inputs[instr.args[0]]), " as ", NameOf(instr.dtype));
  }
  if (instr.op == ScalarOp::kSelect && arg(0) != DType::kBool) {
    return Invalid("select needs a bool condition, not ", NameOf(arg(0)));
  }
  if (info.arity >= 2 && arg(info.arity - 2) != arg(info.arity - 1)) {
    return Invalid(info.name, " needs operands of one type, not ", NameOf(arg(info.arity - 2)), " and ",
                   NameOf(arg(info.arity - 1)), "; cast one of them");
  }
  if (info.family == Family::kFloat && !IsFloat(arg(0))) {
    return Invalid(info.name, " needs floats, not ", NameOf(arg(0)));
  }
  if (info.family == Family::kArithmetic && arg(0) == DType::kBool) {
    return Invalid(info.name, " needs numbers, not bool; cast first");
  }
  return absl::OkStatus();
}

}  // namespace

std::string_view NameOf(ScalarOp op) { return InfoOf(op).name; }
int ArityOf(ScalarOp op) { return InfoOf(op).arity; }

bool Instr::operator==(const Instr& other) const {
  // By bits, so that NaN equals itself and 0 differs from -0.
  return op == other.op && dtype == other.dtype && args == other.args &&
         std::bit_cast<uint64_t>(constant) == std::bit_cast<uint64_t>(other.constant);
}

std::string ToString(const Expr& expr) {
  std::vector<std::string> names;
  std::string text;
  for (const Instr& instr : expr.code) {
    if (instr.op == ScalarOp::kInput) {
      names.push_back(absl::StrCat("x", instr.args[0]));
    } else if (instr.op == ScalarOp::kConstant) {
      names.push_back(instr.dtype == DType::kF32
                          ? absl::StrFormat("%.9g", instr.constant)
                          : absl::StrFormat("%.17g:%s", instr.constant, NameOf(instr.dtype)));
    } else {
      std::vector<std::string_view> args(ArityOf(instr.op));
      for (size_t i = 0; i < args.size(); ++i) args[i] = names[instr.args[i]];
      const std::string_view function = instr.op == ScalarOp::kCast ? NameOf(instr.dtype) : NameOf(instr.op);
      absl::StrAppend(&text, "t", names.size(), "=", function, "(", absl::StrJoin(args, ","), ") ");
      names.push_back(absl::StrCat("t", names.size()));
    }
  }
  const auto name = [&](std::string* out, int result) { out->append(names[result]); };
  return absl::StrCat("{", text, absl::StrJoin(expr.results, ",", name), "}");
}

absl::Status CheckTypes(const Expr& expr, const std::vector<DType>& inputs) {
  for (const Instr& instr : expr.code) RETURN_IF_ERROR(CheckInstr(expr, instr, inputs));
  return absl::OkStatus();
}

DType Scalar::dtype() const { return builder->instr(*this).dtype; }
Scalar Scalar::Like(double constant) const { return builder->Constant(constant, dtype()); }

Scalar ExprBuilder::Emit(const Instr& instr) {
  const auto found = std::ranges::find(code_, instr);
  const auto index = static_cast<int>(found - code_.begin());
  if (found == code_.end()) code_.push_back(instr);
  return {this, index};
}

Scalar ExprBuilder::Input(int number, DType dtype) {
  return Emit({.op = ScalarOp::kInput, .dtype = dtype, .args = {number}});
}

Scalar ExprBuilder::Constant(double constant, DType dtype) {
  if (IsFloat(dtype)) constant = static_cast<float>(constant);
  return Emit({.op = ScalarOp::kConstant, .dtype = dtype, .constant = constant});
}

Scalar ExprBuilder::Cast(Scalar value, DType dtype) {
  if (value.dtype() == dtype) return value;
  // Widening a stored float and narrowing it again changes no bit.
  if (instr(value).op == ScalarOp::kCast && value.dtype() == DType::kF32 && IsFloat(dtype)) {
    const Scalar source{this, instr(value).args[0]};
    if (instr(source).op == ScalarOp::kInput && source.dtype() == dtype) return source;
  }
  return Emit({.op = ScalarOp::kCast, .dtype = dtype, .args = {value.index}});
}

Scalar ExprBuilder::Apply(ScalarOp op, const std::vector<Scalar>& args) {
  const auto is_one = [&](Scalar value) {
    return instr(value).op == ScalarOp::kConstant && instr(value).constant == 1 &&
           args[0].dtype() == args[1].dtype();
  };
  // Derivatives are full of these, and dropping them changes no bit.
  if ((op == ScalarOp::kMul || op == ScalarOp::kDiv) && is_one(args[1])) return args[0];
  if (op == ScalarOp::kMul && is_one(args[0])) return args[1];
  // Squares and cubes are products, as in PyTorch: a general power is many times slower.
  if (op == ScalarOp::kPow && instr(args[1]).op == ScalarOp::kConstant && IsFloat(args[0].dtype()) &&
      args[0].dtype() == args[1].dtype()) {
    const double exponent = instr(args[1]).constant;
    if (exponent == 2) return args[0] * args[0];
    if (exponent == 3) return args[0] * args[0] * args[0];
  }

  Instr result{.op = op,
               .dtype = InfoOf(op).family == Family::kComparison ? DType::kBool : args.back().dtype()};
  for (size_t i = 0; i < args.size(); ++i) result.args[i] = args[i].index;
  return Emit(result);
}

std::vector<Scalar> ExprBuilder::Inline(const Expr& expr, const std::vector<Scalar>& inputs) {
  std::vector<Scalar> values;
  for (Instr instr : expr.code) {
    for (int i = 0; i < ArityOf(instr.op); ++i) instr.args[i] = values[instr.args[i]].index;
    values.push_back(instr.op == ScalarOp::kInput ? inputs[instr.args[0]] : Emit(instr));
  }
  return values;
}

Expr ExprBuilder::Finish(const std::vector<Scalar>& results) const {
  Expr all{code_};
  for (const Scalar result : results) all.results.push_back(result.index);
  return Pruned(all);
}

Expr Pruned(const Expr& expr) {
  const std::vector<Instr>& code = expr.code;
  std::vector<bool> needed(code.size());
  for (const int result : expr.results) needed[result] = true;
  for (size_t index = code.size(); index-- > 0;) {
    for (int i = 0; needed[index] && i < ArityOf(code[index].op); ++i) needed[code[index].args[i]] = true;
  }
  Expr pruned;
  std::vector<int> renumbered(code.size());
  for (size_t index = 0; index < code.size(); ++index) {
    if (!needed[index]) continue;
    renumbered[index] = static_cast<int>(pruned.code.size());
    Instr& instr = pruned.code.emplace_back(code[index]);
    for (int i = 0; i < ArityOf(instr.op); ++i) instr.args[i] = renumbered[instr.args[i]];
  }
  for (const int result : expr.results) pruned.results.push_back(renumbered[result]);
  return pruned;
}

}  // namespace sluice
