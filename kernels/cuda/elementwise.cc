// Compiles elementwise ops with NVRTC.
#include <nvrtc.h>

#include <map>
#include <mutex>

#include "kernels/cuda/elementwise_source.h"
#include "kernels/cuda/ops.h"

namespace sluice::cuda {
namespace {

using cuda::Check;

absl::Status Check(nvrtcResult result, std::string_view call) {
  return result == NVRTC_SUCCESS ? absl::OkStatus() : Failed(call, ": ", nvrtcGetErrorString(result));
}

void DestroyProgram(nvrtcProgram program) { nvrtcDestroyProgram(&program); }

std::string LogOf(nvrtcProgram program) {
  size_t size = 0;
  if (nvrtcGetProgramLogSize(program, &size) != NVRTC_SUCCESS) return "";
  std::string log(size, '\0');
  nvrtcGetProgramLog(program, log.data());
  return log.substr(0, log.find('\0'));
}

absl::StatusOr<std::string> CompileToCubin(const std::string& source, int architecture) {
  nvrtcProgram program = nullptr;
  RETURN_IF_ERROR(Check(nvrtcCreateProgram(&program, source.c_str(), "elementwise.cu", 0, nullptr, nullptr),
                        "nvrtcCreateProgram"));
  const Owned<nvrtcProgram, DestroyProgram> owner(program);
  const std::string target = absl::StrCat("--gpu-architecture=sm_", architecture);
  const char* const options[] = {target.c_str(), "--std=c++17"};
  if (const nvrtcResult result = nvrtcCompileProgram(program, std::size(options), options);
      result != NVRTC_SUCCESS) {
    return Failed("NVRTC cannot compile for sm_", architecture, ": ", nvrtcGetErrorString(result), "\n",
                  LogOf(program));
  }
  size_t size = 0;
  RETURN_IF_ERROR(Check(nvrtcGetCUBINSize(program, &size), "nvrtcGetCUBINSize"));
  std::string cubin(size, '\0');
  RETURN_IF_ERROR(Check(nvrtcGetCUBIN(program, cubin.data()), "nvrtcGetCUBIN"));
  return cubin;
}

// Kernels stay for the life of the process. A library belongs to no context, so all GPUs of one
// architecture share it.
class KernelCache {
 public:
  absl::StatusOr<cudaKernel_t> Get(const std::string& source, int architecture) {
    const std::lock_guard lock(mutex_);
    Compiled& compiled = kernels_[{architecture, source}];
    if (compiled.kernel != nullptr) return compiled.kernel;
    ASSIGN_OR_RETURN(compiled.cubin, CompileToCubin(source, architecture));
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

absl::StatusOr<Launcher> PrepareElementwise(const Preparation& preparation) {
  static auto* const cache = new KernelCache;
  ElementwiseSource source = PrintElementwise(preparation.spec);
  ASSIGN_OR_RETURN(cudaKernel_t kernel, cache->Get(source.text, preparation.architecture));
  RETURN_IF_ERROR(LoadFunction(kernel));
  const int64_t blocks = BlocksFor(preparation.spec.outputs[0].size(), source.lanes);
  return
      [kernel, blocks, words = std::move(source.words)](CudaStream& stream, const KernelArgs& args) mutable {
        auto word = words.begin();
        for (const auto& operands : {args.inputs, args.outputs}) {
          for (void* address : operands) *word++ = reinterpret_cast<uintptr_t>(address);
        }
        return LaunchFunction(kernel, words.data(), blocks, stream);
      };
}

}  // namespace sluice::cuda
