#include "test/job/parallel/jobs.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace sluice::test {
namespace {

Example Classifier(const std::function<Value(const Scope&, Value)>& model, const Tensor& x, const Tensor& y,
                   const Optimizer& optimizer = kExampleSgd) {
  JobBuilder job = CpuJob([model](const Scope& scope, const Inputs& in) -> Outputs {
    const Value logits = model(scope, in["x"]);
    if (scope.training()) return {{"loss", CrossEntropy(logits, in["y"])}};
    return {{"logits", logits}, {"correct", CountCorrect(logits, in["y"])}};
  });
  job.Input("x", x.shape(), x.dtype()).Input("y", y.shape(), y.dtype()).Timeout(60);
  return {job.Minimize("loss", optimizer), {{"x", x}, {"y", y}}};
}

}  // namespace

Example Gpt2Example(const models::Gpt2Options& options, int64_t batch, const Optimizer& optimizer) {
  const auto tokens = [&](const std::string& name) {
    const Tensor flat = Labels(name, batch * options.context);
    const std::span<const int64_t> ids = flat.values<int64_t>();
    return Tensor::Of<int64_t>({batch, options.context}, {ids.begin(), ids.end()});
  };
  const Tensor targets = tokens("y");
  // Micro-batches and ranks then have different numbers of targets.
  std::fill_n(targets.values<int64_t>().begin(), options.context + 2, kIgnoredTarget);
  return Classifier([options](const Scope& scope, Value x) { return models::Gpt2(scope, x, options); },
                    tokens("x"), targets, optimizer);
}

Example VitExample() {
  constexpr models::VitOptions kOptions{.layers = 4,
                                        .heads = 3,
                                        .width = 12,
                                        .patch = 3,
                                        .image_size = 6,
                                        .classes = 10,
                                        .mlp_ratio = 1.25,
                                        .dropout = 0.1};
  Example example = Classifier([=](const Scope& scope, Value x) { return models::Vit(scope, x, kOptions); },
                               Noise("x", {6, 3, 6, 6}), Labels("y", 6));
  example.job.ClipGradients(0.5);
  return example;
}

Example ResNetExample(int64_t batch, int64_t width) {
  const models::ResNetOptions options{.depth = 18,
                                      .classes = 10,
                                      .blocks = {1, 1},
                                      .width = width,
                                      .stem = models::ResNetOptions::Stem::kCifar};
  return Classifier([=](const Scope& scope, Value x) { return models::ResNet(scope, x, options); },
                    Noise("x", {batch, 3, 6, 6}), Labels("y", batch), Sgd{.lr = 0.02, .momentum = 0.5});
}

Example MixtralExample() {
  Example example = Gpt2Example(kSmallGpt2, 6);
  example.job = CpuJob([](const Scope& scope, const Inputs& in) -> Outputs {
    models::LlamaOptions options{
        .layers = 4, .heads = 4, .kv_heads = 2, .width = 16, .mlp_width = 6, .vocab = 11, .experts = 6};
    std::vector<nn::Routing> routings;
    const Value logits = models::Llama(scope, in["x"], options, {}, &routings);
    if (scope.training()) return {{"loss", CrossEntropy(logits, in["y"]) + nn::BalancingLoss(routings)}};
    return {{"logits", logits}, {"correct", CountCorrect(logits, in["y"])}};
  });
  for (const auto& [name, tokens] : example.inputs) example.job.Input(name, tokens.shape(), DType::kI64);
  example.job.Minimize("loss", kExampleSgd).Timeout(60);
  return example;
}

Example OnnxExample() {
  const OnnxModel model = Must(OnnxModel::Load("test/job/onnx/exports/recipe.onnx", {"token"}));
  Example example =
      Classifier([model](const Scope& scope,
                         Value x) { return nn::Dropout(scope, model(scope, {{"x", x}}).at("y"), 0.2); },
                 Noise("x", {6, 3, 8, 8}), Labels("y", 6), Sgd{.lr = 0.02, .momentum = 0.5});
  example.job.SyncBatchNorm();
  return example;
}

Example CustomOpsExample(bool given_gradients) {
  using Values = std::vector<Value>;
  const CustomOp swish{.name = "swish",
                       .forward = [](const Values& x) { return x[0] * Sigmoid(x[0] * x[1]); },
                       .gradient =
                           [](const Values& x, Value /*y*/, Value dy) {
                             const Value gate = Sigmoid(x[0] * x[1]);
                             const Value slope = dy * x[0] * gate * (1 - gate);
                             return Gradients{dy * gate + slope * x[1], slope * x[0]};
                           }};
  const CustomOp dense{.name = "dense",
                       .forward = [](const Values& x) { return Tanh(MatMul(x[0], x[1])); },
                       .gradient =
                           [](const Values& x, Value y, Value dy) {
                             const Value inner = dy * (1 - y * y);
                             return Gradients{MatMul(inner, Transpose(x[1], {1, 0})),
                                              MatMul(Transpose(x[0], {1, 0}), inner)};
                           }};
  const auto apply = [=](const CustomOp& op, const Values& x) {
    return given_gradients ? op(x) : op.forward(x);
  };
  const auto model = [=](const Scope& scope, Value x) {
    for (int layer = 0; layer < 4; ++layer) {
      x = apply(dense, {x, (scope / layer).Parameter("weight", {7, 7}, Initializer::Normal(0, 0.6))});
      x = apply(swish, {x, (scope / layer).Parameter("beta", {7}, Initializer::Uniform(1, 2))});
    }
    return nn::Linear(scope / "head", x, 10);
  };
  return Classifier(model, Noise("x", {6, 7}), Labels("y", 6));
}

Tensors Train(const Example& example, const Parallel& parallel, const Cluster& cluster) {
  Program program = Must(JobBuilder(example.job).Parallelize(parallel).Compile(cluster));
  std::vector<Results> steps;
  steps.reserve(3);
  for (int step = 0; step < 3; ++step) steps.push_back(Must(program.Step(example.inputs)));
  const Results evaluated = Must(program.Evaluate(example.inputs));
  Tensors all = Must(program.Weights());
  for (size_t step = 0; step < steps.size(); ++step)
    all[absl::StrCat("loss ", step)] = Must(steps[step].Get("loss"));
  for (const char* name : {"logits", "correct"}) all[name] = Must(evaluated.Get(name));
  return all;
}

int CountLines(const PlanSummary& plan, std::string_view text) {
  int count = 0;
  for (const std::string_view line : absl::StrSplit(plan.listing, '\n'))
    count += absl::StrContains(line, text) ? 1 : 0;
  return count;
}

}  // namespace sluice::test
