// The caller's own GPU memory, changing plans and a predictor's state, on simulated GPUs.
#include <set>

#include "actor/host_link.h"
#include "test/gpu_sim/forwarding.h"
#include "test/gpu_sim/tests/expectations.h"
#include "test/job/parallel/jobs.h"

namespace sluice::gpu_sim {
namespace {

using test::Must;
using test::Near;
using test::Noise;
using test::Refused;

// Another library that uses a GPU.
class Neighbour {
 public:
  explicit Neighbour(int gpu = 0) : gpu_(gpu) {}

  // It begins `offset` bytes into its allocation.
  Tensor Upload(const Tensor& tensor, int64_t offset = 0) {
    const std::shared_ptr<void> memory =
        Must(device_->Allocate(offset + tensor.bytes(), MemoryKind::kDevice));
    void* start = static_cast<char*>(memory.get()) + offset;
    Must(link_.Upload(start, tensor.data(), tensor.bytes()));
    return Tensor::OnGpu(gpu_, tensor.dtype(), tensor.shape(), {memory, start});
  }

  Tensor Download(const Tensor& tensor) {
    Tensor copy(tensor.dtype(), tensor.shape());
    Must(link_.Download(copy.data(), tensor.gpu_data(), copy.bytes()));
    return copy;
  }

 private:
  int gpu_;
  std::unique_ptr<Device> device_ = Must(Plugin().create_device(gpu_));
  std::unique_ptr<Stream> stream_ = Must(device_->CreateStream());
  HostLink link_{*device_, *stream_};
};

class OperandSpy final : public ForwardingDevice {
 public:
  OperandSpy(std::unique_ptr<Device> real, std::set<void*>& seen)
      : ForwardingDevice(std::move(real)), seen_(seen) {}

  absl::StatusOr<std::unique_ptr<Kernel>> Prepare(const KernelSpec& spec, Stream& stream) override {
    const auto launch = [this](Kernel& wrapped, Stream& on, const KernelArgs& args) {
      seen_.insert(args.inputs.begin(), args.inputs.end());
      seen_.insert(args.outputs.begin(), args.outputs.end());
      return wrapped.Launch(on, args);
    };
    return std::make_unique<WrappedKernel>(Must(ForwardingDevice::Prepare(spec, stream)), launch);
  }

