// relu(product + bias + residual), or any part of it, also with views in between. Library epilogues may also
// have GELU.
#include <algorithm>
#include <ranges>

#include "core/ops/build.h"
#include "core/ops/ops.h"
#include "scheduler/fusion/passes.h"
#include "scheduler/rewrite/channels.h"
#include "scheduler/rewrite/patterns.h"

namespace sluice {
namespace {

// What an elementwise node adds to `value`, if that is all that it does. With `casts`, it may add 16-bit
// floats by way of f32.
std::optional<ValueId> TermAddedTo(const Node& node, ValueId value, bool casts) {
  if (node.op != &ops::kElementwise || node.outputs.size() != 1 || node.inputs.size() != 2 ||
      node.inputs[0] == node.inputs[1]) {
    return std::nullopt;
  }
  const Expr& expr = node.attrs.As<Expr>();
  const auto uncast = [&](int index) {
    const Instr& instr = expr.code[index];
    return casts && instr.op == ScalarOp::kCast ? expr.code[instr.args[0]] : instr;
  };
  const Instr sum = uncast(expr.results[0]);
  const auto is_input = [&](int arg) { return uncast(sum.args[arg]).op == ScalarOp::kInput; };
  const bool floats = std::ranges::all_of(expr.code, [](const Instr& instr) { return IsFloat(instr.dtype); });
  if (sum.op != ScalarOp::kAdd || !is_input(0) || !is_input(1) || !floats) return std::nullopt;
  return node.inputs[node.inputs[0] == value ? 1 : 0];
}

bool IsTanhGelu(const Graph& graph, const Node& node) {
  if (node.op != &ops::kElementwise || node.inputs.size() != 1) return false;
  const TensorType x = graph.type(node.inputs[0]);
  ExprBuilder builder;
  return graph.type(node.outputs[0]) == x &&
         node.attrs.As<Expr>() ==
             builder.Finish({ops::Gelu(builder.Input(0, x.dtype), /*approximate=*/true)});
}

// Undoes `views` on a value of the type that they end in.
ValueId ViewBackwards(const Rewriter& rewriter, const std::vector<int>& views, ValueId value) {
  Graph& graph = rewriter.graph();
  for (const int index : std::views::reverse(views)) {
    // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): adding a node moves the list.
    const Node view = rewriter.node(index);
    const TensorType type = graph.type(view.inputs[0]);
    if (view.op == &ops::kTranspose) {
      Shape inverse(type.shape.size());
      for (int64_t axis = 0; axis < type.rank(); ++axis)
        inverse[view.attrs.As<ops::TransposeAttrs>().order[axis]] = axis;
      value = ops::Transpose(graph, value, inverse);
    } else {
      value = graph.Add(ops::kReshape, {value}, ops::ReshapeAttrs{type.shape});
    }
    graph.info(value).type.layout = type.layout;
  }
  return value;
}

// Applies `views` to another value of the type that they start from.
ValueId ViewForwards(const Rewriter& rewriter, const std::vector<int>& views, ValueId value) {
  Graph& graph = rewriter.graph();
  for (const int index : views) {
    // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): adding a node moves the list.
    const Node view = rewriter.node(index);
    value = graph.Add(*view.op, {value}, view.attrs);
    graph.info(value).type.layout = graph.type(view.outputs[0]).layout;
  }
  return value;
}

bool IsGradient(const Node& product) {
  return product.origin.role != Role::kForward && !product.origin.recomputed;
}

// Gives one product its epilogue.
class Absorber {
 public:
  Absorber(Rewriter& rewriter, int index, ChannelTrail trail, bool library)
      : rewriter_(rewriter),
        graph_(rewriter.graph()),
        index_(index),
        product_(rewriter.node(index)),
        trail_(std::move(trail)),
        library_(library) {}

  void Run() {
    while (const std::optional<int> next = trail_.NextMap()) {
      const bool relu = ops::SoleScalarOp(graph_, rewriter_.node(*next)) == ScalarOp::kRelu;
      if (!relu && !TakeTerm(*next)) break;
      rewriter_.Bypass(*next, trail_.value());
      if (!relu) continue;
      epilogue().relu = true;
      break;
    }
    if (library_) FinishForLibrary();
    if (product_.inputs.size() > 2)
      ConvertBias(library_ ? graph_.type(product_.outputs[0]).dtype : DType::kF32);
    rewriter_.Replace(index_, std::move(product_));
  }

 private:
  ops::Epilogue& epilogue() { return product_.attrs.As<ops::Epilogue>(); }

  void Append(Rate rate, const std::function<ValueId()>& build) {
    product_.inputs.push_back(rewriter_.Insert(index_, rate, build));
  }

