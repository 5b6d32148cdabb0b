// The manual's C++, word for word: test/docs/check.py compares them.
#include <cmath>
#include <filesystem>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "test/job/api/support.h"
#include "test/job/language/folder_run.h"

namespace sluice::test {
namespace {

sluice::Outputs Net(const sluice::Scope& scope, const sluice::Inputs& in) {
  sluice::Value x = sluice::nn::Conv2d(scope / "conv", in["image"], 16, 3, {.padding = 1});
  x = sluice::Relu(sluice::nn::BatchNorm(scope / "bn", x));
  x = sluice::nn::Linear(scope / "fc", sluice::nn::GlobalAveragePool(x), 10);
  return {{"loss", sluice::CrossEntropy(x, in["label"])}, {"logits", x}};
}

const sluice::CustomOp kMish{.name = "mish", .forward = [](const std::vector<sluice::Value>& x) {
                               return x[0] * Tanh(Log(1 + Exp(Minimum(x[0], 20))));
                             }};

const sluice::CustomOp kRound{
    .name = "round",
    .forward = [](const std::vector<sluice::Value>& x) { return Floor(x[0] + 0.5); },
    .gradient =
        [](const std::vector<sluice::Value>& /*x*/, sluice::Value /*y*/, sluice::Value dy) {
          return sluice::Gradients{dy};  // Straight through.
        }};

std::optional<Checkpoint> RestoreAndSave(Program& program) {
  absl::StatusOr<std::optional<sluice::Checkpoint>> found =
      program.Restore("checkpoints");  // step, notes, skipped
  absl::Status started = program.Save("checkpoints", {.keep = 2, .notes = {{"epoch", "3"}}});
  absl::Status finished = program.Wait();
  Must(started);
  Must(finished);
  return Must(found);
}

// The pages' paths are relative.
class Manual : public testing::Test {
 protected:
  Manual() {
    std::filesystem::create_directory(folder_);
    std::filesystem::current_path(folder_);
  }
  ~Manual() override {
    std::filesystem::current_path(sources_);
    std::filesystem::remove_all(folder_);
  }

