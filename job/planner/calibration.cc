#include "job/planner/calibration.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <functional>
#include <limits>
#include <span>
#include <thread>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "core/base/status.h"
#include "core/ops/build.h"
#include "job/ops.h"
#include "job/ranks/cluster_state.h"
#include "scheduler/cost/cost_model.h"

namespace sluice {
namespace {

constexpr double kSecondsForEach = 0.4;

using Work = std::function<absl::Status()>;

// Times work on one stream of each rank.
class Bench {
 public:
  Bench(Device& device, const Cluster& cluster) : device_(device), peers_(*StateOf(cluster).peers) {}

  absl::Status Open() {
    ASSIGN_OR_RETURN(stream_, device_.CreateStream());
    ASSIGN_OR_RETURN(event_, device_.CreateEvent(/*timed=*/false));
    return absl::OkStatus();
  }

  Device& device() const { return device_; }
  Stream& stream() const { return *stream_; }
  void Watch(Communicator* communicator) { communicator_ = communicator; }

  // Unlike Stream::Synchronize, it gives up if another rank fails.
  absl::Status Wait() const {
    RETURN_IF_ERROR(stream_->Record(*event_));
    while (true) {
      ASSIGN_OR_RETURN(const bool done, event_->Done());
      if (done) return absl::OkStatus();
      RETURN_IF_ERROR(peers_.status());
      if (communicator_ != nullptr) RETURN_IF_ERROR(communicator_->Poll());
      std::this_thread::yield();
    }
  }

  // The median time of `work` on the slowest rank, over rounds that take about `seconds` in all.
  absl::StatusOr<double> Time(const Work& work, double seconds) const {
    constexpr size_t kRounds = 9;
    RETURN_IF_ERROR(Round(work, 1).status());  // A first launch may compile, connect or touch new pages.
    std::vector<double> times;
    for (int64_t repeats = 1; times.size() < kRounds;) {
      ASSIGN_OR_RETURN(const double round, Round(work, repeats));
      times.push_back(round / static_cast<double>(repeats));
      if (round * 1.5 * kRounds >= seconds) continue;
      times.clear();
      repeats *= 2;
    }
    std::ranges::sort(times);
    return times[kRounds / 2];
  }

  absl::StatusOr<double> Round(const Work& work, int64_t repeats) const {
    const auto start = std::chrono::steady_clock::now();
    for (int64_t i = 0; i < repeats; ++i) RETURN_IF_ERROR(work());
    RETURN_IF_ERROR(Wait());
    const std::chrono::duration<double> own = std::chrono::steady_clock::now() - start;
    ASSIGN_OR_RETURN(const std::vector<std::string> all, peers_.AllGather(absl::StrCat(own.count())));
    double slowest = 0;
    for (const std::string& text : all) {
      if (double seconds = 0; absl::SimpleAtod(text, &seconds)) slowest = std::max(slowest, seconds);
    }
    return slowest;
  }

 private:
  Device& device_;
  Peers& peers_;
  Communicator* communicator_ = nullptr;
  std::unique_ptr<Stream> stream_;
  std::unique_ptr<Event> event_;
};

// Kernels that each read two tensors of one type and write a third.
class Probe {
 public:
  explicit Probe(const Bench& bench) : bench_(bench) {}

  absl::Status Prepare(const Graph& graph) {
    Device& device = bench_.device();
    int64_t workspace = 0;
    for (const Node& node : graph.nodes) {
      const KernelSpec spec = graph.SpecOf(node);
      ASSIGN_OR_RETURN(kernels_.emplace_back(), device.Prepare(spec, bench_.stream()));
      workspace = std::max(workspace, device.target().WorkspaceBytes(spec));
    }
    const int64_t bytes = graph.type(graph.inputs[0].value).bytes();
    for (const int64_t size : {bytes, bytes, bytes, workspace}) {
      ASSIGN_OR_RETURN(memory_.emplace_back(), device.Allocate(size, MemoryKind::kDevice));
    }
    // An ordinary number in every float type. Zeros would cost a GPU less power, and so run faster.
    ASSIGN_OR_RETURN(const Memory host, device.Allocate(bytes, MemoryKind::kHost));
    std::memset(host.get(), 0x3b, bytes);
    for (const int input : {0, 1})
      RETURN_IF_ERROR(bench_.stream().Copy(memory_[input].get(), host.get(), bytes));
    return bench_.stream().Synchronize();
  }