  // The bias or the residual, if node `next` adds one.
  bool TakeTerm(int next) {
    const bool casts = library_ || graph_.type(product_.outputs[0]).dtype != DType::kF32;
    const std::optional<ValueId> term = TermAddedTo(rewriter_.node(next), trail_.value(), casts);
    if (!term) return false;
    const bool plain = product_.inputs.size() == 2;
    // To wait for the term would keep this gradient's operands alive.
    if (IsGradient(product_) && rewriter_.producer(*term) > index_) return false;
    const Shape vector{trail_.channels()};
    if (plain && trail_.IsPerChannel(*term) && graph_.type(*term).size() == vector[0]) {
      const Rate rate = casts && rewriter_.IsConstant(*term) ? Rate::kOnce : product_.origin.rate;
      Append(rate, [&] { return ops::Reshape(graph_, *term, vector); });
      return true;
    }
    if (product_.inputs.size() == 4 || graph_.type(*term) != graph_.type(rewriter_.node(next).outputs[0]))
      return false;
    if (plain) Append(Rate::kOnce, [&] { return ops::Fill(graph_, vector, DType::kF32, 0); });
    Append(product_.origin.rate, [&] { return ViewBackwards(rewriter_, trail_.views(), *term); });
    return true;
  }

  // In mixed precision, a 16-bit product may be added to a residual in f32.
  void TakeWideResidual() {
    const std::optional<int> next = rewriter_.SoleReader(trail_.value());
    if (!next || !RunTogether(rewriter_.node(*next).origin, product_.origin)) return;
    const TensorType narrow = graph_.type(trail_.value());
    const TensorType wide{DType::kF32, narrow.shape, narrow.layout};
    const std::optional<ValueId> term = TermAddedTo(rewriter_.node(*next), trail_.value(), library_);
    if (!term || narrow == wide || graph_.type(*term) != wide ||
        graph_.type(rewriter_.node(*next).outputs[0]) != wide || product_.inputs.size() == 4 ||
        !TakeTerm(*next)) {
      return;
    }
    product_.attrs.As<ops::Rounding>().f32_result = true;
    graph_.info(product_.outputs[0]).type.dtype = DType::kF32;
    for (const int view : trail_.views())
      graph_.info(rewriter_.node(view).outputs[0]).type.dtype = DType::kF32;
    rewriter_.Bypass(*next, trail_.value());
  }

  void TakeGelu() {
    // cuBLASLt does not say how exact its tanh is.
    if (graph_.type(product_.inputs[0]).dtype == DType::kF32 && !product_.attrs.As<ops::Rounding>().tf32)
      return;
    const std::set<int>& readers = rewriter_.readers(trail_.value());
    const auto found = std::ranges::find_if(readers, [&](int reader) {
      return reader != Graph::kResult && RunTogether(rewriter_.node(reader).origin, product_.origin) &&
             IsTanhGelu(graph_, rewriter_.node(reader));
    });
    if (found == readers.end()) return;
    const int gelu = *found;
    epilogue().gelu = true;
    if (readers.size() == 1) return rewriter_.Bypass(gelu, trail_.value());
    // The others, such as the gradient, go on reading the sum.
    epilogue().keeps_sum = true;
    rewriter_.Bypass(gelu, rewriter_.Insert(index_, product_.origin.rate, [&] {
      product_.outputs.insert(product_.outputs.begin(), graph_.NewValue(graph_.type(product_.outputs[0])));
      return ViewForwards(rewriter_, trail_.views(), product_.outputs[0]);
    }));
  }

  void FinishForLibrary() {
    if (product_.op == &ops::kMatMul && !epilogue().relu) {
      TakeWideResidual();
      TakeGelu();
    }
    if (product_.inputs.size() > 3) epilogue().apart = true;
  }

  void ConvertBias(DType dtype) {
    const ValueId bias = product_.inputs[2];
    product_.inputs[2] =
        rewriter_.Insert(index_, rewriter_.IsConstant(bias) ? Rate::kOnce : product_.origin.rate,
                         [&] { return ops::Convert(graph_, bias, dtype); });
  }

  Rewriter& rewriter_;
  Graph& graph_;
  int index_;
  Node product_;
  ChannelTrail trail_;
  bool library_;
};

void AbsorbOwn(Rewriter& rewriter, int index) {
  const Node& product = rewriter.node(index);
  // Of the backward pass, only an image's gradient gains: a sum with another path's then hides in the
  // product.
  if (IsGradient(product) &&
      (product.op != &ops::kConvGradInput || product.attrs.As<ops::ConvAttrs>().groups > 1))
    return;
  if (const std::optional<ChannelTrail> trail = ChannelTrail::From(rewriter, index))
    Absorber(rewriter, index, *trail, /*library=*/false).Run();
}

void AbsorbForLibrary(Rewriter& rewriter, int index) {
  const Node& product = rewriter.node(index);
  if (IsGradient(product) || product.attrs.As<ops::Rounding>().f32_result) return;
  if (const std::optional<ChannelTrail> trail = ChannelTrail::From(rewriter, index))
    Absorber(rewriter, index, *trail, /*library=*/true).Run();
}

constexpr Pattern kOwnPatterns[] = {
    {&ops::kConv, AbsorbOwn}, {&ops::kConvGradInput, AbsorbOwn}, {&ops::kMatMul, AbsorbOwn}};
constexpr Pattern kLibraryPatterns[] = {{&ops::kConv, AbsorbForLibrary}, {&ops::kMatMul, AbsorbForLibrary}};

}  // namespace

void AbsorbEpilogues(Graph& graph, const Target& target) {
  const Target::Properties& has = target.properties();
  if (!has.epilogues) return;
  ApplyPatterns(graph, has.library_epilogues ? std::span<const Pattern>(kLibraryPatterns) : kOwnPatterns);
}

}  // namespace sluice