  const std::filesystem::path sources_ = std::filesystem::current_path();
  const std::filesystem::path folder_ = testing::TempDir() + "/manual";
  const Tensor images = Noise("images", {64, 3, 32, 32});
  const Tensor labels = Labels("labels", 64);
};

TEST_F(Manual, TrainsAndSaves) {
  absl::StatusOr<sluice::Program> program =
      sluice::JobBuilder(Net)
          .Input("image", {64, 3, 32, 32})  // The batch is over all ranks.
          .Input("label", {64}, sluice::DType::kI64)
          .Minimize("loss", sluice::Sgd{.lr = 0.1, .momentum = 0.9},
                    sluice::CosineSchedule{.total_steps = 1000})
          .ClipGradients(1.0)
          .Prepare(sluice::Mode::kEvaluate, 100)
          .Compile(sluice::Cluster::FromEnvironment());

  absl::StatusOr<sluice::Results> results = program->Step({{"image", images}, {"label", labels}});
  absl::StatusOr<double> loss = results->Number("loss");  // Only reading waits for the step.
  EXPECT_NEAR(Must(loss), std::log(10), 0.2);
  EXPECT_FALSE(RestoreAndSave(*program).has_value());
  Must(program->Step({{"image", images}, {"label", labels}}));
  EXPECT_EQ(Must(program->Restore("checkpoints")).value_or(Checkpoint()).notes.at("epoch"), "3");
}

TEST_F(Manual, KeepsStateAcrossEntries) {
  const auto add = [](const sluice::Scope& scope, const sluice::Inputs& in) -> sluice::Outputs {
    scope.Assign("total", scope.State("total", {}) + Sum(in["x"]));
    return {};
  };
  const auto read = [](const sluice::Scope& scope, const sluice::Inputs& in) -> sluice::Outputs {
    return {{"total", scope.State("total", {}) * in["scale"]}};
  };
  absl::StatusOr<sluice::Program> program =
      sluice::JobBuilder(add)
          .Input("x", {8, -1})  // Of any length.
          .Prepare(sluice::Mode::kEvaluate, {{"x", {8, 16}}})
          .Entry("read", read)  // The calls that follow are about this one.
          .SharedInput("scale", {})
          .Compile();
  for (const int64_t length : {16, 3})
    Must(program->Evaluate({{"x", Tensor::Of({8, length}, std::vector<float>(8 * length, 1))}}));
  EXPECT_EQ(Must(Must(program->Call("read", {{"scale", Tensor::Of<float>({}, {2})}})).Number("total")),
            2 * 8 * 19);
}

sluice::Outputs Classifier(const sluice::Scope& scope, const sluice::Inputs& in) {
  const sluice::Value x = sluice::Silu(sluice::nn::Conv2d(scope / "conv", in["input"], 16, 3));
  const sluice::Value logits = sluice::nn::Linear(scope / "fc", sluice::nn::GlobalAveragePool(x), 10);
  return sluice::Classification(scope, logits, in["target"]);
}

TEST_F(Manual, TrainsOnAFolderOfImages) {
  for (int i = 0; i < 16; ++i) {
    const std::string folder = absl::StrCat(i % 2 == 0 ? "train/" : "val/", i / 8);
    std::filesystem::create_directories(folder);
    Must(SaveImageSheet(absl::StrCat(folder, "/", i, ".png"), Noise(folder, {1, 3, 8, 8})));
  }
  const sluice::JobBuilder job = sluice::JobBuilder(Classifier)
                                     .Minimize("loss", sluice::AdamW{.lr = 1e-3})
                                     .Group({"*.bias"}, sluice::AdamW{.lr = 1e-3, .weight_decay = 0})
                                     .Average(0.999);
  absl::StatusOr<sluice::Program> trained =
      sluice::Train(job,
                    {.out = "runs/net",
                     .data = {.train = sluice::sources::ImageFolder("train", {.size = 64}),
                              .eval = sluice::sources::ImageFolder("val", {.size = 64}),
                              .batch = 4},
                     .epochs = 2,
                     .resume = true},
                    sluice::Cluster::FromEnvironment());
  Must(trained.status());
  EXPECT_TRUE(Near(Must(trained->Weights()), Must(LoadSafetensors("runs/net/model.safetensors")), 0));
  EXPECT_TRUE(std::filesystem::exists("runs/net/checkpoints/step-4"));
}

class Squares : public sluice::Source {
 public:
  int64_t samples() const override { return 100; }
  sluice::Columns columns() const override { return {{"x", {sluice::DType::kF32, {2}}}}; }
  absl::Status Read(std::span<const int64_t> samples, int64_t /*epoch*/,
                    const sluice::Tensors& rows) const override {
    for (const auto& [name, column] : rows) {  // Only those that this rank needs.
      for (size_t row = 0; row < samples.size(); ++row) {
        column.values<float>()[2 * row] = static_cast<float>(samples[row]);
        column.values<float>()[2 * row + 1] = static_cast<float>(samples[row] * samples[row]);
      }
    }
    return absl::OkStatus();
  }
};

TEST_F(Manual, TrainsOnASourceOfItsOwn) {
  const auto model = [](const Scope& scope, const Inputs& in) -> Outputs {
    return {{"loss", -Sum(in["x"] * scope.Parameter("w", {2}, Initializer::Constant(0)))}};
  };
  Program program =
      Must(Train(CpuJob(model).Minimize("loss", Sgd{.lr = 1}),
                 {.out = "out", .data = {.train = std::make_shared<Squares>(), .batch = 10}, .epochs = 1}));
  EXPECT_EQ(ValuesOf(Must(program.Weights()).at("w")), (std::vector<double>{4950, 328350}));
}

using LanguageManual = FolderRun;

TEST_F(LanguageManual, Answers) {
  CopyWithTokenizer("folders/llama", "runs/chat");
  testing::internal::CaptureStdout();
  absl::StatusOr<sluice::Generator> generator = sluice::Generator::Load("runs/chat");
  absl::StatusOr<std::vector<std::string>> answers =
      generator->Answer({{{"user", "Who are you?"}}}, {.max_tokens = 20, .temperature = 0.7},
                        [](size_t /*prompt*/, std::string_view text) { std::cout << text; });
  EXPECT_EQ(testing::internal::GetCapturedStdout(), Must(answers).at(0));
  EXPECT_EQ(answers->at(0).size(), 2 * 20);
}

struct SignDescent {
  double lr = 1e-3;