  absl::Status Launch() const {
    void* const inputs[] = {memory_[0].get(), memory_[1].get()};
    void* const outputs[] = {memory_[2].get()};
    for (const std::unique_ptr<Kernel>& kernel : kernels_)
      RETURN_IF_ERROR(kernel->Launch(bench_.stream(), {inputs, outputs, memory_[3].get()}));
    return absl::OkStatus();
  }

 private:
  const Bench& bench_;
  std::vector<Memory> memory_;
  std::vector<std::unique_ptr<Kernel>> kernels_;
};

enum class Load : uint8_t { kSum, kProducts };

Graph GraphOf(Load load, DType dtype, int64_t side) {
  Graph graph;
  const ValueId a = graph.AddInput("a", {dtype, {side, side}});
  const ValueId b = graph.AddInput("b", {dtype, {side, side}});
  if (load == Load::kSum) {
    ops::Map(graph, ScalarOp::kAdd, {a, b});
    return graph;
  }
  // Those of a layer's forward and backward passes.
  for (const auto& [flip_a, flip_b] : {std::pair(false, false), {false, true}, {true, false}})
    ops::MatMul(graph, a, b, flip_a, flip_b);
  return graph;
}

struct Sample {
  Graph graph;
  double seconds = 0;
};

// Doubles the side until the kernels are long enough to be at full speed, and too large for the caches.
absl::StatusOr<Sample> TimeKernels(const Bench& bench, Load load, DType dtype, int64_t longest_side) {
  constexpr double kLongEnough = 0.012;
  for (int64_t side = std::min<int64_t>(64, longest_side);; side *= 2) {
    Sample sample{GraphOf(load, dtype, side)};
    RETURN_IF_ERROR(sample.graph.status());
    Probe probe(bench);
    RETURN_IF_ERROR(probe.Prepare(sample.graph));
    const Work work = [&] { return probe.Launch(); };
    ASSIGN_OR_RETURN(const double glance, bench.Time(work, 0));
    if (glance < kLongEnough && side < longest_side) continue;
    ASSIGN_OR_RETURN(sample.seconds, bench.Time(work, kSecondsForEach));
    return sample;
  }
}

// Sets one of `rates` so that the cost model gives the sample's time. The others explain at most half of it.
void Fit(const Sample& sample, double Rates::* rate, Rates& rates) {
  const auto predict = [&](double value) {
    rates.*rate = value;
    double seconds = 0;
    for (const Node& node : sample.graph.nodes) seconds += KernelSeconds(sample.graph.SpecOf(node), rates);
    return seconds;
  };
  const double others = predict(std::numeric_limits<double>::infinity());
  const double amount = predict(1) - others;
  rates.*rate = amount / std::max(sample.seconds - others, sample.seconds / 2);
}

absl::Status CheckSums(const Bench& bench, const Cluster& cluster, const Work& all_reduce, void* data,
                       int64_t count) {
  const int64_t bytes = count * SizeOf(DType::kF32);
  ASSIGN_OR_RETURN(const Memory host, bench.device().Allocate(bytes, MemoryKind::kHost));
  const std::span values(static_cast<float*>(host.get()), count);
  // Small enough that sums are exact.
  constexpr int64_t kPeriod = 61;
  const auto term = [](int64_t rank, int64_t index) { return static_cast<float>((rank + index) % kPeriod); };
  for (int64_t i = 0; i < count; ++i) values[i] = term(cluster.rank(), i);
  RETURN_IF_ERROR(bench.stream().Copy(data, host.get(), bytes));
  RETURN_IF_ERROR(all_reduce());
  RETURN_IF_ERROR(bench.stream().Copy(host.get(), data, bytes));
  RETURN_IF_ERROR(bench.Wait());
  std::vector<float> sums(kPeriod);
  for (int64_t i = 0; i < kPeriod; ++i) {
    for (int rank = 0; rank < cluster.size(); ++rank) sums[i] += term(rank, i);
  }
  for (int64_t i = 0; i < count; ++i) {
    if (values[i] == sums[i % kPeriod]) continue;
    return Failed("an all-reduce gave rank ", cluster.rank(), " the sum ", values[i], " at element ", i,
                  ", where it should be ", sums[i % kPeriod]);
  }
  // So that summing them again and again changes nothing.
  std::ranges::fill(values, 0.0F);
  RETURN_IF_ERROR(bench.stream().Copy(data, host.get(), bytes));
  return bench.Wait();
}

// The time of an all-reduce of `count` floats, whose sums it checks.
absl::StatusOr<double> TimeLargeAllReduce(const Backend& backend, const Cluster& cluster, const Mesh& mesh,
                                          int64_t count) {
  Device& device = *backend.device;
  Bench bench(device, cluster);
  RETURN_IF_ERROR(bench.Open());
  ASSIGN_OR_RETURN(const Memory data, device.Allocate(count * SizeOf(DType::kF32), MemoryKind::kDevice));
  ASSIGN_OR_RETURN(const std::unique_ptr<Communicator> communicator,
                   backend.create_communicator(*StateOf(cluster).peers, device));
  absl::Cleanup abort = [&] { communicator->Abort(); };
  RETURN_IF_ERROR(communicator->Connect(mesh));
  bench.Watch(communicator.get());
  const Work all_reduce = [&] {
    return communicator->AllReduce(bench.stream(), kDataAxis, data.get(), count, DType::kF32);
  };
  RETURN_IF_ERROR(CheckSums(bench, cluster, all_reduce, data.get(), count));
  ASSIGN_OR_RETURN(const double seconds, bench.Time(all_reduce, kSecondsForEach));
  std::move(abort).Cancel();
  return seconds;
}

// In a real job, since handing a tensor to the collectives' lane and back may cost more than sending it.
absl::StatusOr<double> TimeSmallAllReduce(const JobSpec& spec, Device& device, const Cluster& cluster) {
  constexpr int kChain = 32;
  const Model chain = [](const Scope& /*scope*/, const Inputs& in) -> Outputs {
    Value x = in["x"];
    for (int i = 1; i < kChain; ++i) x = Maximum(x, Mean(x));
    return {{"mean", Mean(x)}};
  };
  JobBuilder job(chain);
  job.SyntheticInput("x", {cluster.size()}, DType::kF32, Initializer::Normal(0, 1)).Device(spec.device);
  if (spec.threads) job.Threads(*spec.threads);
  ASSIGN_OR_RETURN(Program program, job.Compile(cluster));
  const Work step = [&] {
    RETURN_IF_ERROR(program.Evaluate({}).status());
    return program.Wait();
  };
  Bench bench(device, cluster);
  RETURN_IF_ERROR(bench.Open());
  ASSIGN_OR_RETURN(const double seconds, bench.Time(step, kSecondsForEach));
  return seconds / kChain;
}

}  // namespace

absl::Status MeasureKernels(Device& device, const Cluster& cluster, Rates& rates) {
  constexpr int64_t kTinySide = 16;
  constexpr int64_t kLongestSide = 4096;
  Bench bench(device, cluster);
  RETURN_IF_ERROR(bench.Open());
  ASSIGN_OR_RETURN(const Sample launch, TimeKernels(bench, Load::kProducts, DType::kF32, kTinySide));
  rates.kernel_seconds = launch.seconds / static_cast<double>(launch.graph.nodes.size());
  ASSIGN_OR_RETURN(const Sample sum, TimeKernels(bench, Load::kSum, DType::kF32, kLongestSide));
  Fit(sum, &Rates::bytes_per_second, rates);
  ASSIGN_OR_RETURN(const Sample full, TimeKernels(bench, Load::kProducts, DType::kF32, kLongestSide));
  Fit(full, &Rates::flops_per_second, rates);
  ASSIGN_OR_RETURN(const Sample half, TimeKernels(bench, Load::kProducts, DType::kBF16, kLongestSide));
  Fit(half, &Rates::half_flops_per_second, rates);
  return absl::OkStatus();
}

absl::StatusOr<Rates::Link> MeasureLink(const JobSpec& spec, const Backend& backend, const Cluster& cluster) {
  constexpr int64_t kLargeCount = 4 << 20;  // About a bucket of gradients.
  const Mesh mesh = Mesh::Of(1, 1, cluster.size(), 1);
  ASSIGN_OR_RETURN(const double large, TimeLargeAllReduce(backend, cluster, mesh, kLargeCount));
  ASSIGN_OR_RETURN(const double small, TimeSmallAllReduce(spec, *backend.device, cluster));
  // What the cost model counts in such an all-reduce.
  const auto count = [&](Rates::Link link, int64_t elements) {
    return ReshardSeconds(Placement::Partial(), Placement::Broadcast(),
                          static_cast<double>(elements * SizeOf(DType::kF32)), mesh, kDataAxis,
                          {.within_host = link, .between_hosts = link});
  };
  const double messages = count({1, 1}, 0);
  const double bytes = count({1, 0}, kLargeCount);
  return Rates::Link{bytes / std::max(large - small, large / 2), small / messages};
}

}  // namespace sluice
