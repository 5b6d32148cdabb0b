// All that the runtime knows of a back end: memory, streams, events and kernels.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "core/backend/kernel_spec.h"
#include "core/backend/target.h"
#include "core/parallel.h"

namespace sluice {

// A point in a stream's work. One that was never recorded counts as done.
class Event {
 public:
  virtual ~Event() = default;
  // Never blocks. Any thread may ask.
  virtual absl::StatusOr<bool> Done() = 0;
  // For two timed events that are done.
  virtual absl::StatusOr<double> SecondsSince(const Event& earlier) = 0;
};

// Work that a stream has captured. It must not outlive that stream, nor the kernels that it launches.
class Replay {
 public:
  virtual ~Replay() = default;
  // Gives the stream all of the work again, on the same addresses, for the price of one launch.
  virtual absl::Status Launch() = 0;
};

// Work that runs in the order given. On a CPU it has run when the call returns; on a GPU, later.
// One thread uses a stream at a time.
class Stream {
 public:
  virtual ~Stream() = default;
  // Between any two of the device's allocations, host or device.
  virtual absl::Status Copy(void* destination, const void* source, int64_t bytes) = 0;
  virtual absl::Status Record(Event& event) = 0;
  // Later work waits for the event's latest record at the time of this call.
  virtual absl::Status Wait(Event& event) = 0;
  // Blocks the host. Never called in a warm step, nor behind a collective.
  virtual absl::Status Synchronize() = 0;
  // Keeps the work that `issue` gives this stream, and others between a wait for it and its wait for them,
  // and runs none. Null, with no call of `issue`, where replays would gain nothing. After an error the stream
  // is as it was. Called while no step is running, so it may allocate and wait.
  virtual absl::StatusOr<std::unique_ptr<Replay>> Capture(absl::FunctionRef<absl::Status()> /*issue*/) {
    return nullptr;
  }
  // For an event that only the host asks about. In a capture, each launch of the replay records it.
  virtual absl::Status RecordForHost(Event& event) { return Record(event); }
  // The cudaStream_t, for a communicator. Null on a CPU.
  virtual void* native_handle() = 0;
};

struct KernelArgs {
  std::span<void* const> inputs;
  std::span<void* const> outputs;
  void* workspace = nullptr;  // Target::WorkspaceBytes of them, with any content.
};

// Prepared once; a launch neither allocates nor waits. Addresses are multiples of kBufferAlignment and
// may differ between launches. Inputs may be empty, but at least one output is not. What a launch gives the
// stream depends on nothing but `args`, since it may be captured once and replayed.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual absl::Status Launch(Stream& stream, const KernelArgs& args) = 0;
};

enum class MemoryKind : uint8_t {
  kDevice,
  kHost,  // Pinned, where the device copies asynchronously.
};

using Memory = std::unique_ptr<void, std::function<void(void*)>>;

// Must outlive all that it makes.
class Device {
 public:
  virtual ~Device() = default;

  virtual const Target& target() const = 0;
  virtual std::string Describe() const = 0;  // "cpu (AVX2, 2 threads)"
  // Its CUDA ordinal, if it is a GPU.
  virtual std::optional<int> gpu() const { return std::nullopt; }
  // The most arithmetic that it can do in a second, if that is known.
  virtual std::optional<double> PeakFlops(Precision /*precision*/) const { return std::nullopt; }
  // What this rank could still allocate on the device.
  virtual int64_t AvailableBytes() const = 0;

  // Each thread calls this before it uses the device or anything made by it.
  virtual absl::Status AttachThread() = 0;

  // Aligned to kBufferAlignment, with any content. Zero bytes are legal.
  virtual absl::StatusOr<Memory> Allocate(int64_t bytes, MemoryKind kind) = 0;
  virtual absl::StatusOr<std::unique_ptr<Stream>> CreateStream() = 0;
  virtual absl::StatusOr<std::unique_ptr<Event>> CreateEvent(bool timed) = 0;
  // For launches on `stream` only, unless the op is elementwise. Called while no step is running, so it may
  // allocate and wait.
  virtual absl::StatusOr<std::unique_ptr<Kernel>> Prepare(const KernelSpec& spec, Stream& stream) = 0;
};

}  // namespace sluice
