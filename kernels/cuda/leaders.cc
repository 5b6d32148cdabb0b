#include "kernels/cuda/leaders.h"

#include <algorithm>
#include <cstdlib>

#include "kernels/cuda/conv_sizes.h"
#include "kernels/cuda/switches.h"

namespace sluice::cuda {
namespace {

// A smaller result is still in the cache for its reader. Tests lift the limit, to compare small models.
int64_t FewestLedElements() { return std::getenv("SLUICE_TEST_FUSE_ALL") != nullptr ? 1 : int64_t{1} << 22; }

constexpr ScalarOp kLedOps[] = {
    ScalarOp::kConstant,  ScalarOp::kAdd,  ScalarOp::kSub,     ScalarOp::kMul, ScalarOp::kDiv,
    ScalarOp::kNeg,       ScalarOp::kExp,  ScalarOp::kTanh,    ScalarOp::kErf, ScalarOp::kLogistic,
    ScalarOp::kNormalCdf, ScalarOp::kRelu, ScalarOp::kReluGrad};

bool MayLead(const KernelSpec& product) {
  const auto& epilogue = product.attrs.As<ops::Epilogue>();
  // Its sums down the columns are atomic.
  if (product.attrs.As<ops::Rounding>().repeatable || epilogue.relu || epilogue.gelu ||
      product.inputs.size() > 3)
    return false;
  const auto aligned = [&](const TensorType& type) {
    return SizeOf(type.dtype) == 2 && type.shape[1] % kWideHalves == 0;
  };
  if (!aligned(product.inputs[0]) || !aligned(product.inputs[1]) || !aligned(product.outputs[0]) ||
      product.inputs[0].size() == 0)
    return false;
  if (product.op == &ops::kMatMul) return true;
  const auto& attrs = product.attrs.As<ops::ConvAttrs>();
  // cuDNN fails to compile such a graph.
  if (product.op == &ops::kConvGradInput && attrs.strides != Shape{1, 1}) return false;
  return attrs.groups == 1 && SamplesInPart(product) == product.inputs[0].shape[0];
}

}  // namespace

bool SuitsCudnn(const ChainFormula& formula) {
  const auto suits = [&](const Instr& instr) {
    if (instr.op == ScalarOp::kCast)
      return IsFloat(instr.dtype) && IsFloat(formula.expr.code[instr.args[0]].dtype);
    if (instr.op != ScalarOp::kInput) return std::ranges::count(kLedOps, instr.op) > 0;
    // What meets the f32 residuals gains as much from joining the norm after it.
    const auto kind = formula.operands[instr.args[0]].kind;
    return IsFloat(instr.dtype) &&
           (kind == ChainFormula::Operand::Kind::kColumn ||
            (kind == ChainFormula::Operand::Kind::kStream && instr.dtype != DType::kF32));
  };
  return Enabled(Optimization::kEpilogues) && formula.rows * formula.width >= FewestLedElements() &&
         MayLead(*formula.leader) && !formula.SumsRows() && std::ranges::all_of(formula.expr.code, suits);
}

}  // namespace sluice::cuda
