#include "kernels/cuda/runtime/compiler.h"

#include <nvrtc.h>

#include <span>

#include "absl/strings/str_join.h"
#include "kernels/cuda/runtime/api.h"
#include "kernels/cuda/runtime/disk_cache.h"
#include "kernels/cuda/switches.h"

namespace sluice::cuda {
namespace {

constexpr std::string_view kCompiledKernels = "kernels";

absl::Status CheckNvrtc(nvrtcResult result, std::string_view call) {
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

absl::StatusOr<std::string> Compile(const std::string& source, std::span<const char* const> options) {
  nvrtcProgram program = nullptr;
  RETURN_IF_ERROR(
      CheckNvrtc(nvrtcCreateProgram(&program, source.c_str(), "elementwise.cu", 0, nullptr, nullptr),
                 "nvrtcCreateProgram"));
  const Owned<nvrtcProgram, DestroyProgram> owner(program);
  if (const nvrtcResult result =
          nvrtcCompileProgram(program, static_cast<int>(options.size()), options.data());
      result != NVRTC_SUCCESS) {
    return Failed("NVRTC cannot compile with ", absl::StrJoin(options, " "), ": ",
                  nvrtcGetErrorString(result), "\n", LogOf(program));
  }
  size_t size = 0;
  RETURN_IF_ERROR(CheckNvrtc(nvrtcGetCUBINSize(program, &size), "nvrtcGetCUBINSize"));
  std::string cubin(size, '\0');
  RETURN_IF_ERROR(CheckNvrtc(nvrtcGetCUBIN(program, cubin.data()), "nvrtcGetCUBIN"));
  return cubin;
}

}  // namespace

absl::StatusOr<std::string> CubinOf(const std::string& source, int architecture) {
  const std::string target = absl::StrCat("--gpu-architecture=sm_", architecture);
  // With contraction, the bits would depend on which ops share a kernel, and so on the layout.
  const char* const options[] = {target.c_str(), "--std=c++17", "--generate-line-info", "--fmad=false"};
  if (!Enabled(Optimization::kKernelCache)) return Compile(source, options);

  int major = 0;
  int minor = 0;
  RETURN_IF_ERROR(CheckNvrtc(nvrtcVersion(&major, &minor), "nvrtcVersion"));
  const std::string key =
      absl::StrCat("NVRTC ", major, ".", minor, " ", absl::StrJoin(options, " "), "\n", source);
  if (std::optional<std::string> cubin = disk_cache::Load(kCompiledKernels, key)) return *std::move(cubin);
  ASSIGN_OR_RETURN(std::string cubin, Compile(source, options));
  disk_cache::Store(kCompiledKernels, key, cubin);
  return cubin;
}

}  // namespace sluice::cuda
