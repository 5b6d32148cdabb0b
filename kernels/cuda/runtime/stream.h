#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "core/backend/device.h"
#include "kernels/cuda/runtime/api.h"

struct cudnnContext;
struct cublasLtContext;

namespace sluice::cuda {

// Both belong to the calling thread's current GPU.
absl::StatusOr<std::unique_ptr<Stream>> CreateStream();
absl::StatusOr<std::unique_ptr<Event>> CreateEvent(bool timed);

class CudaStream final : public Stream {
 public:
  explicit CudaStream(cudaStream_t stream) : stream_(stream) {}

  absl::Status Copy(void* destination, const void* source, int64_t bytes) override;
  absl::Status Record(Event& event) override;
  absl::Status Wait(Event& event) override;
  absl::Status Synchronize() override;
  absl::StatusOr<std::unique_ptr<Replay>> Capture(absl::FunctionRef<absl::Status()> issue) override;
  absl::Status RecordForHost(Event& event) override;
  void* native_handle() override { return get(); }

  cudaStream_t get() const { return stream_.get(); }
  absl::Status Zero(void* destination, int64_t bytes) const;

  // This stream's own library handles. Each is made for the first kernel that is prepared with it.
  std::shared_ptr<cudnnContext>& cudnn() { return cudnn_; }
  std::shared_ptr<cublasLtContext>& cublas() { return cublas_; }
  Memory& arrival_counts() { return arrival_counts_; }

 private:
  Owned<cudaStream_t, cudaStreamDestroy> stream_;
  std::shared_ptr<cudnnContext> cudnn_;
  std::shared_ptr<cublasLtContext> cublas_;
  Memory arrival_counts_;
};

}  // namespace sluice::cuda