  static sluice::Value NextWeight(const sluice::Update& update) {
    const sluice::Value mean = update.Assign("mean", 0.9 * update.State("mean") + 0.1 * update.gradient);
    return update.weight - update.lr * mean / (Abs(mean) + 1e-12);
  }
};

TEST_F(Manual, HasAnOptimizerOfItsOwn) {
  const auto model = [](const Scope& scope, const Inputs& in) -> Outputs {
    return {{"loss", Sum(in["x"] * scope.Parameter("w", {2}, Initializer::Constant(0)))}};
  };
  Program program = Must(CpuJob(model).Input("x", {1, 2}).Minimize("loss", SignDescent{0.5}).Compile());
  Must(program.Step({{"x", Tensor::Of<float>({1, 2}, {3, -7})}}));
  EXPECT_TRUE(Near(Must(program.Weights()), {{"w", Tensor::Of<float>({2}, {-0.5, 0.5})}}, 1e-6));
}

TEST_F(Manual, LendsATensor) {
  DLManagedTensorVersioned* lent = sluice::ToDLPack(images);       // The receiver calls its deleter.
  absl::StatusOr<sluice::Tensor> same = sluice::FromDLPack(lent);  // Takes it over.
  EXPECT_EQ(Must(same).data(), images.data());
}

TEST_F(Manual, Predicts) {
  // NOLINTNEXTLINE(readability-identifier-naming): the page's name for any model.
  const auto Net = [](const Scope& scope, const Inputs& in) -> Outputs {
    return {{"logits", nn::Linear(scope / "fc", nn::GlobalAveragePool(in["image"]), 1)}};
  };
  Must(SaveSafetensors("model.safetensors", {{"fc.weight", Tensor(DType::kF32, {1, 3})},
                                             {"fc.bias", Tensor::Of<float>({1}, {7})}}));
  const Tensor images = Noise("images", {2, 3, 224, 224});
  const Tensor logits(DType::kF32, {2, 1});
  absl::StatusOr<sluice::Predictor> predictor =
      sluice::JobBuilder(Net).Input("image", {8, 3, 224, 224}).CompilePredictor();
  absl::Status loaded = predictor->SetWeights(*sluice::LoadSafetensors("model.safetensors"));

  absl::StatusOr<sluice::Tensors> outputs = predictor->Run({{"image", images}});    // Any batch size.
  absl::Status filled = predictor->Run({{"image", images}}, {{"logits", logits}});  // Into your own tensor.
  Must(loaded);
  Must(filled);
  EXPECT_EQ(ValuesOf(Must(outputs).at("logits")), (std::vector<double>{7, 7}));
  EXPECT_EQ(ValuesOf(logits), (std::vector<double>{7, 7}));
}

TEST_F(Manual, UsesAnOnnxModel) {
  std::filesystem::copy_file(sources_ / "test/job/onnx/exports/recipe.onnx", "model.onnx");
  const Tensors inputs{{"x", Noise("x", {2, 3, 8, 8})}};
  Tensors served;
  const auto as_layer = [&](const Scope& scope, const Inputs& in) -> Outputs {
    const Value x = in["x"];
    absl::StatusOr<OnnxModel> model = OnnxModel::Load("model.onnx");
    absl::StatusOr<Predictor> predictor = model->Job().CompilePredictor();  // To serve it.
    Value logits = (*model)(scope, {{"x", x}}).at("y");                     // As a layer of a model to train.
    served = Must(predictor->Run(inputs));
    return {{"y", logits}};
  };
  const Predictor layered = Must(CpuJob(as_layer).Input("x", {2, 3, 8, 8}).CompilePredictor());
  EXPECT_TRUE(Near(Must(layered.Run(inputs)), served, 1e-5));
}

TEST_F(Manual, Pins) {
  const auto model = [](const Scope& scope, const Inputs& in) -> Outputs {
    const int64_t width = 8;
    const Initializer init = Initializer::Normal(0, 1);
    const Value x = nn::Linear(scope / "b", nn::Linear(scope / "a", in["x"], width), width);
    Value w = Split(scope.Parameter("weight", {width, 4 * width}, init), /*axis=*/1);  // Stored by columns.
    Value h = Replicate(MatMul(x, w));             // Whole on each tensor-parallel rank.
    h = OnStage(Split(h, 1, MeshAxis::kData), 2);  // Split over the data ranks, on the third stage.
    return {{"loss", Mean(h * h)}};
  };
  JobBuilder job = CpuJob(model).Input("x", {4, 8}).Minimize("loss", Sgd{.lr = 1});
  Must(job.Parallelize({.tensor = 2, .pipeline = 3}).Plan(12));
  EXPECT_TRUE(Refused(job.Parallelize({.tensor = 2, .pipeline = 2}).Plan(8).status(), {"pinned to stage 2"}));
}

TEST_F(Manual, CallsOpsOfItsOwn) {
  const auto model = [](const Scope&, const Inputs& in) -> Outputs {
    return {{"y", kRound({kMish({in["x"]})})}};
  };
  const Predictor predictor = Must(CpuJob(model).Input("x", {3}).CompilePredictor());
  const Tensors outputs = Must(predictor.Run({{"x", Tensor::Of<float>({3}, {-1, 1, 3})}}));
  EXPECT_EQ(ValuesOf(outputs.at("y")), (std::vector<double>{0, 1, 3}));
}

}  // namespace
}  // namespace sluice::test
