// What a job may take of a GPU's memory, and what it leaves to the libraries.
#include "job/cuda/loader.h"
#include "test/gpu_sim/tests/expectations.h"
#include "test/job/api/support.h"

namespace sluice::gpu_sim {
namespace {

using test::Must;

constexpr int64_t kMebibyte = int64_t{1} << 20;

// The result of its one product has 4 GiB on each rank, which is more than the reserve.
JobBuilder WideJob(int64_t ranks) {
  JobBuilder job([](const Scope& scope, const Inputs& in) {
    return Outputs{{"loss", CrossEntropy(nn::Linear(scope, in["x"], 1 << 14), in["y"])}};
  });
  return job.Input("x", {ranks << 16, 8})
      .Input("y", {ranks << 16}, DType::kI64)
      .Minimize("loss", Sgd{})
      .DisablePass("heads")
      .Device(DeviceKind::kCuda);
}

// Another user of a GPU.
class Neighbour {
 public:
  explicit Neighbour(int gpu) : device_(Must(Must(LoadCudaPlugin())->create_device(gpu))) {}

  void Take(int64_t bytes) { memory_.push_back(Must(device_->Allocate(bytes, MemoryKind::kDevice))); }
  void LeaveAvailable(int64_t bytes) { Take(device_->AvailableBytes() - bytes); }

 private:
  std::unique_ptr<Device> device_;
  std::vector<Memory> memory_;
};

TEST(SimulatedMemory, APlanMayNotTakeTheLastOfIt) {
  const Simulation simulation({.arithmetic = false});
  const JobBuilder job = WideJob(1);
  Neighbour neighbour(0);
  neighbour.Take(80 * 1024 * kMebibyte - Must(job.Plan()).peak_bytes - 256 * kMebibyte);
  EXPECT_TRUE(test::Refused(job.Compile().status(), {"the plan needs", "free memory"}));
  ExpectNoFaults(simulation);
}

TEST(SimulatedMemory, APlanThatJustFitsCanTryTheKernelsOfAnother) {
  const Simulation simulation({.arithmetic = false});
  JobBuilder job = WideJob(1);
  job.Prepare(Mode::kEvaluate, (1 << 16) - 8);
  Neighbour neighbour(0);
  neighbour.LeaveAvailable(Must(job.Plan()).peak_bytes + kMebibyte);
  Program program = Must(job.Compile());
  Must(program.Step({{"x", Tensor(DType::kF32, {1 << 16, 8})}, {"y", test::Labels("y", 1 << 16)}}));
  Must(program.Wait());
  ExpectNoFaults(simulation);
}

TEST(SimulatedMemory, WhatTheCommunicatorTakesIsNotOfferedToThePlan) {
  const JobBuilder job = WideJob(2);
  const int64_t needed = Must(job.Plan(2)).peak_bytes;
  for (const int64_t taken : {128 * kMebibyte, 384 * kMebibyte}) {
    std::array<std::optional<Neighbour>, 2> neighbours;
    const auto take_on_rank_1 = [&](std::unique_ptr<Communicator> communicator, int rank) {
      if (rank == 1) neighbours[rank]->Take(taken);
      return communicator;
    };
    const Simulation simulation({.gpus = 2, .arithmetic = false, .wrap_communicator = take_on_rank_1});
    test::OnRanks(2, [&](const Cluster& cluster) {
      std::optional<Neighbour>& neighbour = neighbours[cluster.rank()];
      neighbour.emplace(cluster.rank()).LeaveAvailable(needed + 256 * kMebibyte);
      const absl::Status status = job.Compile(cluster).status();
      EXPECT_TRUE(taken < 256 * kMebibyte ? status.ok()
                                          : bool{test::Refused(status, {"the plan needs", "free memory"})})
          << status;
      neighbour.reset();
    });
    ExpectNoFaults(simulation);
  }
}

}  // namespace
}  // namespace sluice::gpu_sim
