// The element types that ONNX's specification gives each operator's inputs, in any opset that we read. On
// others a lowering might compute something, such as a CumSum of bools that stops at 1, but nothing says
// what.
#include <algorithm>
#include <map>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/status.h"
#include "job/onnx/operators.h"

namespace sluice::onnx {
namespace {

using enum DType;

std::vector<DType> TypesOf(char letter) {
  switch (letter) {
    case 'f':
      return {kF32, kF16, kBF16};
    case 'p':  // Floats or pixels.
      return {kF32, kF16, kBF16, kU8};
    case 's':  // Signed numbers.
      return {kF32, kF16, kBF16, kI64, kI32};
    case 'n':  // Numbers.
      return {kF32, kF16, kBF16, kI64, kI32, kU8};
    case 'i':
      return {kI64, kI32};
    case 'l':
      return {kI64};
    case 'j':
      return {kI32};
    case 'b':
      return {kBool};
    default:  // 'a'
      return {kF32, kF16, kBF16, kI64, kI32, kU8, kBool};
  }
}

struct Group {
  std::string_view inputs;  // A letter for each. The last stands for any further ones.
  std::string_view operators;
};

constexpr Group kGroups[] = {
    {"a",
     "Cast CastLike Concat ConcatFromSequence Constant DepthToSpace Equal EyeLike Flatten Identity NonZero "
     "RandomNormal RandomNormalLike RandomUniform RandomUniformLike SequenceConstruct SequenceEmpty "
     "SequenceLength Shape Size SpaceToDepth Transpose sluice.Align sluice.Detach"},
    {"aai", "SequenceInsert"},
    {"ab", "Compress"},
    {"af", "GridSample"},
    {"affl", "Resize"},
    {"ai", "Gather GatherElements SequenceAt SequenceErase Slice SplitToSequence"},
    {"aia", "ScatterElements"},
    {"al", "Col2Im Expand GatherND ReduceMax ReduceMin Reshape Split Squeeze Tile Trilu Unsqueeze"},
    {"ala", "ScatterND"},
    {"alai", "Pad"},
    {"b", "And If Not Or Xor"},
    {"ba", "Where"},
    {"f",
     "Acos Acosh Asin Asinh Atan Atanh AveragePool BatchNormalization Bernoulli Ceil Celu Conv ConvTranspose "
     "Cos Cosh Elu Erf Exp Floor Gelu GlobalAveragePool GlobalMaxPool GroupNormalization HardSigmoid "
     "HardSwish Hardmax InstanceNormalization IsInf IsNaN LRN LayerNormalization LeakyRelu Log LogSoftmax "
     "Mean Mish Multinomial RMSNormalization Reciprocal Round Selu Sigmoid Sin Sinh Softmax Softplus "
     "Softsign Sqrt Sum Swish Tan Tanh ThresholdedRelu"},
    {"ffb", "Dropout"},
    {"fffa", "Attention"},
    {"ffffjf", "GRU LSTM RNN"},
    {"fffl", "RotaryEmbedding"},
    {"ffl", "RoiAlign"},
    {"fflf", "NonMaxSuppression"},
    {"fif", "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss"},
    {"fl", "AffineGrid"},
    {"l", "ConstantOfShape"},
    {"lba", "Loop"},
    {"n",
     "Abs Add ArgMax ArgMin Clip Div Einsum Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Shrink "
     "Sign Sub"},
    {"nl", "TopK"},
    {"nna", "OneHot"},
    {"p", "MaxPool"},
    {"s", "Gemm MatMul Neg PRelu Range Relu"},
    {"si", "CumSum"},
    {"sl", "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceProd ReduceSum ReduceSumSquare"},
    {"sn", "Pow"},
};

}  // namespace

absl::Status CheckElementType(const Operator& op, size_t input, DType dtype) {
  static const auto* const kLetters = [] {
    auto* letters = new std::map<std::string_view, std::string_view>;
    for (const Group& group : kGroups) {
      for (const std::string_view name : absl::StrSplit(group.operators, ' '))
        (*letters)[name] = group.inputs;
    }
    return letters;
  }();
  const std::string_view letters = kLetters->at(op.name);
  const std::vector<DType> allowed = TypesOf(letters[std::min(input, letters.size() - 1)]);
  if (std::ranges::count(allowed, dtype) > 0) return absl::OkStatus();
  const auto print = [](std::string* out, DType each) { out->append(NameOf(each)); };
  return Invalid("its input ", input, " is ", NameOf(dtype), ", but ONNX defines ", op.name, " only for ",
                 absl::StrJoin(allowed, ", ", print), " there; cast that tensor in the model");
}

}  // namespace sluice::onnx
