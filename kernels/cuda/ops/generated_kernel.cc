#include "kernels/cuda/ops/generated_kernel.h"

#include <map>
#include <mutex>

#include "kernels/cuda/ops/elementwise_source.h"
#include "kernels/cuda/runtime/compiler.h"

namespace sluice::cuda {
namespace {

// Kernels stay for the life of the process. A library belongs to no context, so all GPUs of one
// architecture share it.
class KernelCache {
 public:
  absl::StatusOr<cudaKernel_t> Get(const std::string& source, int architecture) {
    const std::lock_guard lock(mutex_);
    Compiled& compiled = kernels_[{architecture, source}];
    if (compiled.kernel != nullptr) return compiled.kernel;
    ASSIGN_OR_RETURN(compiled.cubin, CubinOf(source, architecture));
    cudaLibrary_t library = nullptr;
    RETURN_IF_ERROR(
        Check(cudaLibraryLoadData(&library, compiled.cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
              "cudaLibraryLoadData"));
    RETURN_IF_ERROR(
        Check(cudaLibraryGetKernel(&compiled.kernel, library, kElementwiseName), "cudaLibraryGetKernel"));
    return compiled.kernel;
  }

 private:
  struct Compiled {
    std::string cubin;
    cudaKernel_t kernel = nullptr;
  };

  std::mutex mutex_;
  std::map<std::pair<int, std::string>, Compiled> kernels_;
};

}  // namespace

absl::StatusOr<cudaKernel_t> LoadedKernel(const std::string& source, int architecture) {
  static auto* const cache = new KernelCache;
  ASSIGN_OR_RETURN(cudaKernel_t kernel, cache->Get(source, architecture));
  RETURN_IF_ERROR(LoadFunction(kernel));
  return kernel;
}

}  // namespace sluice::cuda
