// The state that outlives steps, and that all of a job's plans share: variables, and constants.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "actor/host_link.h"
#include "core/backend/device.h"
#include "core/plan/plan.h"
#include "core/tensor.h"

namespace sluice {

// A plan with its places in a store. Several executors may run it at once.
struct ResidentPlan {
  Plan plan;
  // For each buffer, its memory if it is a variable or a constant.
  std::vector<std::shared_ptr<void>> stored;
  // For the variables that its constants follow from, and those that its step changes: their versions in the
  // store.
  std::vector<const int64_t*> folded;
  std::vector<int64_t*> changed;
  int64_t constants_version = -1;  // The store's, when the constants were computed.
};

// One thread uses it at a time, and only Admit may be called while steps run.
class VariableStore {
 public:
  static absl::StatusOr<std::shared_ptr<VariableStore>> Create(Device& device);

  // New variables are allocated, with any content. So are constants that no resident plan has.
  absl::StatusOr<std::shared_ptr<ResidentPlan>> Admit(Plan plan);

  // These take row-major tensors of the declared type and shape.
  absl::StatusOr<Tensor> Read(const std::string& name);
  absl::Status Write(const std::string& name, const Tensor& tensor);

  // With the layout that it has on the device.
  const TensorType& StoredType(const std::string& name) const { return variables_.at(name).type; }
  // Copies variables as they are stored, each to an address in the device's host memory.
  absl::Status CopyOut(const std::vector<std::pair<std::string, void*>>& destinations);

  // Whether the plan's constants follow from the variables as they are now.
  bool IsCurrent(const ResidentPlan& plan) const;
  // For a step that is about to start, after its constants were brought up to date.
  void NoteStep(ResidentPlan& plan);
  // Makes every plan compute its constants again.
  void Invalidate() { oldest_valid_ = ++version_; }

 private:
  struct Entry {
    TensorType type;
    std::shared_ptr<void> memory;
    int64_t version = 0;
  };

  VariableStore(Device& device, std::unique_ptr<Stream> stream)
      : device_(device), stream_(std::move(stream)), link_(device, *stream_) {}

  // One allocation, which lasts while any of its pieces does.
  absl::StatusOr<std::vector<std::shared_ptr<void>>> AllocateTogether(const std::vector<int64_t>& sizes);
  absl::Status PlaceVariables(ResidentPlan& resident);
  absl::Status PlaceConstants(ResidentPlan& resident);

  Device& device_;
  std::unique_ptr<Stream> stream_;
  HostLink link_;
  std::map<std::string, Entry> variables_;
  std::map<uint64_t, std::weak_ptr<void>> constants_;
  int64_t version_ = 0;  // Counts the changes to any variable.
  int64_t oldest_valid_ = 0;
};

}  // namespace sluice
