// Whole jobs whose tasks are replayed as graphs, and the switch that turns optimisations off.
#include <glog/logging.h>
#include <gmock/gmock.h>

#include <atomic>
#include <cstdlib>
#include <latch>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "core/base/status.h"
#include "core/ops/ops.h"
#include "job/ranks/cluster_state.h"
#include "test/gpu_sim/forwarding.h"
#include "test/gpu_sim/tests/expectations.h"
#include "test/gpu_sim/tests/resnet_run.h"
#include "test/job/parallel/jobs.h"

namespace sluice::gpu_sim {
namespace {

using test::Must;

constexpr char kSwitch[] = "SLUICE_CUDA_DISABLE";

[[nodiscard]] auto Disable(const char* names) {
  setenv(kSwitch, names, /*replace=*/1);
  return absl::Cleanup([] { unsetenv(kSwitch); });
}

Outcome TrainCleanly(const ResNetJob& job, Options options) {
  options.gpus = job.ranks;
  Simulation simulation(std::move(options));
  Outcome outcome = Train(job, &simulation);
  EXPECT_EQ(outcome.statuses, std::vector<absl::Status>(job.ranks));
  ExpectNoFaults(simulation);
  return outcome;
}

JobBuilder Line() {
  const Model model = [](const Scope& scope, const Inputs& in) -> Outputs {
    return {{"loss", Mean(nn::Linear(scope / "line", in["x"], 4))}};
  };
  return JobBuilder(model).Input("x", {4, 4}).Minimize("loss", Sgd{.lr = 0.1}).Device(DeviceKind::kCuda);
}

// Each batch differs, so a graph that read the wrong slot would change the losses.
TEST(SimulatedGraphs, GiveTheBitsOfPlainLaunches) {
  const ResNetJob job{.steps = 3, .reads_weights = true};
  const Outcome replayed = TrainCleanly(job, {.seed = 1});
  const auto off = Disable("graphs");
  const Outcome plain = TrainCleanly(job, {.seed = 1});
  EXPECT_EQ(replayed.losses, plain.losses);
  EXPECT_TRUE(test::Near(replayed.weights, plain.weights, 0));
  EXPECT_EQ(replayed.stepping.convolutions, plain.stepping.convolutions);
  EXPECT_LT(3 * replayed.stepping.launches, plain.stepping.launches);
}

TEST(SimulatedGraphs, GiveTheBitsOfPlainLaunchesWithAllKindsOfParallelism) {
  test::Example example =
      test::Gpt2Example({.layers = 2, .heads = 3, .width = 12, .context = 5, .vocab = 11, .dropout = 0.1}, 6);
  example.job.Device(DeviceKind::kCuda);
  const auto train = [&] {
    const Simulation simulation({.gpus = 8, .seed = 2});
    Tensors results;
    test::OnRanks(8, [&](const Cluster& cluster) {
      Tensors own = test::Train(
          example,
          {.tensor = 2, .pipeline = 2, .micro_batches = 2, .shard = Shard::kParameters, .recompute = true},
          cluster);
      if (cluster.rank() == 0) results = std::move(own);
    });
    ExpectNoFaults(simulation);
    return results;
  };
  const Tensors replayed = train();
  const auto off = Disable("graphs");
  EXPECT_TRUE(test::Near(train(), replayed, 0));
}

TEST(SimulatedGraphs, AStepOfResNet50IsAHandfulOfLaunches) {
  const auto launches = [](int ranks) {
    const ResNetJob job{
        .model = {}, .batch = 16, .image_size = 224, .ranks = ranks, .steps = 2, .evaluates = false};
    const Counts counts = TrainCleanly(job, {.arithmetic = false}).stepping;
    return std::pair(counts.launches / ranks / job.steps, counts.collectives / ranks / job.steps);
  };
  // Images and labels in; the loss, the count and the learning rate out.
  constexpr int64_t kCopies = 5;
  EXPECT_EQ(launches(1).first, kCopies + 1);
  EXPECT_EQ(launches(2).first, kCopies + 1);
  // Otherwise each collective may cut the kernels where it starts, and where it is needed.
  const auto off = Disable("collective_graphs");
  const auto [all, collectives] = launches(2);
  EXPECT_LE(all, kCopies + 1 + 3 * collectives);
  EXPECT_LE(all, 24);
}

TEST(SimulatedGraphs, AreCapturedAgainWhenTheArenaMoves) {
  Simulation simulation;
  const auto train = [&](DeviceKind device) {
    Program program = Must(Line().Device(device).Threads(1).Compile());
    for (const int64_t rows : {4, 4, 3000, 4, 4}) {
      Must(program.Wait());
      simulation.TakeCounts();
      Must(program.Step({{"x", test::Noise("x", {rows, 4})}}));
    }
    Must(program.Wait());
    EXPECT_EQ(simulation.TakeCounts().launches, device == DeviceKind::kCuda ? 4 : 0) << "three are copies";
    return Must(program.Weights());
  };
  const Tensors on_gpu = train(DeviceKind::kCuda);
  EXPECT_TRUE(test::Near(on_gpu, train(DeviceKind::kCpu), 1e-5));
  ExpectNoFaults(simulation);
}

TEST(SimulatedGraphs, APredictorReplaysAfterItsArenaHasGrownAndShrunk) {
  Simulation simulation;
  const Model model = [](const Scope&, const Inputs& in) -> Outputs {
    return {{"y", Sum(in["x"] * in["x"])}};
  };
  const Predictor predictor =
      Must(JobBuilder(model).Input("x", {2}).Device(DeviceKind::kCuda).CompilePredictor({.max_plans = 2}));
  for (const int64_t size : {2, 3000, 2, 3, 2, 2}) {
    simulation.TakeCounts();
    const Tensor x = Tensor::Of<float>({size}, std::vector<float>(size, 2));
    EXPECT_EQ(Must(predictor.Run({{"x", x}})).at("y").At(0), 4 * size);
  }
  EXPECT_EQ(simulation.TakeCounts().launches, 1);
  ExpectNoFaults(simulation);
}

class Warnings final : public google::LogSink {
 public:
  Warnings() { google::AddLogSink(this); }
  ~Warnings() override { google::RemoveLogSink(this); }

