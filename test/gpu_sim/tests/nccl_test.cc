// The NCCL communicator by itself, on simulated GPUs.
#include <gtest/gtest.h>

#include <barrier>
#include <thread>

#include "comm/control/peers.h"
#include "core/base/status.h"
#include "job/cuda/loader.h"
#include "test/comm/mesh_cases.h"
#include "test/gpu_sim/tests/expectations.h"

namespace sluice::gpu_sim {
namespace {

// Calls `body` on a thread for each rank, with that rank's GPU.
void OnRanks(int ranks, const std::function<void(Peers&, Device&)>& body) {
  const std::vector<std::unique_ptr<Peers>> peers = InProcessPeers(ranks);
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] { body(*peers[rank], *Plugin().create_device(rank).value()); });
  }
}

// A connected rank, with memory that both the host and its GPU can use.
class GpuRank {
 public:
  GpuRank(Peers& peers, Device& device, const Mesh& mesh)
      : memory_(device.Allocate(kMeshCaseBytes, MemoryKind::kHost).value()),
        stream_(device.CreateStream().value()),
        done_(device.CreateEvent(/*timed=*/false).value()),
        communicator_(Plugin().create_communicator(peers, device).value()),
        rank_{mesh, peers.rank(), *communicator_, *stream_, static_cast<std::byte*>(memory_.get()), [this] {
                return Finish();
              }} {
    EXPECT_EQ(communicator_->Connect(mesh), absl::OkStatus());
  }

  const MeshRank* operator->() const { return &rank_; }
  const MeshRank& operator*() const { return rank_; }

 private:
  absl::Status Finish() {
    RETURN_IF_ERROR(stream_->Record(*done_));
    for (; !done_->Done().value(); std::this_thread::sleep_for(std::chrono::microseconds(500)))
      RETURN_IF_ERROR(communicator_->Poll());
    return absl::OkStatus();
  }

  Memory memory_;
  std::unique_ptr<Stream> stream_;
  std::unique_ptr<Event> done_;
  std::unique_ptr<Communicator> communicator_;
  MeshRank rank_;
};

TEST(SimulatedNccl, ARankMayNotReplayACollectiveThatAnotherLaunches) {
  const Simulation simulation({.gpus = 2});
  OnRanks(2, [&](Peers& peers, Device& device) {
    const GpuRank rank(peers, device, Mesh::Of(1, 1, 2, 1));
    const auto issue = [&] {
      return rank->communicator.AllReduce(rank->stream, kDataAxis, rank->memory, 1, DType::kF32);
    };
    const auto replay = peers.rank() == 0 ? rank->stream.Capture(issue).value() : nullptr;
    // Whether the call itself fails depends on which rank comes first.
    (replay != nullptr ? replay->Launch() : issue()).IgnoreError();
    rank->finish().IgnoreError();
  });
  ExpectFault(simulation, FaultKind::kCollectiveOrder);
}

TEST(SimulatedNccl, WorksAlongEachAxisWithNothingLeftToLoad) {
  for (const Mesh& mesh : {Mesh::Of(1, 1, 2, 2), Mesh::Of(1, 2, 1, 3)}) {
    Simulation simulation({.gpus = mesh.ranks(), .seed = 1});
    std::barrier toggle(mesh.ranks(),
                        [&, warm = false]() mutable noexcept { simulation.SetWarm(warm = !warm); });
    OnRanks(mesh.ranks(), [&](Peers& peers, Device& device) {
      const GpuRank rank(peers, device, mesh);
      PrepareMeshCases(*rank);
      toggle.arrive_and_wait();
      RunMeshCases(*rank);
      toggle.arrive_and_wait();
    });
    ExpectNoFaults(simulation);
  }
}

// Runs `issue` on each rank, where some ranks' work can never end.
void ExpectOrderFault(const Mesh& mesh, const std::function<absl::Status(const MeshRank&)>& issue) {
  const Simulation simulation({.gpus = mesh.ranks()});
  OnRanks(mesh.ranks(), [&](Peers& peers, Device& device) {
    const GpuRank rank(peers, device, mesh);
    PrepareMeshCases(*rank);
    EXPECT_TRUE(peers.AllGather("").ok());
    const absl::Status issued = issue(*rank);
    const absl::Status status = issued.ok() ? rank->finish() : issued;
    EXPECT_FALSE(status.ok());
    peers.Fail(status);
  });
  ExpectFault(simulation, FaultKind::kCollectiveOrder);
}

TEST(SimulatedNccl, FindsRanksThatBothSendFirst) {
  ExpectOrderFault(Mesh::Of(1, 2, 1, 1), [](const MeshRank& rank) {
    for (const bool sent : {true, false}) {
      const Message message{1 - rank.rank, rank.memory, 8, sent};
      RETURN_IF_ERROR(rank.communicator.Exchange(rank.stream, kStageAxis, {&message, 1}));
    }
    return absl::OkStatus();
  });
}

TEST(SimulatedNccl, FindsAGatherThatMeetsASum) {
  ExpectOrderFault(Mesh::Of(1, 1, 2, 1), [](const MeshRank& rank) {
    const CutTensor tensor{rank.memory, rank.memory + 64, 2, 8};
    return rank.rank == 0 ? rank.communicator.AllGather(rank.stream, kDataAxis, {&tensor, 1})
                          : rank.communicator.AllReduce(rank.stream, kDataAxis, rank.memory, 8, DType::kU8);
  });
}

