// Attention as exporters spell it: which forms become the attention op, and that all keep their values.
#include <gtest/gtest.h>

#include <cmath>
#include <filesystem>
#include <limits>
#include <numeric>

#include "absl/strings/match.h"
#include "test/job/files/scratch.h"
#include "test/job/onnx/model_file.h"

namespace sluice::test {
namespace {

constexpr int64_t kLength = 5;
constexpr int64_t kSize = 4;
constexpr float kScale = 0.25;

// What is added to the scaled score of a query and a key.
using Mask = float (*)(int64_t query, int64_t key);

float Nothing(int64_t /*query*/, int64_t /*key*/) { return 0; }
float Causal(int64_t query, int64_t key) { return key <= query ? 0 : -INFINITY; }
float OneAhead(int64_t query, int64_t key) { return Causal(query + 1, key); }
float LeftPadded(int64_t query, int64_t key) { return key < 2 ? -INFINITY : Causal(query, key); }
float Window(int64_t query, int64_t key) { return key > query - 2 ? Causal(query, key) : -INFINITY; }
float Mild(int64_t query, int64_t key) { return key <= query ? 0 : -2; }

Tensor Number(float value) { return Tensor::Of<float>({}, {value}); }

Tensor MatrixOf(Mask mask) {
  Tensor matrix(DType::kF32, {kLength, kLength});
  for (int64_t i = 0; i < matrix.size(); ++i) matrix.values<float>()[i] = mask(i / kLength, i % kLength);
  return matrix;
}

Tensor Attend(const Tensors& in, Mask mask) {
  Tensor y(DType::kF32, in.at("q").shape());
  for (int64_t row = 0; row < y.size() / kSize; ++row) {
    const int64_t first = row / kLength * kLength;
    std::vector<double> sums(kSize);
    double total = 0;
    for (int64_t key = 0; key < kLength; ++key) {
      double score = mask(row - first, key);
      for (int64_t i = 0; i < kSize; ++i)
        score += kScale * in.at("q").At(row * kSize + i) * in.at("k").At((first + key) * kSize + i);
      total += std::exp(score);
      for (int64_t i = 0; i < kSize; ++i)
        sums[i] += std::exp(score) * in.at("v").At((first + key) * kSize + i);
    }
    for (int64_t i = 0; i < kSize; ++i) y.values<float>()[row * kSize + i] = total == 0 ? 0 : sums[i] / total;
  }
  return y;
}

class OnnxAttention : public ScratchTest {
 protected:
  static ModelFile Operands(const Shape& shape = {-1, 2, kLength, kSize}) {
    ModelFile file(23);
    for (const char* name : {"q", "k", "v"}) file.Input(name, shape);
    return file;
  }
  // Up to "scores".
  static ModelFile Scores(const Shape& shape = {-1, 2, kLength, kSize}) {
    ModelFile file = Operands(shape).Store("divisor", Number(1 / kScale));
    file.Node("Transpose", {"k"}, {"kt"}, {{"perm", shape.size() == 3 ? Shape{0, 2, 1} : Shape{0, 1, 3, 2}}});
    return file.Node("MatMul", {"q", "kt"}, {"products"}).Node("Div", {"products", "divisor"}, {"scores"});
  }
  static ModelFile Finish(ModelFile file, const std::string& scores = "masked") {
    return file.Node("Softmax", {scores}, {"weights"}).Node("MatMul", {"weights", "v"});
  }

  static std::string Dumps() {
    std::string dumps;
    for (const std::string& name : ListFolder("passes")) {
      if (name.ends_with("patterns.txt")) dumps += ReadBytes("passes/" + name);
    }
    return dumps;
  }