  void send(google::LogSeverity /*severity*/, const char* /*path*/, const char* /*file*/, int /*line*/,
            const google::LogMessageTime& /*time*/, const char* text, size_t size) override {
    if (absl::StrContains({text, size}, "could not capture")) ++count_;
  }
  int count() const { return count_; }

 private:
  std::atomic<int> count_ = 0;
};

TEST(SimulatedGraphs, WithoutMemoryForThemEachRankWarnsOnceAndGoesOn) {
  const Warnings warnings;
  const Outcome replayed = TrainCleanly({.steps = 2}, {});
  EXPECT_EQ(warnings.count(), 0);
  EXPECT_EQ(TrainCleanly({.steps = 2}, {.refuses_graphs = true}).losses, replayed.losses);
  EXPECT_EQ(warnings.count(), 2);
}

TEST(SimulatedGraphs, IfOneRankCannotCaptureItsCollectivesNoneDoes) {
  const ResNetJob job{.steps = 2};
  const Outcome whole = TrainCleanly(job, {});
  const Outcome apart = TrainCleanly(job, {.refuses_graphs_on = 1});
  EXPECT_EQ(apart.losses, whole.losses);
  EXPECT_EQ(apart.stepping.collectives, whole.stepping.collectives);
  EXPECT_GT(apart.stepping.launches, whole.stepping.launches + whole.stepping.collectives);
}

// Rank 1 takes a step that rank 0 never takes.
absl::Status StepAlone(double timeout, bool other_leaves) {
  const Simulation simulation({.gpus = 2});
  absl::Status status;
  std::latch ended(1);
  test::OnRanks(2, [&](const Cluster& cluster) {
    Program program = Must(Line().Timeout(timeout).Compile(cluster));
    if (cluster.rank() == 0) {
      if (!other_leaves) ended.wait();
      return;
    }
    status = program.Step({{"x", test::Noise("x", {4, 4})}}).status();
    status.Update(program.Wait());
    ended.count_down();
  });
  return status;
}

TEST(SimulatedGraphs, ARankThatFinishesEarlyIsNamed) {
  EXPECT_THAT(StepAlone(60, true).message(), testing::HasSubstr("rank 0 finished while rank 1 still waited"));
}

TEST(SimulatedGraphs, AStallNamesTheStep) {
  EXPECT_THAT(StepAlone(2, false).message(),
              testing::ContainsRegex("no progress for 2 s; .the whole step. is running"));
}

// As a library might, its matrix products ask about an event.
class QueryingDevice final : public ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  absl::StatusOr<std::unique_ptr<Kernel>> Prepare(const KernelSpec& spec, Stream& stream) override {
    ASSIGN_OR_RETURN(auto real, ForwardingDevice::Prepare(spec, stream));
    if (spec.op != &ops::kMatMul) return real;
    ASSIGN_OR_RETURN(const std::shared_ptr<Event> event, CreateEvent(/*timed=*/false));
    return std::make_unique<WrappedKernel>(std::move(real),
                                           [event](Kernel& kernel, Stream& on, const KernelArgs& args) {
                                             RETURN_IF_ERROR(event->Done().status());
                                             return kernel.Launch(on, args);
                                           });
  }
};

TEST(SimulatedGraphs, ARankWhoseCaptureIsSpoiltKeepsStepWithOneThatReplays) {
  const ResNetJob job{.steps = 2};
  const Outcome replayed = TrainCleanly(job, {});
  const Warnings warnings;
  std::atomic<int> devices = 0;
  Simulation simulation(
      {.gpus = 2, .wrap_device = [&](std::unique_ptr<Device> real) -> std::unique_ptr<Device> {
         if (devices++ == 0) return real;
         return std::make_unique<QueryingDevice>(std::move(real));
       }});
  EXPECT_EQ(Train(job, &simulation).losses, replayed.losses);
  EXPECT_EQ(warnings.count(), 1);
  ExpectFault(simulation, FaultKind::kIllegalInCapture);
  for (const Fault& fault : simulation.faults())
    EXPECT_EQ(fault.kind, FaultKind::kIllegalInCapture) << fault.message;
}

TEST(Switches, AnUnknownNameIsRefusedWhereverCudaIsUsed) {
  const Simulation simulation({.arithmetic = false});
  const auto off = Disable("tuning, graph");
  const std::vector<std::string> words{kSwitch, "\"graph\"", "graphs, tuning"};
  EXPECT_TRUE(test::Refused(Line().Plan(1).status(), words));
  EXPECT_TRUE(test::Refused(Line().Compile().status(), words));
  const Model model = [](const Scope&, const Inputs& in) -> Outputs { return {{"y", in["x"]}}; };
  EXPECT_TRUE(test::Refused(JobBuilder(model).Input("x", {2}).CompilePredictor().status(), words));
  EXPECT_EQ(Line().Device(DeviceKind::kCpu).Plan(1).status(), absl::OkStatus());
}

// Runs this thread's `hook`, once, when it is next asked for its target.
class HookedDevice final : public ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;
  static inline thread_local std::function<void()> hook;

