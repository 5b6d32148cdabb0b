// Each test breaks one thing between the real runtime and the real back end, in a job that is otherwise
// clean.
#include <gtest/gtest.h>

#include <thread>

#include "core/base/status.h"
#include "test/gpu_sim/forwarding.h"
#include "test/gpu_sim/tests/expectations.h"
#include "test/gpu_sim/tests/resnet_run.h"

namespace sluice::gpu_sim {
namespace {

// A rank's streams are numbered as the runtime makes them; the store's and the communicator's come first.
enum class Lane : uint8_t { kNone, kStore, kWarmUp, kCopyIn, kCompute, kCollectives, kCopyOut };

struct Sabotage {
  Lane skips_waits = Lane::kNone;
  Lane skips_records = Lane::kNone;
  Lane synchronizes = Lane::kNone;  // After each copy.
  Lane allocates = Lane::kNone;     // Likewise.
  bool lanes_skip_attaching = false;
};

class BadStream final : public Stream {
 public:
  BadStream(std::unique_ptr<Stream> real, Device& device, Sabotage sabotage, Lane lane)
      : real_(std::move(real)), device_(device), sabotage_(sabotage), lane_(lane) {}

  static Stream& Unwrap(Stream& stream) { return *static_cast<BadStream&>(stream).real_; }

  absl::Status Copy(void* destination, const void* source, int64_t bytes) override {
    RETURN_IF_ERROR(real_->Copy(destination, source, bytes));
    if (lane_ == sabotage_.allocates) return device_.Allocate(bytes, MemoryKind::kDevice).status();
    return lane_ == sabotage_.synchronizes ? Synchronize() : absl::OkStatus();
  }
  absl::Status Record(Event& event) override {
    return lane_ == sabotage_.skips_records ? absl::OkStatus() : real_->Record(event);
  }
  absl::Status Wait(Event& event) override {
    return lane_ == sabotage_.skips_waits ? absl::OkStatus() : real_->Wait(event);
  }
  absl::Status Synchronize() override { return real_->Synchronize(); }
  absl::StatusOr<std::unique_ptr<Replay>> Capture(absl::FunctionRef<absl::Status()> issue) override {
    return real_->Capture(issue);
  }
  absl::Status RecordForHost(Event& event) override { return real_->RecordForHost(event); }
  void* native_handle() override { return real_->native_handle(); }

 private:
  std::unique_ptr<Stream> real_;
  Device& device_;
  Sabotage sabotage_;
  Lane lane_;
};

class BadDevice final : public ForwardingDevice {
 public:
  BadDevice(std::unique_ptr<Device> real, Sabotage sabotage)
      : ForwardingDevice(std::move(real)), sabotage_(sabotage) {}

  absl::Status AttachThread() override {
    const bool skips = sabotage_.lanes_skip_attaching && std::this_thread::get_id() != creator_;
    return skips ? absl::OkStatus() : ForwardingDevice::AttachThread();
  }

  absl::StatusOr<std::unique_ptr<Stream>> CreateStream() override {
    ASSIGN_OR_RETURN(auto real, ForwardingDevice::CreateStream());
    return std::make_unique<BadStream>(std::move(real), *this, sabotage_, static_cast<Lane>(++streams_));
  }

  absl::StatusOr<std::unique_ptr<Kernel>> Prepare(const KernelSpec& spec, Stream& stream) override {
    ASSIGN_OR_RETURN(auto real, ForwardingDevice::Prepare(spec, BadStream::Unwrap(stream)));
    return std::make_unique<WrappedKernel>(std::move(real),
                                           [](Kernel& kernel, Stream& on, const KernelArgs& args) {
                                             return kernel.Launch(BadStream::Unwrap(on), args);
                                           });
  }

 private:
  Sabotage sabotage_;
  std::thread::id creator_ = std::this_thread::get_id();
  int streams_ = 0;
};

// Holds its first all-reduce back until after the second.
class SwappingCommunicator final : public Communicator {
 public:
  explicit SwappingCommunicator(std::unique_ptr<Communicator> real) : real_(std::move(real)) {}

