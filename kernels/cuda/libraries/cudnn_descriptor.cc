#include "kernels/cuda/libraries/cudnn_descriptor.h"

#include <algorithm>

#include "kernels/cuda/runtime/api.h"

namespace sluice::cuda {

absl::Status Check(cudnnStatus_t status, std::string_view call) {
  if (status == CUDNN_STATUS_SUCCESS) return absl::OkStatus();
  char reason[512] = "";
  cudnnGetLastErrorString(reason, sizeof reason);
  return Failed(call, ": ", cudnnGetErrorString(status), reason[0] == '\0' ? "" : ": ", reason);
}

absl::Status EnsureCudnn(CudaStream& stream) {
  if (stream.cudnn() != nullptr) return absl::OkStatus();
  cudnnHandle_t handle = nullptr;
  RETURN_IF_ERROR(Check(cudnnCreate(&handle), "cudnnCreate"));
  std::shared_ptr<cudnnContext> owner(handle, cudnnDestroy);
  RETURN_IF_ERROR(Check(cudnnSetStream(handle, stream.get()), "cudnnSetStream"));
  stream.cudnn() = std::move(owner);
  return absl::OkStatus();
}

struct Descriptor::State {
  std::vector<Descriptor> needs;  // First, so that they are destroyed last.
  Owned<cudnnBackendDescriptor_t, cudnnBackendDestroyDescriptor> handle;
  absl::Status status;
  std::string recipe;
};

Descriptor::Descriptor(cudnnBackendDescriptorType_t type) : state_(std::make_shared<State>()) {
  cudnnBackendDescriptor_t handle = nullptr;
  state_->status = Check(cudnnBackendCreateDescriptor(type, &handle), "cudnnBackendCreateDescriptor");
  state_->handle.reset(handle);
}

cudnnBackendDescriptor_t Descriptor::get() const { return state_->handle.get(); }

const std::string& Descriptor::recipe() const { return state_->recipe; }

void Descriptor::Note(cudnnBackendAttributeName_t name, std::string_view bytes) {
  absl::StrAppend(&state_->recipe, name, " ", bytes.size(), " ", bytes);
}

Descriptor& Descriptor::SetArray(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                                 int64_t count, const void* values) {
  if (!state_->status.ok()) return *this;
  const cudnnStatus_t status = cudnnBackendSetAttribute(get(), name, type, count, values);
  if (status != CUDNN_STATUS_SUCCESS)
    state_->status = Check(status, absl::StrCat("setting cuDNN attribute ", name));
  return *this;
}

Descriptor& Descriptor::Set(cudnnBackendAttributeName_t name, std::span<const int64_t> values) {
  Note(name, {reinterpret_cast<const char*>(values.data()), values.size_bytes()});
  return SetArray(name, CUDNN_TYPE_INT64, std::ssize(values), values.data());
}

Descriptor& Descriptor::Set(cudnnBackendAttributeName_t name, const Descriptor& child) {
  return Set(name, std::vector{child});
}

Descriptor& Descriptor::Set(cudnnBackendAttributeName_t name, const std::vector<Descriptor>& children) {
  state_->needs.insert(state_->needs.end(), children.begin(), children.end());
  for (const Descriptor& child : children) Note(name, child.recipe());
  std::vector<cudnnBackendDescriptor_t> handles(children.size());
  std::ranges::transform(children, handles.begin(), &Descriptor::get);
  return SetArray(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, std::ssize(handles),
                  static_cast<const void*>(handles.data()));
}

absl::StatusOr<Descriptor> Descriptor::Finalize() {
  RETURN_IF_ERROR(state_->status);
  RETURN_IF_ERROR(Check(cudnnBackendFinalize(get()), "cudnnBackendFinalize"));
  return *this;
}

absl::StatusOr<int64_t> Descriptor::GetArray(cudnnBackendAttributeName_t name,
                                             cudnnBackendAttributeType_t type, int64_t most,
                                             void* values) const {
  int64_t count = 0;
  RETURN_IF_ERROR(
      Check(cudnnBackendGetAttribute(get(), name, type, most, &count, values), "cudnnBackendGetAttribute"));
  return values == nullptr ? count : std::min(count, most);
}

absl::StatusOr<int64_t> Descriptor::Count(cudnnBackendAttributeName_t name,
                                          cudnnBackendAttributeType_t type) const {
  return GetArray(name, type, 0, nullptr);
}

absl::StatusOr<std::vector<Descriptor>> Descriptor::GetChildren(cudnnBackendAttributeName_t name,
                                                                cudnnBackendDescriptorType_t type,
                                                                int64_t most) const {
  // cuDNN fills descriptors that the caller made.
  std::vector<Descriptor> children;
  std::vector<cudnnBackendDescriptor_t> handles;
  while (std::ssize(children) < most) {
    const Descriptor& child = children.emplace_back(type);
    RETURN_IF_ERROR(child.state_->status);
    child.state_->needs.push_back(*this);
    handles.push_back(child.get());
  }
  if (most == 0) return children;
  ASSIGN_OR_RETURN(const int64_t count,
                   GetArray(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, most, static_cast<void*>(handles.data())));
  children.erase(children.begin() + count, children.end());
  return children;
}

}  // namespace sluice::cuda