  // Checks the values too.
  static bool BecomesTheOp(const ModelFile& file, Mask mask, const Shape& shape = {3, 2, kLength, kSize}) {
    Tensors inputs;
    for (const char* name : {"q", "k", "v"}) inputs[name] = Noise(name, shape);
    std::filesystem::remove_all("passes");
    JobBuilder job = Must(file.Load()).Job();
    const Predictor predictor = Must(job.Device(DeviceKind::kCpu).DumpPasses("passes").CompilePredictor());
    EXPECT_TRUE(Near(Must(predictor.Run(inputs)), {{"y", Attend(inputs, mask)}}, 1e-5));
    const std::string dumps = Dumps();
    EXPECT_NE(absl::StrContains(dumps, "= attention("), absl::StrContains(dumps, "= matmul(")) << dumps;
    return absl::StrContains(dumps, "= attention(");
  }
};

TEST_F(OnnxAttention, NeedsNoMaskNorHeadsNorADynamicBatch) {
  EXPECT_TRUE(BecomesTheOp(Finish(Scores(), "scores"), Nothing));
  EXPECT_TRUE(BecomesTheOp(Finish(Scores({-1, kLength, kSize}), "scores"), Nothing, {3, kLength, kSize}));
  EXPECT_TRUE(BecomesTheOp(Finish(Scores({1, 2, kLength, kSize}), "scores"), Nothing));
}

TEST_F(OnnxAttention, TakesOnlyConstantMasksThatAreCausalOrEmpty) {
  for (const Mask mask : {Nothing, Causal, Window, OneAhead, Mild}) {
    // Stored as floats, some of these would count as parameters.
    ModelFile file = Scores().Store("hidden", MatrixOf(mask).Cast(DType::kBool));
    file.Store("low", Number(mask(0, kLength - 1))).Store("zero", Number(0));
    file.Node("Where", {"hidden", "low", "zero"}, {"mask"}).Node("Add", {"mask", "scores"}, {"masked"});
    EXPECT_EQ(BecomesTheOp(Finish(file), mask), mask != OneAhead && mask != Mild);
  }
}

TEST_F(OnnxAttention, TakesAMaskThatSelects) {
  ModelFile start = Scores().Store("hidden", MatrixOf(Causal).Cast(DType::kBool));
  start.Store("never", Number(-INFINITY)).Node("Not", {"hidden"}, {"seen"});
  for (const ModelFile::Names& operands :
       {ModelFile::Names{"hidden", "never", "scores"}, {"seen", "scores", "never"}}) {
    EXPECT_TRUE(BecomesTheOp(Finish(ModelFile(start).Node("Where", operands, {"masked"})), Causal));
  }
}

TEST_F(OnnxAttention, SeesThroughPyTorchsScalesAndReshapes) {
  ModelFile file = Operands().Store("scale", Number(kScale)).Store("merged", Shape{-1, kLength, kSize});
  file.Store("apart", Shape{-1, 2, kSize, kLength}).Node("Sqrt", {"scale"}, {"root"});
  file.Node("Reshape", {"k", "merged"}, {"k1"}).Node("Transpose", {"k1"}, {"k2"}, {{"perm", Shape{0, 2, 1}}});
  file.Node("Reshape", {"k2", "apart"}, {"k3"}).Node("Mul", {"k3", "root"}, {"k4"});
  file.Node("Mul", {"root", "q"}, {"q1"}).Node("MatMul", {"q1", "k4"}, {"scores"});
  EXPECT_TRUE(BecomesTheOp(Finish(file, "scores"), Nothing));
}

TEST_F(OnnxAttention, LowersTheOperator) {
  const auto with = [](Mask mask) {
    return Operands()
        .Store("mask", MatrixOf(mask))
        .Node("Attention", {"q", "k", "v", "mask"}, {"y"}, {{"scale", kScale}});
  };
  EXPECT_TRUE(BecomesTheOp(
      Operands().Node("Attention", {"q", "k", "v"}, {"y"}, {{"scale", kScale}, {"is_causal", 1}}), Causal));
  EXPECT_TRUE(BecomesTheOp(with(Causal), Causal));
  EXPECT_FALSE(BecomesTheOp(with(OneAhead), OneAhead));
}

// One step of SGD at rate 1 on q, k and v, against central differences of the plain loops.
void ExpectLeftPaddedGradients(const ModelFile& file) {
  const Shape shape{1, 1, kLength, kSize};
  Tensors start;
  for (const char* name : {"q", "k", "v"}) start[name] = Noise(name, shape);
  const auto reference = [&] {
    const std::vector<double> y = ValuesOf(Attend(start, LeftPadded));
    return std::inner_product(y.begin(), y.end(), y.begin(), 0.0);
  };
  const OnnxModel onnx = Must(file.Load()).WithoutTrainingChecks();
  const Model model = [&](const Scope& scope, const Inputs& /*in*/) -> Outputs {
    std::map<std::string, Value> operands{{"mask", scope.Constant(MatrixOf(LeftPadded))}};
    for (const auto& [name, tensor] : start)
      operands[name] = scope.Parameter(name, shape, Initializer::Constant(0));
    const Value y = onnx(scope, operands).at("y");
    return {{"loss", Sum(y * y)}};
  };
  Program program = Must(CpuJob(model).Minimize("loss", Sgd{.lr = 1}).Compile());
  Must(program.SetWeights(start));
  EXPECT_NEAR(Must(Must(program.Step({})).Number("loss")), reference(), 1e-5);
  for (const auto& [name, trained] : Must(program.Weights())) {
    for (int64_t i = 0; i < trained.size(); ++i) {
      float& element = start.at(name).values<float>()[i];
      const float before = std::exchange(element, element + 0.01F);
      const double above = reference();
      element = before - 0.01F;
      const double slope = (above - reference()) / 0.02;
      element = before;
      EXPECT_NEAR(before - trained.At(i), slope, 1e-4) << name << " " << i;
    }
  }
}

TEST_F(OnnxAttention, ARowThatSeesNoKeyHasZeroOutputAndGradient) {
  ExpectLeftPaddedGradients(Operands({-1, 1, kLength, kSize})
                                .Input("mask", {kLength, kLength})
                                .Node("Attention", {"q", "k", "v", "mask"}, {"y"}, {{"scale", kScale}}));
  ModelFile masked = Scores({-1, 1, kLength, kSize}).Input("mask", {kLength, kLength});
  masked.Node("Add", {"scores", "mask"}, {"masked"});
  ModelFile guarded = ModelFile(masked).Store("zero", Number(0)).Node("Softmax", {"masked"}, {"raw"});
  guarded.Node("IsNaN", {"raw"}, {"empty"}).Node("Where", {"empty", "zero", "raw"}, {"weights"});
  ExpectLeftPaddedGradients(guarded.Node("MatMul", {"weights", "v"}));

  // Softmax alone has no value there.
  Tensors inputs{{"mask", MatrixOf(LeftPadded)}};
  for (const char* name : {"q", "k", "v"}) inputs[name] = Noise(name, {1, 1, kLength, kSize});
  EXPECT_TRUE(std::isnan(Must(Finish(masked).Run(inputs)).At(0)));
}

// Masks as transformers builds them: from positions, and an input that is 0 for padding.
class PaddedAttention : public OnnxAttention {
 protected:
  struct Form {
    bool causal = true;
    int64_t window = 0;
    float fill = -INFINITY;
    bool added = true;     // Otherwise the fill replaces the score.
    bool guarded = false;  // NaN weights become 0.
  };

