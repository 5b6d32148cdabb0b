// The transformers through the C++ API. test/job/pytorch has their training against PyTorch's.
#include <cmath>
#include <numbers>

#include "test/job/api/support.h"

namespace sluice::test {
namespace {

using Layer = std::function<Value(const Scope&, Value)>;

constexpr models::Gpt2Options kGpt2{.layers = 2, .heads = 2, .width = 32, .context = 8, .vocab = 10};
constexpr models::VitOptions kVit{
    .layers = 1, .heads = 2, .width = 32, .patch = 2, .image_size = 4, .classes = 10};

Layer Gpt2(const models::Gpt2Options& options = kGpt2) {
  return [options](const Scope& scope, Value x) { return models::Gpt2(scope, x, options); };
}

Layer Vit(const models::VitOptions& options = kVit) {
  return [options](const Scope& scope, Value x) { return models::Vit(scope, x, options); };
}

JobBuilder JobOf(const Layer& layer, const Shape& shape, DType dtype) {
  const Model model = [layer](const Scope& scope, const Inputs& in) -> Outputs {
    const Value y = layer(scope, in["x"]);
    return {{"y", y}, {"loss", Mean(y)}};
  };
  return CpuJob(model).Input("x", shape, dtype);
}

Program Compile(const Layer& layer, const Tensor& x) {
  return Must(JobOf(layer, x.shape(), x.dtype()).Compile());
}

std::vector<double> Evaluate(Program& program, const Tensor& x) {
  return ValuesOf(Must(Must(program.Evaluate({{"x", x}})).Get("y")));
}

Tensor Sentence() { return Tensor::Of<int64_t>({1, 5}, {3, 1, 4, 1, 5}); }

TEST(Gelu, FollowsItsFormulasFarIntoBothTails) {
  const Tensor x = Tensor::Of<float>({8}, {-1e10, -6, -2.7, -0.5, 0, 1, 2.7, 1e10});
  Program exact = Compile([](const Scope&, Value v) { return nn::Gelu(v); }, x);
  Program approximate = Compile([](const Scope&, Value v) { return nn::Gelu(v, nn::GeluForm::kTanh); }, x);
  for (int i = 0; i < x.size(); ++i) {
    const double v = x.At(i);
    const double inner = std::sqrt(2 / std::numbers::pi) * (v + 0.044715 * std::pow(v, 3));
    EXPECT_NEAR(Evaluate(exact, x)[i], v * std::erfc(-v / std::numbers::sqrt2) / 2, 1e-6) << v;
    EXPECT_NEAR(Evaluate(approximate, x)[i], v * (1 + std::tanh(inner)) / 2, 1e-6) << v;
  }
}

TEST(Transformers, DefaultsHaveThePublishedCountsOfParameters) {
  EXPECT_EQ(Must(JobOf(Gpt2({}), {1, 1024}, DType::kI64).Plan()).variable_bytes / 4096, 124'439'808 / 1024);
  EXPECT_EQ(Must(JobOf(Vit({}), {1, 3, 224, 224}, DType::kF32).Plan()).variable_bytes / 4096,
            86'567'656 / 1024);
}

TEST(Transformers, StartAsHuggingFacesAndTimmsDo) {
  Tensors weights = Must(Compile(Gpt2(), Sentence()).Weights());
  weights.merge(Must(Compile(Vit(), Noise("x", {1, 3, 4, 4})).Weights()));
  const std::pair<std::string, double> root_mean_squares[] = {{"transformer.wte.weight", 0.02},
                                                              {"transformer.wpe.weight", 0.02},
                                                              {"transformer.h.1.attn.c_attn.weight", 0.02},
                                                              {"transformer.h.1.attn.c_proj.weight", 0.01},
                                                              {"transformer.h.1.mlp.c_fc.weight", 0.02},
                                                              {"transformer.h.1.mlp.c_proj.weight", 0.01},
                                                              {"transformer.h.1.mlp.c_proj.bias", 0},
                                                              {"transformer.ln_f.weight", 1},
                                                              {"cls_token", 1e-6},
                                                              {"pos_embed", 0.02},
                                                              {"patch_embed.proj.weight", 1.0 / 6},
                                                              {"blocks.0.mlp.fc2.weight", 0.02},
                                                              {"head.bias", 0}};
  for (const auto& [name, expected] : root_mean_squares) {
    double squares = 0;
    for (const double value : ValuesOf(weights.at(name))) squares += value * value;
    const auto count = static_cast<double>(weights.at(name).size());
    EXPECT_NEAR(std::sqrt(squares / count), expected, 3 * expected / std::sqrt(count)) << name;
  }
}

TEST(Transformers, DropoutChangesEachTrainingStepButNoEvaluation) {
  models::Gpt2Options gpt2 = kGpt2;
  models::VitOptions vit = kVit;
  gpt2.dropout = vit.dropout = 0.3;
  const auto attention = [](double dropout) {
    return [dropout](const Scope& scope, Value x) {
      const Value q = x * scope.Parameter("gain", {}, Initializer::Constant(1));
      return nn::Attention(scope, q, x, x, {.dropout = dropout});
    };
  };
  const Tensor images = Noise("x", {1, 3, 4, 4});
  const std::tuple<Layer, Layer, Tensor> cases[] = {
      {Gpt2(gpt2), Gpt2(), Sentence()}, {Vit(vit), Vit(), images}, {attention(0.3), attention(0), images}};
  for (const auto& [dropping, plain, x] : cases) {
    Program program = Must(JobOf(dropping, x.shape(), x.dtype()).Minimize("loss", Sgd{.lr = 0}).Compile());
    const Tensor first = Must(Must(program.Step({{"x", x}})).Get("y"));
    const Tensor second = Must(Must(program.Step({{"x", x}})).Get("y"));
    EXPECT_FALSE(Near({{"y", first}}, {{"y", second}}, 1e-3));
    Program reference = Compile(plain, x);
    EXPECT_EQ(Evaluate(program, x), Evaluate(reference, x));
  }
}

TEST(Transformers, RefuseSizesThatDoNotFit) {
  const auto tokens = [](const Layer& layer, const Shape& shape = {1, 8}, DType dtype = DType::kI64) {
    return JobOf(layer, shape, dtype).Plan().status();
  };
  const auto images = [&](const Layer& layer, const Shape& shape = {1, 3, 224, 224}) {
    return tokens(layer, shape, DType::kF32);
  };
  EXPECT_TRUE(Refused(tokens(Gpt2({.heads = 5})), {"width 768", "5 heads", "divide"}));
  EXPECT_TRUE(Refused(tokens(Gpt2({.heads = 0})), {"`heads` is 0"}));
  EXPECT_TRUE(Refused(tokens(Gpt2({.layers = 0})), {"0 layers"}));
  EXPECT_TRUE(Refused(tokens(Gpt2({.dropout = 1})), {"`dropout` is 1"}));
  EXPECT_TRUE(Refused(tokens(Gpt2(), {1, 9}), {"sequences of 9", "`context` is 8"}));
  EXPECT_TRUE(Refused(tokens(Gpt2(), {8}), {"i64[8]", "[N,T]"}));
  EXPECT_TRUE(Refused(images(Gpt2(), {1, 8}), {"f32[1,8]", "integer"}));
  EXPECT_TRUE(Refused(images(Vit({.patch = 15})), {"224", "15", "divide"}));
  EXPECT_TRUE(Refused(images(Vit({.mlp_ratio = NAN})), {"mlp_ratio"}));
  EXPECT_TRUE(Refused(images(Vit(), {1, 3, 4, 6}), {"4x6", "`image_size` is 4"}));
  EXPECT_TRUE(Refused(images(Vit(), {1, 1, 4, 4}), {"1 channels", "`channels` is 3"}));
  EXPECT_TRUE(Refused(images([](const Scope& s, Value x) { return nn::Embedding(s, x, 2, 2); }),
                      {"f32", "integers"}));
  EXPECT_TRUE(
      Refused(images([](const Scope& s, Value x) { return nn::RmsNorm(s, x, {.eps = -1}); }), {"eps is -1"}));
  EXPECT_TRUE(Refused(tokens([](const Scope&, Value x) { return nn::Gelu(x); }), {"Gelu", "i64"}));
  EXPECT_TRUE(
      Refused(images([](const Scope& s, Value x) { return nn::Attention(s, x, x, x, {.dropout = 2}); }),
              {"dropout is 2"}));
}

TEST(Gpt2, RefusesATokenBeyondItsVocabulary) {
  const Tensor x = Tensor::Of<int64_t>({2, 1}, {9, 10});
  EXPECT_TRUE(Refused(Compile(Gpt2(), x).Evaluate({{"x", x}}).status(), {"10 in sample 1"}));
  const Tensor negative = Tensor::Of<int64_t>({2, 1}, {-1, 9});
  EXPECT_TRUE(Refused(Compile(Gpt2(), x).Evaluate({{"x", negative}}).status(), {"-1 in sample 0"}));
}

class Gpt2Weights : public testing::Test {
 protected:
  void SetUp() override {
    for (const auto& [name, tensor] : Must(program_.Weights())) own_[name] = Noise(name, tensor.shape());
  }

