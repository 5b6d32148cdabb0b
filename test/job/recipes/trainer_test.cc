// The public trainer, on a source of one's own.
#include <csignal>
#include <filesystem>

#include "job/io/safetensors_file.h"
#include "test/job/recipes/recipe.h"

namespace sluice::test {
namespace {

// Sample i has the column x, which is i.
class Counting : public Source {
 public:
  int64_t samples() const override { return 10; }
  Columns columns() const override { return {{"x", {DType::kF32, {1}}}}; }
  absl::Status Read(std::span<const int64_t> samples, int64_t epoch, const Tensors& rows) const override {
    if (rows.contains("x")) std::ranges::copy(samples, rows.at("x").values<float>().begin());
    return on_read ? on_read(epoch) : absl::OkStatus();
  }

  std::function<absl::Status(int64_t epoch)> on_read;
};

// With a rate of 1, w counts the steps. In evaluation the loss is least after the third.
Outputs Walker(const Scope& scope, const Inputs& in) {
  const Value w = Sum(scope.Parameter("w", {1}, Initializer::Constant(0)));
  return {{"cost", scope.training() ? -w : Abs(w - 3)}, {"mean", Mean(in["x"])}};
}

class PublicTrainer : public ScratchTest {
 protected:
  absl::StatusOr<Program> Run(const JobBuilder& job = CpuJob(Walker).Minimize("cost", Sgd{.lr = 1})) const {
    return Train(job, options);
  }
  static double WeightIn(const std::string& file) {
    return Must(LoadSafetensors("out/" + file)).at("w").At(0);
  }