  // Four heads of queries, and two of keys.
  static ModelFile File(const Form& form, bool hidden_from_importer) {
    ModelFile file(23);
    file.Input("q", {-1, 4, kLength, kSize}).Input("padding", {-1, kLength});
    file.Store("spread", Shape{1, 1, 2, 1, 1}).Store("heads", Shape{-1, 4, kLength, kSize});
    file.Store("first", Shape{1}).Store("second", Shape{2}).Store("middle", Shape{1, 2});
    for (const std::string name : {"k", "v"}) {
      file.Input(name, {-1, 2, kLength, kSize}).Node("Unsqueeze", {name, "second"}, {name + "1"});
      file.Node("Expand", {name + "1", "spread"}, {name + "2"})
          .Node("Reshape", {name + "2", "heads"}, {name + "3"});
    }
    file.Store("scale", Number(kScale)).Store("zero", Number(0)).Store("fill", Number(form.fill));
    file.Node("Transpose", {"k3"}, {"kt"}, {{"perm", Shape{0, 1, 3, 2}}})
        .Node("MatMul", {"q", "kt"}, {"products"});
    file.Node("Mul", {"products", "scale"}, {"scores"});

    file.Store("keys", Shape{0, 1, 2, 3, 4}).Node("Unsqueeze", {"keys", "first"}, {"queries"});
    file.Store("ahead", Shape{form.causal ? 0 : kLength})
        .Store("back", Shape{form.window > 0 ? form.window : kLength});
    file.Node("Add", {"queries", "ahead"}, {"last"}).Node("LessOrEqual", {"keys", "last"}, {"begun"});
    file.Node("Sub", {"queries", "back"}, {"gone"}).Node("Greater", {"keys", "gone"}, {"recent"});
    file.Node("Equal", {"padding", "zero"}, {"pad"}).Node("Unsqueeze", {"pad", "middle"}, {"pads"});
    file.Node("Not", {"pads"}, {"real"}).Node("And", {"begun", "recent"}, {"band"});
    file.Node("And", {"band", "real"}, {"both"}).Store("square", Shape{1, 1, kLength, kLength});
    file.Node("Expand", {"both", "square"}, {"seen"});
    if (form.added) {
      file.Node("Where", {"seen", "zero", "fill"}, {"mask"}).Node("Add", {"scores", "mask"}, {"masked"});
    } else {
      file.Node("Not", {"seen"}, {"unseen"}).Node("Where", {"unseen", "fill", "scores"}, {"masked"});
    }
    file.Node("Softmax", {"masked"}, {"raw"}).Node("IsNaN", {"raw"}, {"empty"});
    file.Node("Where", {"empty", "zero", "raw"}, {"clean"});
    const std::string weights = form.guarded ? "clean" : "raw";
    if (!hidden_from_importer) return file.Node("MatMul", {weights, "v3"});
    return file.Node("Neg", {weights}, {"negated"})
        .Node("Neg", {"negated"}, {"same"})
        .Node("MatMul", {"same", "v3"});
  }