  const Target& target() const override {
    if (hook) std::exchange(hook, nullptr)();
    return ForwardingDevice::target();
  }
};

// The ranks share one environment. After compiling, each describes its device and its switches to the other;
// so the setting changes when rank 0 has done that, and waits for rank 1.
std::vector<absl::Status> CompileWithSwitches(const char* first, const char* second) {
  const auto off = Disable(first);
  const Simulation simulation(
      {.gpus = 2, .arithmetic = false, .wrap_device = [](std::unique_ptr<Device> real) {
         return std::make_unique<HookedDevice>(std::move(real));
       }});
  std::vector<absl::Status> statuses(2);
  test::OnRanks(2, [&](const Cluster& cluster) {
    const auto change = [&] {
      while (!StateOf(cluster).peers->IsCalled(Peers::Channel::kMain)) std::this_thread::yield();
      setenv(kSwitch, second, /*replace=*/1);
    };
    const Model model = [&](const Scope&, const Inputs& in) -> Outputs {
      if (cluster.rank() == 1) HookedDevice::hook = change;
      return {{"y", Sum(in["x"])}};
    };
    statuses[cluster.rank()] =
        JobBuilder(model).Input("x", {2}).Device(DeviceKind::kCuda).Compile(cluster).status();
  });
  return statuses;
}

TEST(Switches, RanksMustAgree) {
  for (const absl::Status& status : CompileWithSwitches("", "graphs")) {
    EXPECT_TRUE(test::Refused(
        status, {"rank 0 has nothing in SLUICE_CUDA_DISABLE", "rank 1 has SLUICE_CUDA_DISABLE=graphs"}));
  }
  EXPECT_EQ(CompileWithSwitches("tuning,graphs", " graphs, tuning,"), std::vector<absl::Status>(2));
}

}  // namespace
}  // namespace sluice::gpu_sim