  // NOLINTBEGIN(misc-non-private-member-variables-in-classes)
  std::shared_ptr<Counting> source = std::make_shared<Counting>();
  TrainerOptions options{
      .out = "out", .data = {.train = source, .eval = source, .batch = 4}, .steps = 8, .resume = true};
  // NOLINTEND(misc-non-private-member-variables-in-classes)
};

TEST_F(PublicTrainer, RecordsScalarOutputsAndReturnsTheTrainedProgram) {
  options.data.shuffle = false;
  EXPECT_EQ(Must(Must(Run()).Weights()).at("w").At(0), 8);
  EXPECT_EQ(RowsWith("out", "mean").at(1)["mean"], 5.5);
  const nlohmann::json evaluation = RowsWith("out", "eval_loss").at(0);
  EXPECT_EQ(evaluation["eval_loss"], 5);
  EXPECT_EQ(evaluation["eval_mean"], 4.5);
  EXPECT_TRUE(std::ranges::any_of(ListFolder("out"),
                                  [](const std::string& name) { return name.starts_with("events.out"); }));
}

TEST_F(PublicTrainer, ReturnsTheWeightsOfARunThatLeftNoCheckpoint) {
  options.checkpoint.keep = 0;
  options.steps = 2;
  const JobBuilder job = CpuJob(Walker).Minimize("cost", Sgd{.lr = 1}).Average(0.5);
  Must(Run(job));
  Program program = Must(Run(job));
  EXPECT_EQ(Must(program.Weights()).at("w").At(0), 2);
  EXPECT_EQ(Must(program.Weights(0, WeightSet::kAverage)).at("w").At(0), 1.25);
}

TEST_F(PublicTrainer, EvaluatesOnSamplesFromAllOverTheSet) {
  options.data.eval_samples = 5;
  Must(Run());
  EXPECT_EQ(RowsWith("out", "eval_loss").at(0)["eval_mean"], (0 + 2 + 4 + 6 + 8) / 5);
}

TEST_F(PublicTrainer, KeepsTheBestModelAndStopsEarlyAcrossResumptions) {
  options.eval_every = 1;
  options.checkpoint.best = "eval_loss";
  options.early_stopping = 3;
  for (const int steps : {2, 4, 20, 30}) {
    options.steps = steps;
    Must(Run());
    EXPECT_EQ(WeightIn("model_best.safetensors"), std::min(steps, 3));
    EXPECT_EQ(WeightIn("model.safetensors"), std::min(steps, 6));
    EXPECT_EQ(RowsWith("out", "eval_loss").size(), std::min(steps, 6));
  }
  EXPECT_EQ(Must(SafetensorsFile::Open("out/model_best.safetensors")).metadata.at("best step"), "3");
}

TEST_F(PublicTrainer, LeavesARunThatStoppedEarlyAsItIs) {
  options.eval_every = 1;
  options.early_stopping = 3;
  options.steps = 2;
  Must(Run());
  options.steps = 20;
  for (int again = 0; again < 2; ++again) {
    Must(Run());
    EXPECT_EQ(WeightIn("previous_model.safetensors"), 2);
    EXPECT_EQ(RowsWith("out", "eval_loss").size(), 6);
  }
  options.early_stopping = 4;
  EXPECT_EQ(Must(Must(Run()).Weights()).at("w").At(0), 7);

  std::filesystem::remove_all("out");
  options.checkpoint.keep = 0;
  for (int again = 0; again < 2; ++again) EXPECT_EQ(Must(Must(Run()).Weights()).at("w").At(0), 7);
}

TEST_F(PublicTrainer, KeepsTheBestModelOfAnAttemptThatLeftNoCheckpoint) {
  options.eval_every = 1;
  options.checkpoint = {.keep = 0, .best = "eval_loss"};
  for (const int64_t last_epoch : {3, 1}) {
    source->on_read = [=](int64_t epoch) {
      return epoch < last_epoch ? absl::OkStatus() : absl::DataLossError("gone");
    };
    EXPECT_FALSE(Run().ok());
    EXPECT_EQ(WeightIn("model_best.safetensors"), 3);
  }
}

TEST_F(PublicTrainer, ComparesOnlyEvaluationsOfOneFigureOnTheSameSamples) {
  // Its distance from the samples' mean.
  const auto model = [](const Scope& scope, const Inputs& in) {
    Outputs outputs = Walker(scope, in);
    const Value w = Sum(scope.Parameter("w", {1}, Initializer::Constant(0)));
    if (!scope.training()) outputs["cost"] = Abs(w - outputs["mean"]) + outputs["mean"];
    outputs["loss/w"] = w;
    outputs["height"] = w;
    return outputs;
  };
  const JobBuilder job = CpuJob(model).Minimize("cost", Sgd{.lr = 1});
  const auto evaluate_on = [&](float x) {
    options.data.eval = sources::InMemory({{"x", Tensor::Of<float>({1, 1}, {x})}});
  };
  options.eval_every = 1;
  options.early_stopping = 3;
  options.checkpoint.best = "eval_loss";
  options.steps = 3;
  evaluate_on(2);
  Must(Run(job));
  evaluate_on(9);
  for (const int steps : {5, 30}) {
    options.steps = steps;
    Must(Run(job));
    EXPECT_EQ(WeightIn("previous_model_best.safetensors"), 2);
    EXPECT_EQ(WeightIn("model_best.safetensors"), std::min(steps, 9));
  }
  EXPECT_EQ(WeightIn("model.safetensors"), 12);

  options.checkpoint.best = "eval_height";
  EXPECT_TRUE(Refused(Run(job).status(), {"eval_height", "higher_is_better"}));
  options.checkpoint.higher_is_better = true;
  Must(Run(job));
  EXPECT_EQ(WeightIn("previous_model_best.safetensors"), 9);
  EXPECT_EQ(WeightIn("model_best.safetensors"), 30);
}

TEST_F(PublicTrainer, KeepsTheBestAverage) {
  options.eval_every = 1;
  options.checkpoint.best = "ema_eval_loss";
  Must(Run(CpuJob(Walker).Minimize("cost", Sgd{.lr = 1}).Average(0.5)));
  EXPECT_EQ(WeightIn("model_best.safetensors"), 3.0625);  // After 0.5, 1.25 and 2.125.
}

TEST_F(PublicTrainer, RunsEachOptimizerInTurn) {
  // v follows w, which the first entry has just changed.
  const auto follower = [](const Scope& scope, const Inputs& /*in*/) {
    const Value gap = scope.Parameter("v", {1}, Initializer::Constant(0)) -
                      scope.Parameter("w", {1}, Initializer::Constant(0));
    return Outputs{{"loss", Sum(gap * gap / 2)}};
  };
  const JobBuilder job = CpuJob(Walker)
                             .Minimize("cost", Sgd{.lr = 1})
                             .Entry("follower", follower)
                             .Minimize("loss", Sgd{.lr = 1})
                             .Trainable("v");
  options.steps = 3;
  Must(Run(job));
  options.steps = 8;
  EXPECT_TRUE(Near(Must(Must(Run(job)).Weights()),
                   {{"v", Tensor::Of<float>({1}, {8})}, {"w", Tensor::Of<float>({1}, {8})}}, 0));
  const Rows rows = RowsWith("out", "follower/loss");
  ASSERT_EQ(rows.size(), 8);
  EXPECT_EQ(rows[7]["follower/loss"], 0.5);
  EXPECT_EQ(rows[7]["loss"], -7);
}

TEST_F(PublicTrainer, SavesOnASignalAndPutsTheHandlersBack) {
  options.steps = 1'000'000;
  source->on_read = [](int64_t epoch) {
    if (epoch == 2) std::raise(SIGUSR1);
    return absl::OkStatus();
  };
  EXPECT_TRUE(absl::IsCancelled(Run().status()));
  EXPECT_EQ(std::signal(SIGUSR1, SIG_DFL), SIG_DFL);
  EXPECT_EQ(ListFolder("out/checkpoints"),
            std::vector{"step-" + std::to_string(RowsWith("out", "loss").size())});
}

TEST_F(PublicTrainer, SavesBeforeItStopsForASourceThatThrows) {
  source->on_read = [](int64_t epoch) {
    return epoch < 2 ? absl::OkStatus() : throw std::runtime_error("the disk is gone");
  };
  EXPECT_TRUE(Mentions(Run().status().message(), {"the disk is gone", "step-4"}));
}

TEST_F(PublicTrainer, CountsTheTopFive) {
  // Each sample's logits fall from class to class, but that the last two are equal.
  const auto model = [](const Scope& scope, const Inputs& in) {
    const Value logits =
        -Minimum(Cast(Arange(7), DType::kF32), 4) + scope.Parameter("w", {1}, Initializer::Constant(0));
    return Classification(scope, BroadcastTo(logits, {in["target"].dim(0), 7}), in["target"]);
  };
  options.data.eval = options.data.train =
      sources::InMemory({{"target", Tensor::Of<int64_t>({6}, {0, 3, 4, 5, 6, kIgnoredTarget})}});
  Must(Run(CpuJob(model).Minimize("loss", Sgd{.lr = 0})));
  const nlohmann::json row = RowsWith("out", "eval_loss").at(0);
  EXPECT_EQ(row["accuracy"], 0.2);
  EXPECT_EQ(row["top5"], 0.6);
}

TEST_F(PublicTrainer, RefusesWhatCannotRun) {
  const JobBuilder job = CpuJob(Walker).Minimize("cost", Sgd());
  const auto refuses = [&](const std::function<void(TrainerOptions&)>& change,
                           const std::vector<std::string>& parts) {
    TrainerOptions changed = options;
    change(changed);
    EXPECT_TRUE(Refused(Train(job, changed).status(), parts));
  };
  refuses([](TrainerOptions& o) { o.data.batch = 0; }, {"data.batch", "at least 1"});
  refuses([](TrainerOptions& o) { o.epochs = 1; }, {"steps and epochs"});
  refuses([](TrainerOptions& o) { o.out = ""; }, {"out", "needs a folder"});
  refuses([](TrainerOptions& o) { o.data.train = nullptr; }, {"data.train", "no source"});
  refuses([](TrainerOptions& o) { o.data.train = sources::Npy({{"x", "absent.npy"}}); },
          {"data.train", "absent.npy"});
  refuses([](TrainerOptions& o) { o.data.eval = sources::InMemory({{"y", Noise("y", {4, 1})}}); },
          {"data.eval", "[y]", "[x]"});
  refuses([](TrainerOptions& o) { o.data.mixup = 1; }, {"data.mixup", "\"input\""});
  refuses([](TrainerOptions& o) { o.data.train = sources::ImageFolder("photos", {.size = 0}); },
          {"size: it is 0"});
  EXPECT_TRUE(Refused(Run(JobBuilder(job).Input("x", {4, 1})).status(), {"declares the input \"x\""}));
  EXPECT_TRUE(Refused(Run(CpuJob(Walker)).status(), {"call Minimize"}));
  EXPECT_TRUE(Refused(Run(CpuJob(Walker).Minimize("cost", Sgd(), GivenSchedule{"rate"})).status(),
                      {"GivenSchedule"}));
  EXPECT_FALSE(std::filesystem::exists("out"));
  Must(Run(job));
  refuses([](TrainerOptions& o) { o.data.batch = 2; }, {"data.batch is 2 here, but 4"});
  refuses([](TrainerOptions& o) { o.resume = false; }, {"exists already"});
}

}  // namespace
}  // namespace sluice::test