  // y, and q, k and v after a step of SGD. The samples are padded on the left, on the right, wholly and not.
  static Tensors Train(const ModelFile& file) {
    const Tensor padding =
        Tensor::Of<float>({4, kLength}, {0, 0, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1});
    Tensors start;
    for (const std::string name : {"q", "k", "v"})
      start[name] = Noise(name, {4, name == "q" ? 4 : 2, kLength, kSize});
    const OnnxModel onnx = Must(file.Load()).WithoutTrainingChecks();
    const Model model = [&](const Scope& scope, const Inputs& /*in*/) -> Outputs {
      std::map<std::string, Value> operands{
          {"padding", scope.Statistic("padding", padding.shape(), Initializer::Values(padding))}};
      for (const auto& [name, tensor] : start)
        operands[name] = scope.Parameter(name, tensor.shape(), Initializer::Values(tensor));
      const Value y = onnx(scope, operands).at("y");
      return {{"loss", Sum(y * scope.Constant(Noise("dy", start.at("q").shape())))}};
    };
    std::filesystem::remove_all("passes");
    Program program = Must(CpuJob(model).Minimize("loss", Sgd{.lr = 1}).DumpPasses("passes").Compile());
    Must(program.Step({}));
    Tensors results = Must(program.Weights());
    start["padding"] = padding;
    results["y"] = Must(file.Run(start));
    return results;
  }

  // Checks it against the same nodes, run one by one.
  static bool BecomesTheGroupedOp(const Form& form) {
    const Tensors expected = Train(File(form, true));
    EXPECT_FALSE(absl::StrContains(Dumps(), "= attention("));
    EXPECT_TRUE(Near(Train(File(form, false)), expected, 1e-5));
    const std::string dumps = Dumps();
    EXPECT_NE(absl::StrContains(dumps, "= attention("), absl::StrContains(dumps, "[4,4,5,5]")) << dumps;
    return absl::StrContains(dumps, "= attention(");
  }
};

TEST_F(PaddedAttention, GivesWhatTheFileDoesForRowsThatSeeNoKey) {
  constexpr float kLowest = std::numeric_limits<float>::lowest();
  EXPECT_TRUE(BecomesTheGroupedOp({.guarded = true}));
  EXPECT_TRUE(BecomesTheGroupedOp({.causal = false, .guarded = true}));
  EXPECT_TRUE(BecomesTheGroupedOp({.window = 2, .fill = kLowest}));
  EXPECT_TRUE(BecomesTheGroupedOp({.causal = false, .fill = kLowest, .added = false}));
}

TEST_F(PaddedAttention, LeavesWhatTheOpCannotSay) {
  // What is left of the scores beside this fill decides the weights.
  EXPECT_FALSE(BecomesTheGroupedOp({.fill = -1e9}));
  EXPECT_FALSE(BecomesTheGroupedOp({.causal = false, .window = 2, .guarded = true}));
}

}  // namespace
}  // namespace sluice::test
