#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "core/backend/device.h"

namespace sluice {

// Blocking copies between ordinary host memory and the device, for use while no step runs.
class HostLink {
 public:
  HostLink(Device& device, Stream& stream) : device_(device), stream_(stream) {}

  absl::Status Upload(void* destination, const void* source, int64_t bytes);
  absl::Status Download(void* destination, const void* source, int64_t bytes);

 private:
  absl::Status Reserve();

  Device& device_;
  Stream& stream_;
  Memory staging_;
};

}  // namespace sluice
