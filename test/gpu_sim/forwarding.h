// For putting something between the engine and a device.
#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "core/backend/device.h"

namespace sluice::gpu_sim {

class ForwardingDevice : public Device {
 public:
  explicit ForwardingDevice(std::unique_ptr<Device> device) : device_(std::move(device)) {}

  const Target& target() const override { return device_->target(); }
  std::string Describe() const override { return device_->Describe(); }
  std::optional<int> gpu() const override { return device_->gpu(); }
  int64_t AvailableBytes() const override { return device_->AvailableBytes(); }
  absl::Status AttachThread() override { return device_->AttachThread(); }
  absl::StatusOr<Memory> Allocate(int64_t bytes, MemoryKind kind) override {
    return device_->Allocate(bytes, kind);
  }
  absl::StatusOr<std::unique_ptr<Stream>> CreateStream() override { return device_->CreateStream(); }
  absl::StatusOr<std::unique_ptr<Event>> CreateEvent(bool timed) override {
    return device_->CreateEvent(timed);
  }
  absl::StatusOr<std::unique_ptr<Kernel>> Prepare(const KernelSpec& spec, Stream& stream) override {
    return device_->Prepare(spec, stream);
  }

 private:
  std::unique_ptr<Device> device_;
};

class WrappedKernel final : public Kernel {
 public:
  using Launcher = std::function<absl::Status(Kernel& wrapped, Stream&, const KernelArgs&)>;

  WrappedKernel(std::unique_ptr<Kernel> kernel, Launcher launch)
      : kernel_(std::move(kernel)), launch_(std::move(launch)) {}

  absl::Status Launch(Stream& stream, const KernelArgs& args) override {
    return launch_(*kernel_, stream, args);
  }

 private:
  std::unique_ptr<Kernel> kernel_;
  Launcher launch_;
};

}  // namespace sluice::gpu_sim
