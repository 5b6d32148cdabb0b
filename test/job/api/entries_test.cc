// Several entries, lengths that vary, shared inputs and state, against plain arithmetic.
#include <atomic>
#include <chrono>
#include <future>
#include <thread>

#include "test/job/api/support.h"
#include "test/job/files/scratch.h"

namespace sluice::test {
namespace {

using Numbers = std::vector<double>;

Tensor Floats(const Shape& shape, const std::vector<float>& values) { return Tensor::Of(shape, values); }

Tensor Filled(const Shape& shape, float value) {
  return Floats(shape, std::vector<float>(ElementCount(shape), value));
}

Value Weight(const Scope& scope, const char* name) {
  return scope.Parameter(name, {}, Initializer::Constant(1));
}

double WeightOf(Program& program, const std::string& name) { return Must(program.Weights()).at(name).At(0); }

// ---- Entries

Outputs Product(const Scope& scope, const Inputs& in) {
  return {{"loss", Mean(in["x"] * Weight(scope, "a") * Weight(scope, "b"))}};
}

// Each entry trains one factor. The third only reads them.
JobBuilder TwoPlayers() {
  const Model sum = [](const Scope& scope, const Inputs& /*in*/) -> Outputs {
    return {{"sum", Weight(scope, "a") + Weight(scope, "b")}};
  };
  return CpuJob(Product)
      .Input("x", {4})
      .Minimize("loss", Sgd{.lr = 0.1, .momentum = 0.5})
      .Freeze("b")
      .Entry("second", Product)
      .Input("x", {6})
      .Minimize("loss", Sgd{.lr = 0.2, .momentum = 0.25})
      .Freeze("a")
      .Entry("sum", sum);
}

class Entries : public ScratchTest {};

TEST_F(Entries, TakeTurnsOnOneSetOfWeightsAndResume) {
  for (const int ranks : {1, 2}) {
    const std::string folder = "saved" + std::to_string(ranks);
    OnRanks(ranks, [&](const Cluster& cluster) {
      Program program = Must(TwoPlayers().Compile(cluster));
      double a = 1;
      double b = 1;
      double a_momentum = 0;
      double b_momentum = 0;
      for (int turn = 0; turn < 4; ++turn) {
        if (turn == 2) {
          Must(program.Save(folder));
          Must(program.Wait());
          program = Must(TwoPlayers().Compile(cluster));
          EXPECT_EQ(Must(program.Restore(folder))->step, 2);
        }
        Must(program.Step({{"x", Filled({4}, 2)}}));
        a -= 0.1 * (a_momentum = 0.5 * a_momentum + 2 * b);
        Must(program.Call("second", {{"x", Filled({6}, 3)}}));
        b -= 0.2 * (b_momentum = 0.25 * b_momentum + 3 * a);
        EXPECT_NEAR(Must(Must(program.Call("sum", {})).Number("sum")), a + b, 1e-5);
      }
    });
  }
}

TEST_F(Entries, EachHasItsOwnLossScaleWhichACheckpointMayLack) {
  Program half = Must(TwoPlayers().MixedPrecision(Precision::kF16).Compile());
  const auto scale = [](const absl::StatusOr<Results>& step) {
    return Must(Must(step).Number("loss_scale"));
  };
  for (const double expected : {65536, 32768}) {
    EXPECT_EQ(scale(half.Call("second", {{"x", Filled({6}, 3e38F)}})), expected);
    EXPECT_EQ(scale(half.Step({{"x", Filled({4}, 1)}})), 65536);
  }
  Must(half.Save("half"));
  Must(half.Wait());
  Program full = Must(TwoPlayers().Compile());
  Must(full.Restore("half"));
  Must(full.Call("second", {{"x", Filled({6}, 1)}}));
  Must(full.Save("full"));
  Must(full.Wait());
  Must(half.Restore("full"));
  EXPECT_EQ(Must(Must(half.Call("second", {{"x", Filled({6}, 1)}})).Number("optimizer/updates")), 4);
}

TEST_F(Entries, SayWhatIsWrong) {
  const Model clashing = [](const Scope& scope, const Inputs& /*in*/) -> Outputs {
    return {{"a", scope.State("a", {})}};
  };
  EXPECT_TRUE(
      Refused(TwoPlayers().Entry("read", clashing).Compile().status(), {"a both a weight and state"}));
  EXPECT_TRUE(Refused(Must(TwoPlayers().Compile()).Call("third", {}).status(),
                      {"no entry \"third\"", "second, sum"}));
  for (const char* name : {"", "sum", "a/b", "state"})
    EXPECT_TRUE(Refused(TwoPlayers().Entry(name, Product).Compile().status(), {"needs a name of its own"}));
  EXPECT_TRUE(Refused(
      CpuJob(Product).Input("x", {4}).Entry("fit", Product).Minimize("loss", Sgd{}).Compile().status(),
      {"\"fit\"", "first model needs one too"}));
}

// ---- Lengths and shared inputs

Outputs Scaled(const Scope& scope, const Inputs& in) {
  return {{"loss", Sum(in["x"] * in["scale"] * Weight(scope, "w"))}};
}

JobBuilder VaryingJob(Model model = Scaled) {
  return CpuJob(std::move(model))
      .Input("x", {4, -1})
      .SharedInput("scale", {})
      .Minimize("loss", Sgd{.lr = 0.01})
      .Prepare(Mode::kTrain, {{"x", {4, 2}}})
      .Prepare(Mode::kTrain, {{"x", {4, 5}}});
}

TEST(Lengths, EachHasOnePlanOnAnyLayout) {
  const std::pair<int, Parallel> layouts[] = {
      {1, {}}, {1, {.micro_batches = 2}}, {3, {}}, {2, {.micro_batches = 2, .shard = Shard::kOptimizer}}};
  for (const auto& [ranks, parallel] : layouts) {
    OnRanks(ranks, [&](const Cluster& cluster) {
      int recordings = 0;
      const Model counted = [&](const Scope& scope, const Inputs& in) {
        ++recordings;
        return Scaled(scope, in);
      };
      Program program = Must(VaryingJob(counted).Parallelize(parallel).Compile(cluster));
      recordings = 0;
      double w = 1;
      float scale = 0;
      for (const int64_t length : {2, 5, 2, 3, 5, 3}) {
        const double slope = 4 * static_cast<double>(length) * ++scale;
        const Results results =
            Must(program.Step({{"x", Filled({4, length}, 1)}, {"scale", Filled({}, scale)}}));
        EXPECT_NEAR(Must(results.Number("loss")), slope * w, 1e-3);
        w -= 0.01 * slope;
      }
      EXPECT_EQ(recordings, 1) << "only the length 3 was not prepared";
    });
  }
}

StepRequest RequestOfLength(int64_t length) {
  const auto load = [](int64_t /*first_row*/, const Tensors& inputs) {
    for (const auto& [name, tensor] : inputs) std::ranges::fill(tensor.values<float>(), 1);
    return absl::OkStatus();
  };
  return {.batch = 4, .load = load, .shapes = {{"x", {4, length}}}};
}

TEST(Lengths, TheNextIsLoadedWhileAStepOfAnotherRuns) {
  std::promise<void> loaded;
  Program program = Must(VaryingJob().Compile());
  StepRequest first = RequestOfLength(2);
  first.consume = [&](const Tensors& outputs) {
    EXPECT_EQ(loaded.get_future().wait_for(std::chrono::seconds(20)), std::future_status::ready);
    EXPECT_EQ(outputs.at("loss").At(0), 8);
    return absl::OkStatus();
  };
  StepRequest second = RequestOfLength(5);
  second.load = [&, load = second.load](int64_t first_row, const Tensors& inputs) {
    loaded.set_value();
    return load(first_row, inputs);
  };
  Must(program.Submit(first));
  Must(program.Submit(second));
  Must(program.Wait());
  EXPECT_NEAR(WeightOf(program, "w"), 1 - 0.01 * (8 + 20), 1e-6);
}

TEST(Lengths, AWithdrawnStepTakesThoseOfOtherPlansWithIt) {
  OnRanks(2, [](const Cluster& cluster) {
    std::promise<void> queued;
    Program program = Must(VaryingJob().Compile(cluster));
    StepRequest bad = RequestOfLength(5);
    bad.withdrawn = [](const absl::Status& /*cause*/) {};
    bad.load = [&](int64_t /*first_row*/, const Tensors& inputs) {
      queued.get_future().wait();
      std::ranges::fill(inputs.at("scale").values<float>(), 1);
      return cluster.rank() == 1 ? absl::DataLossError("bad") : absl::OkStatus();
    };
    for (const StepRequest& request : {RequestOfLength(2), bad, RequestOfLength(2)})
      Must(program.Submit(request));
    queued.set_value();
    EXPECT_TRUE(absl::IsCancelled(program.Wait()));
    for (const int64_t length : {5, 2}) Must(program.Submit(RequestOfLength(length)));
    EXPECT_NEAR(WeightOf(program, "w"), 1 - 0.01 * (8 + 20 + 8), 1e-6);
  });
}

TEST(Lengths, RanksLearnOfAWithdrawalAtDifferentCallsAndGoOn) {
  OnRanks(2, [](const Cluster& cluster) {
    std::promise<void> withdrawn;
    Program program = Must(VaryingJob().Compile(cluster));
    StepRequest bad = RequestOfLength(5);
    bad.load = [](int64_t, const Tensors&) { return absl::DataLossError("bad"); };
    bad.withdrawn = [&](const absl::Status& /*cause*/) { withdrawn.set_value(); };
    Must(program.Submit(bad));
    if (cluster.rank() == 1) {
      program.Submit(RequestOfLength(2)).IgnoreError();
      // None of these takes the place of Wait.
      EXPECT_TRUE(absl::IsCancelled(program.Submit(RequestOfLength(7))));
      EXPECT_TRUE(absl::IsCancelled(program.ResetState()));
      EXPECT_TRUE(absl::IsCancelled(program.Submit(RequestOfLength(2))));
    }
    withdrawn.get_future().wait();
    EXPECT_TRUE(absl::IsCancelled(program.Wait()));
    for (const int64_t length : {7, 2}) Must(program.Submit(RequestOfLength(length)));
    EXPECT_NEAR(WeightOf(program, "w"), 1 - 0.01 * (28 + 8), 1e-6);
  });
}

TEST(Lengths, RanksThatDifferStopTheJob) {
  struct Case {
    int64_t length;
    float scale;
    std::vector<std::string> message;
  };
  // Of rank 1. The length 3 has no plan.
  for (const Case& other :
       {Case{5, 1, {"the same step", "x [4,2]", "x [4,5]"}}, Case{3, 1, {"the same step", "x [4,3]"}},
        Case{2, 2, {"must be equal on all", "\"scale\""}}}) {
    OnRanks(2, [&](const Cluster& cluster) {
      Program program = Must(VaryingJob().Compile(cluster));
      const Case own = cluster.rank() == 1 ? other : Case{2, 1};
      absl::Status status =
          program.Step({{"x", Filled({4, own.length}, 1)}, {"scale", Filled({}, own.scale)}}).status();
      status.Update(program.Wait());
      EXPECT_TRUE(Refused(status, other.message));
    });
  }
}

TEST(Lengths, MustBeGivenAndFit) {
  const JobBuilder job = CpuJob(Scaled).Input("x", {4, -1}).SharedInput("scale", {});
  EXPECT_TRUE(Refused(job.Compile().status(), {"\"x\"", "Prepare"}));
  EXPECT_TRUE(Refused(JobBuilder(job).Prepare(Mode::kEvaluate, {{"x", {4}}}).Compile().status(),
                      {"must be f32[4,any]"}));
  EXPECT_TRUE(
      Refused(JobBuilder(job).Prepare(Mode::kEvaluate, {{"y", {4}}}).Compile().status(), {"no input \"y\""}));
  EXPECT_TRUE(Refused(
      Must(VaryingJob().Compile()).Step({{"x", Filled({4, 2}, 1)}, {"scale", Filled({4}, 1)}}).status(),
      {"\"scale\" is f32[4], but must be f32[]"}));
}

// ---- State

Value Cache(const Scope& scope) { return scope.State("cache", {4}, Initializer::Constant(-1)); }

Outputs Append(const Scope& scope, const Inputs& in) {
  scope.Assign("cache", Scatter(Cache(scope), in["at"], in["x"] * Weight(scope, "w"), 0));
  return {{"sum", Sum(Cache(scope))}};
}

JobBuilder CachingJob() {
  const Model doubled = [](const Scope& scope, const Inputs& /*in*/) -> Outputs {
    return {{"cache", Cache(scope) * 2}};
  };
  return CpuJob(Append)
      .SharedInput("x", {-1})
      .SharedInput("at", {-1}, DType::kI64)
      .Prepare(Mode::kEvaluate, {{"x", {1}}, {"at", {1}}})
      .Entry("doubled", doubled);
}

Tensors Put(const std::vector<int64_t>& at, const std::vector<float>& values) {
  return {{"at", Tensor::Of({std::ssize(at)}, at)}, {"x", Floats({std::ssize(values)}, values)}};
}

TEST(State, APredictorKeepsItUntilItIsReset) {
  Predictor predictor = Must(CachingJob().CompilePredictor());
  const auto doubled = [&] { return ValuesOf(Must(predictor.Call("doubled", {})).at("cache")); };
  Must(predictor.SetWeights({{"w", Filled({}, 10)}}));
  EXPECT_EQ(Must(predictor.Run(Put({0, 1}, {1, 2}))).at("sum").At(0), 28);
  EXPECT_EQ(doubled(), (Numbers{20, 40, -2, -2}));
  EXPECT_TRUE(Refused(predictor.Run(Put({4}, {3})).status(), {"index 4"}));
  Must(predictor.Run(Put({2}, {3})));
  EXPECT_EQ(doubled(), (Numbers{20, 40, 60, -2}));
  Must(predictor.ResetState());
  EXPECT_EQ(doubled(), (Numbers{-2, -2, -2, -2}));
}

TEST(State, IsUpdatedInPlace) {
  const PlanSummary plan = Must(CachingJob().Plan());
  EXPECT_EQ(plan.kernels, 3) << "a product, the scatter and the sum:\n" << plan.listing;
}

Outputs Counting(const Scope& scope, const Inputs& in) {
  scope.Assign("seen", scope.State("seen", {}) + Sum(in["x"]));
  return {{"seen", scope.State("seen", {})}, {"loss", Sum(in["x"] * Weight(scope, "w"))}};
}

TEST(State, NoCallOfManyThreadsIsLost) {
  const Predictor predictor = Must(CpuJob(Counting).Input("x", {1}).CompilePredictor());
  const auto call = [&] {
    for (int turn = 0; turn < 50; ++turn) Must(predictor.Run({{"x", Filled({1 + turn % 2}, 1)}}));
  };
  std::jthread other(call);
  call();
  other.join();
  EXPECT_EQ(Must(predictor.Run({{"x", Filled({1}, 0)}})).at("seen").At(0), 150);
}

TEST_F(Entries, StateIsNoWeightButIsSaved) {
  OnRanks(2, [](const Cluster& cluster) {
    Program program = Must(CpuJob(Counting)
                               .Input("x", {4})
                               .Minimize("loss", Sgd{})
                               .Parallelize({.micro_batches = 2})
                               .Compile(cluster));
    const auto step = [&] { return Must(Must(program.Step({{"x", Filled({4}, 1)}})).Number("seen")); };
    EXPECT_EQ(step(), 4);
    Must(program.Save("saved"));
    EXPECT_EQ(Must(program.Weights()).size(), 1);
    Must(program.ResetState());
    EXPECT_EQ(step(), 4);
    EXPECT_EQ(step(), 8);
    Must(program.Restore("saved"));
    EXPECT_EQ(step(), 8);
  });
}

TEST_F(Entries, StateThatOnlyOneSideHasGetsANotice) {
  const auto compile = [](const Model& model) {
    return Must(CpuJob(model).Input("x", {4}).Minimize("loss", Sgd{}).Compile());
  };
  Program with = compile(Counting);
  Program without = compile([](const Scope& scope, const Inputs& in) -> Outputs {
    return {{"loss", Sum(in["x"] * Weight(scope, "w"))}};
  });
  Must(with.Step({{"x", Filled({4}, 1)}}));
  Must(with.Save("with"));
  Must(with.Wait());
  Must(without.Restore("with"));
  EXPECT_TRUE(Mentions(without.notices().back(), {"left unused", "seen"}));
  Must(without.Save("without"));
  Must(without.Wait());
  Must(with.Restore("without"));
  EXPECT_TRUE(Mentions(with.notices().back(), {"starting afresh", "seen"}));
  EXPECT_EQ(Must(Must(with.Step({{"x", Filled({4}, 1)}})).Number("seen")), 4);
}

// ---- Tiny steps

TEST(TinySteps, RunOnTheCallersThreadIfTheRequestAllows) {
  Program program = Must(VaryingJob().Compile());
  for (const bool quick : {true, false, true}) {
    std::atomic<std::thread::id> consumer;
    StepRequest request = RequestOfLength(2);
    request.quick = quick;
    request.consume = [&](const Tensors& /*outputs*/) {
      consumer = std::this_thread::get_id();
      return absl::OkStatus();
    };
    Must(program.Submit(request));
    Must(program.Wait());
    EXPECT_EQ(consumer.load() == std::this_thread::get_id(), quick);
  }
  StepRequest failing = RequestOfLength(2);
  failing.quick = true;
  failing.load = [](int64_t, const Tensors&) { return absl::DataLossError("bad"); };
  program.Submit(failing).IgnoreError();
  EXPECT_TRUE(absl::IsDataLoss(program.Wait()));
}

}  // namespace
}  // namespace sluice::test
