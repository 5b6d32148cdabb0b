// The descriptors of cuDNN's graph API.
#pragma once

#include <cudnn_graph.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cuda/runtime/stream.h"

namespace sluice::cuda {

absl::Status Check(cudnnStatus_t status, std::string_view call);
// Makes the stream's handle, unless it has one.
absl::Status EnsureCudnn(CudaStream& stream);

// Copies share one descriptor, which keeps alive those that it was given. It keeps its first error, so a
// chain of Set calls needs one check, at Finalize.
class Descriptor {
 public:
  explicit Descriptor(cudnnBackendDescriptorType_t type);

  template <typename T>
  Descriptor& Set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, const T& value) {
    if constexpr (!std::is_pointer_v<T>) Note(name, {reinterpret_cast<const char*>(&value), sizeof value});
    return SetArray(name, type, 1, static_cast<const void*>(&value));
  }
  Descriptor& Set(cudnnBackendAttributeName_t name, std::span<const int64_t> values);
  Descriptor& Set(cudnnBackendAttributeName_t name, const Descriptor& child);
  Descriptor& Set(cudnnBackendAttributeName_t name, const std::vector<Descriptor>& children);
  Descriptor& SetArray(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int64_t count,
                       const void* values);
  absl::StatusOr<Descriptor> Finalize();

  // Up to `most` values.
  template <typename T>
  absl::StatusOr<std::vector<T>> Get(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                                     int64_t most) const {
    std::vector<T> values(most);
    const absl::StatusOr<int64_t> count = GetArray(name, type, most, values.data());
    if (!count.ok()) return count.status();
    values.resize(*count);
    return values;
  }
  // Up to `most` descriptors of `type`.
  absl::StatusOr<std::vector<Descriptor>> GetChildren(cudnnBackendAttributeName_t name,
                                                      cudnnBackendDescriptorType_t type, int64_t most) const;
  // How many values an attribute holds.
  absl::StatusOr<int64_t> Count(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type) const;

  cudnnBackendDescriptor_t get() const;
  // All that Set has given it and its children, but for addresses.
  const std::string& recipe() const;

 private:
  void Note(cudnnBackendAttributeName_t name, std::string_view bytes);
  absl::StatusOr<int64_t> GetArray(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                                   int64_t most, void* values) const;

  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace sluice::cuda
