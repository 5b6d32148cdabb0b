// Tensor, pipeline and ZeRO parallelism through the CUDA back end and NCCL.
#include <atomic>
#include <thread>

#include "core/base/status.h"
#include "job/ranks/backend.h"
#include "test/gpu_sim/forwarding.h"
#include "test/gpu_sim/libraries/driver.h"
#include "test/gpu_sim/tests/expectations.h"
#include "test/job/parallel/jobs.h"

namespace sluice::gpu_sim {
namespace {

using test::Must;

constexpr Parallel kAllKinds{
    .tensor = 2, .pipeline = 2, .micro_batches = 2, .shard = Shard::kParameters, .recompute = true};

test::Example OnGpus(test::Example example) {
  example.job.Device(DeviceKind::kCuda);
  return example;
}

// What each rank gets, if each sees `visible` of the host's GPUs from its `first`.
std::vector<std::string> GpusOfRanks(int visible, const std::vector<int>& first) {
  const Simulation simulation({.gpus = visible});
  const std::vector<Cluster> ranks = Cluster::InProcess(static_cast<int>(first.size()));
  std::vector<std::string> results(ranks.size());
  std::vector<std::jthread> threads(ranks.size());
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    threads[rank] = std::jthread([&, rank] {
      SetFirstVisibleGpu(first[rank]);
      const absl::StatusOr<Backend> backend = OpenBackend({.device = DeviceKind::kCuda}, ranks[rank]);
      results[rank] = backend.ok() ? backend->device->Describe() : backend.status().ToString();
    });
  }
  threads.clear();
  return results;
}

TEST(SimulatedRanks, EachGetsAGpuOfItsOwnWhicheverItSees) {
  const std::string zero = "cuda (simulated H100, GPU 0)";
  const std::string one = "cuda (simulated H100, GPU 1)";
  EXPECT_EQ(GpusOfRanks(2, {0, 0}), (std::vector{zero, one}));
  EXPECT_EQ(GpusOfRanks(1, {2, 0, 1}), (std::vector{zero, zero, zero}));  // srun --gpus-per-task=1
  EXPECT_EQ(GpusOfRanks(2, {0, 2, 0, 2}), (std::vector{zero, one, one, zero}));
  for (const std::string& refusal : GpusOfRanks(1, {0, 1, 1})) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "INVALID_ARGUMENT: the host of rank 2 has 3 ranks but 1 GPU",
                        refusal);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "rank 1 has taken the one with UUID 0101", refusal);
  }
}

TEST(SimulatedLayouts, AllKindsTogetherMatchOneCpuRank) {
  const test::Example example =
      test::Gpt2Example({.layers = 2, .heads = 3, .width = 12, .context = 5, .vocab = 11, .dropout = 0.1}, 6);
  const Tensors expected = test::Train(example, {});
  const Simulation simulation({.gpus = 8, .seed = 1});
  test::OnRanks(8, [&](const Cluster& cluster) {
    EXPECT_TRUE(test::Near(test::Train(OnGpus(example), kAllKinds, cluster), expected, 1e-4));
  });
  ExpectNoFaults(simulation);
}

TEST(SimulatedLayouts, ExpertsContextAndInterleavingMatchOneCpuRank) {
  const test::Example example = test::MixtralExample();
  const Tensors expected = test::Train(example, {});
  const Simulation simulation({.gpus = 8, .seed = 1});
  test::OnRanks(8, [&](const Cluster& cluster) {
    const Parallel parallel{.pipeline = 2, .micro_batches = 2, .expert = 2, .context = 2, .interleave = 2};
    EXPECT_TRUE(test::Near(test::Train(OnGpus(example), parallel, cluster), expected, 1e-4));
  });
  ExpectNoFaults(simulation);
}

TEST(SimulatedLayouts, FixedSharesGiveTheSameBitsOnAnyRanks) {
  test::Example gpt2 =
      test::Gpt2Example({.layers = 1, .heads = 2, .width = 8, .context = 5, .vocab = 11, .dropout = 0.1}, 6);
  gpt2.job.ClipGradients(0.1);
  for (const test::Example& example : {OnGpus(gpt2), OnGpus(test::ResNetExample(8, 2))}) {
    const Simulation simulation({.gpus = 4, .seed = 1});
    const Tensors expected = test::Train(example, {.fixed_shares = 4});
    for (const auto& [ranks, shard] : {std::pair(2, Shard::kNone), {4, Shard::kParameters}}) {
      test::OnRanks(ranks, [&](const Cluster& cluster) {
        EXPECT_TRUE(
            test::Near(test::Train(example, {.shard = shard, .fixed_shares = 4}, cluster), expected, 0))
            << ranks << " ranks, shard " << static_cast<int>(shard);
      });
    }
    ExpectNoFaults(simulation);
  }
}

TEST(SimulatedLayouts, CustomOpsMatchPlainFunctionsOnTheCpu) {
  const Tensors expected = test::Train(test::CustomOpsExample(/*given_gradients=*/false), {});
  const Simulation simulation({.gpus = 2, .seed = 1});
  test::OnRanks(2, [&](const Cluster& cluster) {
    const test::Example example = OnGpus(test::CustomOpsExample(/*given_gradients=*/true));
    EXPECT_TRUE(test::Near(test::Train(example, {}, cluster), expected, 1e-4));
  });
  ExpectNoFaults(simulation);
}