  // With `prefix` in place of "transformer.".
  Tensors Renamed(const std::string& prefix) const {
    Tensors renamed;
    for (const auto& [name, tensor] : own_) renamed[prefix + name.substr(name.find('.') + 1)] = tensor;
    return renamed;
  }

  testing::AssertionResult Loads(const Tensors& weights) {
    Program fresh = Compile(Gpt2(), Sentence());
    Must(fresh.SetWeights(weights));
    return Near(Must(fresh.Weights()), own_, 0);
  }

  Program program_ = Compile(Gpt2(), Sentence());
  Tensors own_;
};

TEST_F(Gpt2Weights, LoadWithOrWithoutPrefixHeadAndMasks) {
  for (const auto& [prefix, head] : {std::pair<std::string, std::string>{"", "lm_head.weight"},
                                     {"transformer.", "lm_head.weight"},
                                     {"_orig_mod.transformer.", "_orig_mod.lm_head.weight"}}) {
    Tensors weights = Renamed(prefix);
    weights[prefix + "h.1.attn.bias"] = Tensor(DType::kBool, {1, 1, 8, 8});
    weights[prefix + "h.0.attn.masked_bias"] = Tensor(DType::kF32, {});
    EXPECT_TRUE(Loads(weights));
    weights[head] = own_.at("transformer.wte.weight");
    EXPECT_TRUE(Loads(weights));
    weights.erase(prefix + "wte.weight");  // As safetensors' save_model does.
    EXPECT_TRUE(Loads(weights));
  }
}

TEST_F(Gpt2Weights, AnythingElseIsRefused) {
  const auto with = [&](const std::string& name, const Shape& shape) {
    Tensors weights = Renamed("");
    weights[name] = Noise("other", shape);
    return program_.SetWeights(weights);
  };
  EXPECT_TRUE(Refused(with("lm_head.weight", {10, 32}), {"lm_head.weight differs", "tied"}));
  EXPECT_TRUE(Refused(with("h.2.attn.bias", {1}), {"not in the model: h.2.attn.bias"}));
  EXPECT_TRUE(Refused(with("transformer.wpe.weight", {8, 32}), {"not in the model", "wpe.weight"}));
  EXPECT_TRUE(Refused(with("h.0.attn.c_attn.weight", {96, 32}), {"[96,32]", "[32,96]"}));
}

}  // namespace
}  // namespace sluice::test