 private:
  std::set<void*>& seen_;
};

Outputs Classifier(const Scope& scope, const Inputs& in) {
  const Value logits = nn::Linear(scope, Tanh(in["x"]), 10);
  return {{"y", Sigmoid(logits)}, {"loss", CrossEntropy(logits, in["label"])}};
}

JobBuilder ClassifierOn(DeviceKind device) {
  return JobBuilder(Classifier).Input("x", {6, 5}).Input("label", {6}, DType::kI64).Device(device);
}

TEST(GpuMemory, APredictorsKernelsUseTheCallersOwn) {
  std::set<void*> seen;
  const auto spy = [&](std::unique_ptr<Device> real) {
    return std::make_unique<OperandSpy>(std::move(real), seen);
  };
  const Simulation simulation({.seed = 1, .wrap_device = spy});
  {
    Neighbour neighbour;
    const Predictor cpu = Must(ClassifierOn(DeviceKind::kCpu).CompilePredictor());
    const Predictor gpu = Must(ClassifierOn(DeviceKind::kCuda).CompilePredictor());
    for (const int64_t offset : {0, 4, 256}) {
      const Tensors inputs{{"x", Noise(std::to_string(offset), {6, 5})}, {"label", test::Labels("label", 6)}};
      const Tensors expected = Must(cpu.Run(inputs));
      const Tensors lent{{"x", neighbour.Upload(inputs.at("x"), offset)},
                         {"label", neighbour.Upload(inputs.at("label"))}};
      const Tensors outputs{{"y", neighbour.Upload(Tensor(DType::kF32, {6, 10}), offset)},
                            {"loss", Tensor(DType::kF32, {})}};
      // The later calls are replays.
      for (int call = 0; call < 3; ++call) {
        seen.clear();
        Must(gpu.Run(lent, outputs));
        EXPECT_TRUE(
            Near({{"y", neighbour.Download(outputs.at("y"))}, {"loss", outputs.at("loss")}}, expected, 1e-5));
        EXPECT_EQ(seen.contains(lent.at("x").gpu_data()), offset != 4 && call < 2);
        EXPECT_EQ(seen.contains(outputs.at("y").gpu_data()), offset != 4 && call < 2);
      }
      EXPECT_TRUE(Near(Must(gpu.Run(inputs)), expected, 1e-5));
    }
    const Tensor x = neighbour.Upload(Noise("x", {6, 10}));
    const Tensor overlapping = Tensor::OnGpu(0, DType::kF32, {6, 5}, {std::shared_ptr<void>(), x.gpu_data()});
    EXPECT_TRUE(Refused(gpu.Run({{"x", overlapping}, {"label", test::Labels("label", 6)}}, {{"y", x}}),
                        {"overlaps"}));
    const Tensor labels = neighbour.Upload(Tensor::Of<int64_t>({6}, {0, 0, 10, 0, 0, 0}));
    EXPECT_TRUE(Refused(gpu.Run({{"x", overlapping}, {"label", labels}}).status(), {"class 10 in sample 2"}));
  }
  ExpectNoFaults(simulation);
}

TEST(GpuMemory, RanksReplayTogetherWhateverOneOfThemIsLent) {
  const Predictor cpu = Must(ClassifierOn(DeviceKind::kCpu).CompilePredictor());
  std::set<void*> seen;
  const auto spy = [&](std::unique_ptr<Device> real) -> std::unique_ptr<Device> {
    if (real->gpu() != 1) return real;
    return std::make_unique<OperandSpy>(std::move(real), seen);
  };
  const Simulation simulation({.gpus = 2, .seed = 1, .wrap_device = spy});
  test::OnRanks(2, [&](const Cluster& cluster) {
    Neighbour neighbour(cluster.rank());
    const Predictor gpu = Must(ClassifierOn(DeviceKind::kCuda).CompilePredictor({}, cluster));
    for (const int64_t offset : {0, 4, 256}) {
      Tensors inputs{{"x", Noise(std::to_string(offset), {6, 5})}, {"label", test::Labels("label", 6)}};
      const Tensors expected{{"y", Must(cpu.Run(inputs)).at("y")}};
      if (cluster.rank() == 1) inputs["x"] = neighbour.Upload(inputs["x"], offset);
      const Tensor y = neighbour.Upload(Tensor(DType::kF32, {6, 10}), offset);
      Must(gpu.Run(inputs, {{"y", y}}));
      EXPECT_TRUE(Near({{"y", neighbour.Download(y)}}, expected, 1e-5));
      if (cluster.rank() == 0) continue;
      EXPECT_EQ(seen.empty(), offset > 0) << "kernels are launched only to be captured";
      seen.clear();
    }
  });
  ExpectNoFaults(simulation);
}

TEST(GpuMemory, AProgramTrainsOnIt) {
  const Simulation simulation({.seed = 2});
  {
    Neighbour neighbour;
    const auto compile = [](DeviceKind device) {
      return Must(
          ClassifierOn(device).Minimize("loss", Sgd{.lr = 0.5}).Parallelize({.micro_batches = 2}).Compile());
    };
    Program cpu = compile(DeviceKind::kCpu);
    Program gpu = compile(DeviceKind::kCuda);
    for (int step = 0; step < 4; ++step) {
      Tensors inputs{{"x", Noise(std::to_string(step), {6, 5})}, {"label", test::Labels("label", 6)}};
      Must(cpu.Step(inputs));
      if (step != 2) inputs["x"] = neighbour.Upload(inputs["x"]);
      Must(gpu.Step(inputs));
    }
    EXPECT_TRUE(Near(Must(gpu.Weights()), Must(cpu.Weights()), 1e-5));
  }
  ExpectNoFaults(simulation);
}

Outputs OfAnyLength(const Scope& scope, const Inputs& in) {
  const Value y = models::Mlp(scope, Mean(in["x"], {1}), {4, 8, 4}) * in["scale"];
  scope.Assign("total", scope.State("total", {4}) + Sum(y, {0}));
  return {{"loss", Mean(y * y)}, {"total", scope.State("total", {4})}};
}

JobBuilder AnyLengthOn(DeviceKind device) {
  return JobBuilder(OfAnyLength)
      .Input("x", {4, -1, 4})
      .SharedInput("scale", {})
      .StoreParameters("0.*", DType::kBF16)
      .Device(device);
}

Tensors InputsOfLength(int64_t length) {
  return {{"x", Noise("x", {4, length, 4})}, {"scale", Tensor::Of<float>({}, {2})}};
}

TEST(FrozenWeights, AreWidenedOnlyWhileInUse) {
  constexpr int64_t kWidth = 32;
  const Model deep = [](const Scope& scope, const Inputs& in) -> Outputs {
    Value x = in["x"] * scope.Parameter("gain", {kWidth}, Initializer::Constant(1));
    for (int layer = 0; layer < 3; ++layer)
      x = Tanh(nn::Linear(scope / "frozen" / layer, x, x.dim(1), {.bias = false}));
    return {{"loss", Sum(x)}};
  };
  const auto job = [&](DeviceKind device) {
    return JobBuilder(deep)
        .Input("x", {2, kWidth})
        .StoreParameters("frozen.*", DType::kBF16)
        .Freeze("frozen.*")
        .Minimize("loss", Sgd{.lr = 0.1})
        .Device(device);
  };
  const auto trained = [&](DeviceKind device) {
    Program program = Must(job(device).Compile());
    Must(program.Step({{"x", Noise("x", {2, kWidth})}}));
    return Must(program.Weights());
  };
  const Simulation simulation;
  EXPECT_TRUE(Near(trained(DeviceKind::kCuda), trained(DeviceKind::kCpu), 1e-5));
  ExpectNoFaults(simulation);
  const PlanSummary wide = Must(job(DeviceKind::kCuda).Plan());
  EXPECT_LT(wide.peak_bytes - wide.variable_bytes - wide.arena_bytes, 4 * kWidth * kWidth);
  const auto casts = [](const PlanSummary& plan) {
    return plan.listing.find("f32[32,32]") != std::string::npos;
  };
  EXPECT_TRUE(casts(wide));
  EXPECT_FALSE(casts(Must(job(DeviceKind::kCuda).MixedPrecision(Precision::kBf16).Plan())));
}

TEST(ChangingPlans, OverlapWithNoRace) {
  const auto train = [](DeviceKind device, const Cluster& cluster) {
    Program program = Must(AnyLengthOn(device)
                               .Minimize("loss", Sgd{.lr = 0.1})
                               .Prepare(Mode::kTrain, {{"x", {4, 2, 4}}})
                               .Prepare(Mode::kTrain, {{"x", {4, 40, 4}}})
                               .Prepare(Mode::kEvaluate, {{"x", {4, 3, 4}}})
                               .Compile(cluster));
    std::vector<Results> steps;
    for (const int64_t length : {2, 40, 3, 2, 2, 40, 3, 40})
      steps.push_back(
          Must(length == 3 ? program.Evaluate(InputsOfLength(3)) : program.Step(InputsOfLength(length))));
    Tensors totals;
    for (const Results& step : steps) totals.emplace(std::to_string(totals.size()), Must(step.Get("total")));
    return totals;
  };
  const Tensors expected = train(DeviceKind::kCpu, {});
  for (const uint64_t seed : {0, 1, 2}) {
    const Simulation simulation({.gpus = 2, .seed = seed});
    test::OnRanks(2, [&](const Cluster& cluster) {
      EXPECT_TRUE(Near(train(DeviceKind::kCuda, cluster), expected, 1e-3));
    });
    ExpectNoFaults(simulation);
  }
}

TEST(ChangingPlans, APredictorOnTwoGpusKeepsItsState) {
  const Simulation simulation({.gpus = 2, .seed = 1});
  test::OnRanks(2, [&](const Cluster& cluster) {
    Predictor cpu = Must(AnyLengthOn(DeviceKind::kCpu).CompilePredictor());
    Predictor gpus = Must(AnyLengthOn(DeviceKind::kCuda).CompilePredictor({}, cluster));
    for (const int64_t length : {2, 5, 2, 1}) {
      EXPECT_TRUE(Near(Must(gpus.Run(InputsOfLength(length))), Must(cpu.Run(InputsOfLength(length))), 1e-5));
      if (length != 5) continue;
      Must(cpu.ResetState());
      Must(gpus.ResetState());
    }
  });
  ExpectNoFaults(simulation);
}

}  // namespace
}  // namespace sluice::gpu_sim
