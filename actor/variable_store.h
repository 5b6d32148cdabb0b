// The state that outlives steps, and that all of a job's plans share.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "actor/host_link.h"
#include "core/device.h"
#include "core/plan.h"
#include "core/tensor.h"

namespace sluice {

// Use it only while no step runs.
class VariableStore {
 public:
  VariableStore(Device& device, HostLink& link) : device_(device), link_(link) {}

  // The addresses of the plan's variables. New ones are allocated, with any content.
  absl::StatusOr<std::vector<void*>> Declare(const Plan& plan);

  // These take row-major tensors of the declared type and shape.
  absl::StatusOr<Tensor> Read(const std::string& name) const;
  absl::Status Write(const std::string& name, const Tensor& tensor);

  // Changes whenever a variable may have, so that what was computed from them can be told stale.
  int64_t version() const { return version_; }
  void MarkChanged() { ++version_; }

 private:
  struct Entry {
    TensorType type;
    void* address = nullptr;
  };

  Device& device_;
  HostLink& link_;
  std::vector<Memory> slabs_;
  std::map<std::string, Entry> entries_;
  int64_t version_ = 0;
};

}  // namespace sluice