TEST(SimulatedNccl, FindsTwoAxesOnStreamsThatNothingOrders) {
  const Mesh mesh = Mesh::Of(1, 1, 2, 2);
  const Simulation simulation({.gpus = mesh.ranks()});
  OnRanks(mesh.ranks(), [&](Peers& peers, Device& device) {
    const auto other = device.CreateStream().value();
    const GpuRank rank(peers, device, mesh);
    EXPECT_TRUE(rank->communicator.AllReduce(rank->stream, kDataAxis, rank->memory, 1, DType::kU8).ok());
    EXPECT_TRUE(rank->communicator.AllReduce(*other, kTensorAxis, rank->memory + 1, 1, DType::kU8).ok());
  });
  ExpectFault(simulation, FaultKind::kCollectiveOrder);
}

TEST(SimulatedNccl, AbandonsTheWorkOfAllAxesAfterAFailure) {
  const Mesh mesh = Mesh::Of(1, 2, 2, 1);
  const Simulation simulation({.gpus = mesh.ranks()});
  OnRanks(mesh.ranks(), [&](Peers& peers, Device& device) {
    const GpuRank rank(peers, device, mesh);
    PrepareMeshCases(*rank);
    if (peers.rank() == 0) {
      const Message message{1, rank->memory, 8, true};
      const CutTensor tensor{rank->memory, rank->memory + 64, 3, 8};
      EXPECT_TRUE(rank->communicator.Exchange(rank->stream, kStageAxis, {&message, 1}).ok());
      EXPECT_TRUE(rank->communicator.AllGather(rank->stream, kDataAxis, {&tensor, 1}).ok());
    }
    EXPECT_TRUE(peers.AllGather("").ok());
    peers.Fail(Failed("a rank lost its GPU"));
  });
  // Otherwise freeing rank 0's memory would have had to wait.
  ExpectNoFaults(simulation);
}

TEST(SimulatedNccl, GivesUpOnlyOnWorkThatNeedsARankThatHasFinished) {
  const Mesh mesh = Mesh::Of(1, 3, 1, 1);
  const Simulation simulation({.gpus = mesh.ranks()});
  std::vector<std::unique_ptr<Peers>> peers = InProcessPeers(mesh.ranks());
  const auto run = [&](int index) {
    const std::unique_ptr<Device> device = Plugin().create_device(index).value();
    const GpuRank rank(*peers[index], *device, mesh);
    PrepareMeshCases(*rank);
    if (index == 0) return;
    const Message message{index == 1 ? 0 : 1, rank->memory, 8, false};
    // Rank 2 begins first, so it would also give up first if any departure counted.
    while (!peers[index]->HasLeft(0)) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    if (index == 1) std::this_thread::sleep_for(std::chrono::milliseconds(100));
    EXPECT_TRUE(rank->communicator.Exchange(rank->stream, kStageAxis, {&message, 1}).ok());
    absl::Status status;
    for (; status.ok(); std::this_thread::sleep_for(std::chrono::milliseconds(10))) {
      status = rank->communicator.Poll();
      status.Update(peers[index]->status());
    }
    EXPECT_TRUE(status.message().starts_with("rank 0 finished while rank 1 still waited")) << status;
  };
  const std::jthread one(run, 1);
  const std::jthread two(run, 2);
  run(0);
  peers[0].reset();
}

TEST(SimulatedNccl, GivesUpOnARankThatNeverConnects) {
  const Simulation simulation({.gpus = 2});
  const absl::Status failure = Failed("rank 1 lost its GPU");
  OnRanks(2, [&](Peers& peers, Device& device) {
    if (peers.rank() == 0) {
      EXPECT_EQ(Plugin().create_communicator(peers, device).value()->Connect(Mesh::Of(1, 1, 2, 1)), failure);
      return;
    }
    // It takes the unique id, so the other goes on into NCCL.
    for (int round = 0; round < 2; ++round) EXPECT_TRUE(peers.AllGather("").ok());
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    peers.Fail(failure);
  });
  ExpectNoFaults(simulation);
}

TEST(SimulatedNccl, ListensOnLoopbackAndWaitsForTheJobsTimeout) {
  const Simulation simulation({.gpus = 2});
  OnRanks(2, [&](Peers& peers, Device& device) {
    if (peers.rank() == 0) {
      peers.SetTimeout(0.05);
      const absl::Status status =
          Plugin().create_communicator(peers, device).value()->Connect(Mesh::Of(1, 1, 2, 1));
      EXPECT_TRUE(absl::IsDeadlineExceeded(status));
      EXPECT_PRED_FORMAT2(testing::IsSubstring, "in 0.05 s (timeout)", std::string(status.message()));
      return;
    }
    // It is alive, but never comes into NCCL.
    while (peers.status().ok() && peers.AllGather("").ok()) {
    }
  });
  EXPECT_STREQ(std::getenv("NCCL_SOCKET_IFNAME"), "lo");
}

}  // namespace
}  // namespace sluice::gpu_sim
