// Wraps the real NVRTC, which needs no GPU. Each program is compiled with spills as errors, and one for sm_90
// also for sm_80. Its source is then passed on in place of the cubin.
#include <nvrtc.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

extern "C" {
decltype(nvrtcCreateProgram) __real_nvrtcCreateProgram;
decltype(nvrtcCompileProgram) __real_nvrtcCompileProgram;
}

namespace {

// NVRTC is many times slower on ASan's allocator, and the plain build has made the same check.
#ifdef __SANITIZE_ADDRESS__
constexpr bool kSanitized = true;
#else
constexpr bool kSanitized = false;
#endif

// A thread makes, compiles and reads one program at a time.
thread_local std::string source;

// What passes for a cubin here must never reach the user's cache, nor come from an earlier run unchecked.
class PrivateCache {
 public:
  PrivateCache() {
    const char* scratch = std::getenv("TEST_TMPDIR");
    folder_ = absl::StrCat(scratch == nullptr ? P_tmpdir : scratch, "/sluice-cache.XXXXXX");
    if (mkdtemp(folder_.data()) == nullptr) std::abort();
    // The second is for when a test has unset the first.
    for (const char* variable : {"SLUICE_CACHE", "XDG_CACHE_HOME"})
      setenv(variable, folder_.c_str(), /*replace=*/1);
  }
  ~PrivateCache() {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }

 private:
  std::string folder_;
};
const PrivateCache kPrivateCache;

nvrtcResult CompileStrictly(nvrtcProgram program, std::vector<const char*> options) {
  // A cached result would skip the check.
  options.insert(options.end(), {"--no-cache", "--ptxas-options=-Werror", "--ptxas-options=-warn-spills"});
  // For huge angles, CUDA's sine and cosine keep a few words on the stack.
  if (!absl::StrContains(source, "sinf(") && !absl::StrContains(source, "cosf(")) {
    options.push_back("--ptxas-options=-warn-lmem-usage");
  }
  return __real_nvrtcCompileProgram(program, static_cast<int>(options.size()), options.data());
}

}  // namespace

extern "C" {

nvrtcResult __wrap_nvrtcCreateProgram(nvrtcProgram* program, const char* text, const char* name,
                                      int header_count, const char* const* headers,
                                      const char* const* header_names) {
  source = text;
  return __real_nvrtcCreateProgram(program, text, name, header_count, headers, header_names);
}

nvrtcResult __wrap_nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  if (kSanitized) return NVRTC_SUCCESS;
  std::vector<const char*> given(options, options + count);
  const nvrtcResult result = CompileStrictly(program, given);
  const auto hopper = std::ranges::find(given, std::string_view("--gpu-architecture=sm_90"));
  if (result != NVRTC_SUCCESS || hopper == given.end()) return result;
  *hopper = "--gpu-architecture=sm_80";
  return CompileStrictly(program, given);
}

nvrtcResult __wrap_nvrtcGetCUBINSize(nvrtcProgram /*program*/, size_t* size) {
  *size = source.size() + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult __wrap_nvrtcGetCUBIN(nvrtcProgram /*program*/, char* cubin) {
  std::memcpy(cubin, source.c_str(), source.size() + 1);
  return NVRTC_SUCCESS;
}
}