  absl::Status Connect(const Mesh& mesh) override { return real_->Connect(mesh); }
  absl::Status AllReduce(Stream& stream, size_t axis, void* data, int64_t count, DType dtype) override {
    const auto issue = [=, this, &stream] { return real_->AllReduce(stream, axis, data, count, dtype); };
    if (++calls_ == 1) {
      first_ = issue;
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(issue());
    return calls_ == 2 ? first_() : absl::OkStatus();
  }
  absl::Status AllGather(Stream& stream, size_t axis, std::span<const CutTensor> tensors) override {
    return real_->AllGather(stream, axis, tensors);
  }
  absl::Status ReduceScatter(Stream& stream, size_t axis, std::span<const CutTensor> tensors,
                             DType dtype) override {
    return real_->ReduceScatter(stream, axis, tensors, dtype);
  }
  absl::Status Exchange(Stream& stream, size_t axis, std::span<const Message> messages) override {
    return real_->Exchange(stream, axis, messages);
  }
  absl::Status Poll() override { return real_->Poll(); }
  void Abort() override { real_->Abort(); }
  void SetReplayDropper(const std::function<void()>& drop) override { real_->SetReplayDropper(drop); }

 private:
  std::unique_ptr<Communicator> real_;
  int calls_ = 0;
  std::function<absl::Status()> first_;
};

Options Planting(Sabotage sabotage) {
  return {.gpus = 2, .arithmetic = false, .wrap_device = [sabotage](std::unique_ptr<Device> device) {
            return std::make_unique<BadDevice>(std::move(device), sabotage);
          }};
}

void ExpectCaught(Options options, FaultKind kind) {
  Simulation simulation(std::move(options));
  // Some faults show only while the host is two steps ahead, which in a short run it may never be.
  Train({.steps = 30}, &simulation);
  ExpectFault(simulation, kind);
}

TEST(PlantedFaults, NoneWithoutSabotage) {
  Simulation simulation(Planting({}));
  EXPECT_EQ(Train({}, &simulation).statuses, std::vector<absl::Status>(2));
  ExpectNoFaults(simulation);
}

TEST(PlantedFaults, MissingWaitsOnAnyStream) {
  for (const Lane lane : {Lane::kCopyIn, Lane::kCompute, Lane::kCollectives, Lane::kCopyOut}) {
    SCOPED_TRACE(static_cast<int>(lane));
    ExpectCaught(Planting({.skips_waits = lane}), FaultKind::kUnorderedAccess);
  }
}

// An event that was never recorded counts as done, so the host reads the results too soon.
TEST(PlantedFaults, HostReadsBeforeTheCopy) {
  ExpectCaught(Planting({.skips_records = Lane::kCopyOut}), FaultKind::kUnorderedAccess);
}

TEST(PlantedFaults, WaitBeforeRecord) {
  ExpectCaught(Planting({.skips_records = Lane::kCollectives}), FaultKind::kWaitBeforeRecord);
}

TEST(PlantedFaults, AllocationInAWarmStep) {
  ExpectCaught(Planting({.allocates = Lane::kCopyIn}), FaultKind::kStall);
}

TEST(PlantedFaults, SynchronisationInAWarmStep) {
  ExpectCaught(Planting({.synchronizes = Lane::kCopyIn}), FaultKind::kStall);
}

TEST(PlantedFaults, WorkOnTheWrongDevice) {
  ExpectCaught(Planting({.lanes_skip_attaching = true}), FaultKind::kWrongDevice);
}

TEST(PlantedFaults, CollectivesOutOfOrder) {
  Options options = Planting({});
  options.wrap_communicator = [](std::unique_ptr<Communicator> real,
                                 int rank) -> std::unique_ptr<Communicator> {
    if (rank == 0) return real;
    return std::make_unique<SwappingCommunicator>(std::move(real));
  };
  ExpectCaught(options, FaultKind::kCollectiveOrder);
}

}  // namespace
}  // namespace sluice::gpu_sim