// Both round alike.
TEST(SimulatedLayouts, Bf16GradientTrafficMatchesCpuRanks) {
  const test::Example example =
      test::Gpt2Example({.layers = 2, .heads = 3, .width = 12, .context = 5, .vocab = 11, .dropout = 0.1}, 6);
  for (const Shard shard : {Shard::kNone, Shard::kParameters}) {
    const Parallel parallel{.shard = shard, .gradient_traffic = GradientTraffic::kBf16};
    const Simulation simulation({.gpus = 2, .seed = 1});
    test::OnRanks(2, [&](const Cluster& cluster) {
      const Tensors expected = test::Train(example, parallel, cluster);
      EXPECT_TRUE(test::Near(test::Train(OnGpus(example), parallel, cluster), expected, 1e-3));
    });
    ExpectNoFaults(simulation);
  }
}

TEST(SimulatedLayouts, EachOrdersItsStreams) {
  const Parallel layouts[] = {{.gradient_traffic = GradientTraffic::kBf16},
                              {.tensor = 4},
                              {.pipeline = 4, .micro_batches = 6},
                              {.micro_batches = 3, .shard = Shard::kOptimizer},
                              {.pipeline = 2, .micro_batches = 3, .shard = Shard::kGradients},
                              {.tensor = 2, .shard = Shard::kParameters, .recompute = true}};
  for (uint64_t seed = 0; seed < 2 * std::size(layouts); ++seed) {
    const Simulation simulation({.gpus = 4, .seed = seed / std::size(layouts) * seed, .arithmetic = false});
    test::OnRanks(4, [&](const Cluster& cluster) {
      test::Train(OnGpus(test::Gpt2Example(test::kSmallGpt2, 6)), layouts[seed % std::size(layouts)],
                  cluster);
    });
    ExpectNoFaults(simulation);
  }
}

TEST(SimulatedLayouts, ANanIsTracedAcrossStagesAndTheUpdateUndone) {
  const Model model = [](const Scope& scope, const Inputs& in) -> Outputs {
    const Value root = Sqrt(nn::Linear(scope / "first", in["x"], 4) - 100);
    return {{"loss", Mean(nn::Linear(scope / "third", nn::Linear(scope / "second", root, 4), 4))}};
  };
  const std::string line = "parallel_test.cc:" + std::to_string(__LINE__ - 3);
  const Simulation simulation({.gpus = 4, .seed = 2});
  test::OnRanks(4, [&](const Cluster& cluster) {
    Program program = Must(JobBuilder(model)
                               .Input("x", {4, 4})
                               .Minimize("loss", Sgd{})
                               .Device(DeviceKind::kCuda)
                               .Parallelize({.pipeline = 2, .micro_batches = 2, .shard = Shard::kOptimizer})
                               .Compile(cluster));
    const Tensors before = Must(program.Weights());
    const auto load = [](int64_t /*first_row*/, const Tensors& rows) {
      std::ranges::fill(rows.at("x").values<float>(), 1);
      return absl::OkStatus();
    };
    const std::string cause = Must(program.FindNotFinite({.batch = 4, .load = load})).value();
    EXPECT_NE(cause.find(line), std::string::npos) << cause;
    EXPECT_TRUE(test::Near(Must(program.Weights()), before, 0));
  });
  ExpectNoFaults(simulation);
}

class CountingDevice final : public ForwardingDevice {
 public:
  CountingDevice(std::unique_ptr<Device> real, std::atomic<int64_t>& held)
      : ForwardingDevice(std::move(real)), held_(held) {}

  absl::StatusOr<Memory> Allocate(int64_t bytes, MemoryKind kind) override {
    ASSIGN_OR_RETURN(Memory memory, ForwardingDevice::Allocate(bytes, kind));
    const int64_t counted = kind == MemoryKind::kDevice ? bytes : 0;
    held_ += counted;
    const auto release = memory.get_deleter();
    return Memory(memory.release(), [this, counted, release](void* address) {
      held_ -= counted;
      release(address);
    });
  }

 private:
  std::atomic<int64_t>& held_;
};

TEST(SimulatedLayouts, TheLargestRankAllocatesThePlansPeakBytes) {
  constexpr int64_t kNcclScratchBytes = int64_t{2} * (8 + 1) * 8;  // For greetings, and no part of a plan.
  for (const Parallel& parallel : {Parallel{.shard = Shard::kParameters}, kAllKinds}) {
    test::Example example = OnGpus(test::Gpt2Example(test::kSmallGpt2, 6));
    example.job.Parallelize(parallel);
    std::array<std::atomic<int64_t>, 8> held{};
    std::atomic<size_t> devices = 0;
    const Simulation simulation(
        {.gpus = 8, .arithmetic = false, .wrap_device = [&](std::unique_ptr<Device> real) {
           return std::make_unique<CountingDevice>(std::move(real), held.at(devices++));
         }});
    const int64_t planned = Must(example.job.Plan(8)).peak_bytes;
    test::OnRanks(8, [&](const Cluster& cluster) {
      Program program = Must(example.job.Compile(cluster));
      Must(program.Step(example.inputs));
      Must(cluster.Agree(program.Wait()));
      EXPECT_EQ(std::ranges::max_element(held)->load(), planned + kNcclScratchBytes);
      Must(cluster.Agree(absl::OkStatus()));
    });
  }
}

}  // namespace
}  // namespace sluice::gpu_sim
