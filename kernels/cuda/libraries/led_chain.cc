#include "kernels/cuda/libraries/led_chain.h"

#include <map>
#include <numbers>

#include "kernels/cuda/libraries/conv.h"
#include "kernels/cuda/libraries/epilogue.h"

namespace sluice::cuda {
namespace {

using Form = OperationGraph::Form;
using GraphTensor = OperationGraph::Tensor;

// cuDNN takes a second or so to compile each.
constexpr int kMostCompiled = 3;

const std::map<ScalarOp, cudnnPointwiseMode_t> kPointwiseModes = {
    {ScalarOp::kAdd, CUDNN_POINTWISE_ADD},
    {ScalarOp::kSub, CUDNN_POINTWISE_SUB},
    {ScalarOp::kMul, CUDNN_POINTWISE_MUL},
    {ScalarOp::kDiv, CUDNN_POINTWISE_DIV},
    {ScalarOp::kNeg, CUDNN_POINTWISE_NEG},
    {ScalarOp::kExp, CUDNN_POINTWISE_EXP},
    {ScalarOp::kTanh, CUDNN_POINTWISE_TANH_FWD},
    {ScalarOp::kErf, CUDNN_POINTWISE_ERF},
    {ScalarOp::kLogistic, CUDNN_POINTWISE_SIGMOID_FWD},
    {ScalarOp::kRelu, CUDNN_POINTWISE_RELU_FWD}};

// Nothing is rounded until it is stored.
class GraphWriter {
 public:
  GraphWriter(const Preparation& preparation, const ChainFormula& formula)
      : graph_(preparation, *formula.leader, formula.kept_bytes),
        formula_(formula),
        leader_(*formula.leader) {}

  absl::StatusOr<std::vector<Candidate>> Engines() && {
    for (const Instr& instr : formula_.expr.code) values_.push_back(ValueOf(instr));
    Place sums = formula_.partials;
    for (size_t i = 0; i < formula_.results.size(); ++i) {
      const int value = formula_.expr.results[i];
      if (formula_.results[i].kind == ChainFormula::Result::Kind::kStream) {
        graph_.Pointwise(CUDNN_POINTWISE_IDENTITY, {values_[value]},
                         graph_.At(formula_.results[i].place, Whole(formula_.expr.code[value].dtype)));
      } else {
        graph_.Sum(values_[value], graph_.At(sums, Column(DType::kF32)));
        sums = sums.After(formula_.width * SizeOf(DType::kF32));
      }
    }
    return graph_.Engines();
  }

 private:
  bool Multiplies() const { return leader_.op == &ops::kMatMul; }

  static Form Matrix(const TensorType& type, bool transposed = false) {
    Form form = Form::Of({type.dtype, {1, type.shape[0], type.shape[1]}});
    if (!transposed) return form;
    std::swap(form.shape[1], form.shape[2]);
    std::swap(form.strides[1], form.strides[2]);
    return form;
  }
  Form Whole(DType dtype) const {
    return (Multiplies() ? Matrix(leader_.outputs[0]) : Form::Of(leader_.outputs[0])).As(dtype);
  }
  Form Column(DType dtype) const {
    return Multiplies() ? Matrix({dtype, {1, formula_.width}})
                        : Form::Of({dtype, {1, formula_.width, 1, 1}, Layout::ChannelsLast(4)});
  }

  GraphTensor Constant(double value) { return graph_.Constant(value, Multiplies() ? 3 : 4); }
  GraphTensor Map(cudnnPointwiseMode_t mode, const std::vector<GraphTensor>& operands,
                  DType dtype = DType::kF32) {
    return graph_.Pointwise(mode, operands, graph_.Virtual(Whole(dtype)));
  }

  GraphTensor Product() {
    const std::vector<Place>& places = formula_.leader_inputs;
    GraphTensor product = graph_.Virtual(Whole(DType::kF32));
    if (Multiplies()) {
      const auto& transposes = leader_.attrs.As<ops::Transposes>();
      const GraphTensor a = graph_.At(places[0], Matrix(leader_.inputs[0], transposes.a));
      graph_.MatMul(a, graph_.At(places[1], Matrix(leader_.inputs[1], transposes.b)), product);
    } else {
      AddConvolution(graph_, leader_, places[0], places[1], product);
    }
    if (!Epilogue(leader_).bias) return product;
    return Map(CUDNN_POINTWISE_ADD,
               {product, graph_.At(places[Epilogue::kBias], Column(leader_.outputs[0].dtype))});
  }

  GraphTensor ValueOf(const Instr& instr) {
    std::vector<GraphTensor> x;
    x.reserve(ArityOf(instr.op));
    for (int i = 0; i < ArityOf(instr.op); ++i) x.push_back(values_[instr.args[i]]);
    switch (instr.op) {
      case ScalarOp::kInput: {
        if (instr.args[0] == 0) return Product();
        const ChainFormula::Operand& operand = formula_.operands[instr.args[0]];
        return graph_.At(operand.place, operand.kind == ChainFormula::Operand::Kind::kStream
                                            ? Whole(instr.dtype)
                                            : Column(instr.dtype));
      }
      case ScalarOp::kConstant:
        return Constant(instr.constant);
      case ScalarOp::kCast:
        return x[0];
      case ScalarOp::kNormalCdf: {
        const GraphTensor odd =
            Map(CUDNN_POINTWISE_ERF, {Map(CUDNN_POINTWISE_MUL, {x[0], Constant(std::numbers::sqrt2 / 2)})});
        const GraphTensor half = Map(CUDNN_POINTWISE_MUL, {odd, Constant(0.5)});
        return Map(CUDNN_POINTWISE_ADD, {half, Constant(0.5)});
      }
      case ScalarOp::kReluGrad: {
        const GraphTensor off = Map(CUDNN_POINTWISE_CMP_LE, {x[1], Constant(0)}, DType::kBool);
        return Map(CUDNN_POINTWISE_BINARY_SELECT, {Constant(0), x[0], off});
      }
      default:
        return Map(kPointwiseModes.at(instr.op), x);
    }
  }

  OperationGraph graph_;
  const ChainFormula& formula_;
  const KernelSpec& leader_;
  std::vector<GraphTensor> values_;
};

}  // namespace

absl::StatusOr<Launcher> FusedOrApart(const Preparation& preparation, const ChainFormula& formula,
                                      const std::function<Launcher(const Launcher&)>& complete,
                                      Preparing apart) {
  const auto fused = [&]() -> absl::StatusOr<std::vector<Candidate>> {
    ASSIGN_OR_RETURN(std::vector<Candidate> engines, GraphWriter(preparation, formula).Engines());
    const int64_t sum_bytes = formula.column_sums() * formula.width * SizeOf(DType::kF32);
    const auto compiled = std::make_shared<int>();
    for (Candidate& engine : engines) {
      engine.prepare = [&complete, compiled, sum_bytes, sums = formula.partials,
                        prepare = engine.prepare]() -> absl::StatusOr<Launcher> {
        if (*compiled == kMostCompiled) return Failed("enough engines have been compiled");
        ASSIGN_OR_RETURN(const Launcher run, prepare());
        ++*compiled;
        return complete([=](CudaStream& stream, const KernelArgs& args) {
          // cuDNN adds to them.
          RETURN_IF_ERROR(stream.Zero(AddressOf(sums, args), sum_bytes));
          return run(stream, args);
        });
      };
    }
    return engines;
  };
  return FusedOrNot(preparation, CudnnName(), fused, std::move(apart));
}

}  // namespace sluice::cuda
