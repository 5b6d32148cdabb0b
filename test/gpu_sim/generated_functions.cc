#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>

#include "absl/strings/str_replace.h"
#include "absl/strings/substitute.h"
#include "core/base/half.h"
#include "core/base/status.h"
#include "test/gpu_sim/cpu_functions.h"

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
void gpu_sim_f32_to_f16(uint16_t& to, float from) { to = sluice::Narrow<sluice::Half>(from).bits; }
void gpu_sim_f32_to_bf16(uint16_t& to, float from) { to = sluice::Narrow<sluice::BFloat>(from).bits; }
void gpu_sim_pair_to_f16(unsigned& to, float low, float high) {
  to = sluice::Narrow<sluice::Half>(low).bits | unsigned{sluice::Narrow<sluice::Half>(high).bits} << 16;
}
void gpu_sim_pair_to_bf16(unsigned& to, float low, float high) {
  to = sluice::Narrow<sluice::BFloat>(low).bits | unsigned{sluice::Narrow<sluice::BFloat>(high).bits} << 16;
}
void gpu_sim_f16_to_f32(float& to, uint16_t from) { to = sluice::Widen(sluice::Half{from}); }
}
// NOLINTEND(readability-identifier-naming)

namespace sluice::gpu_sim {
namespace {

// Integers wrap on a GPU. Without libraries the link is quick, and the symbols are this program's.
// Of the headers. A test may move to another folder.
const std::string kSources = std::filesystem::current_path();

constexpr const char* kFlags =
    " -x c++ -std=c++17 -pipe -shared -fPIC -nostdlib -fno-exceptions -fwrapv -fno-strict-aliasing"
#ifdef __SANITIZE_ADDRESS__
    " -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
#endif
    " -I. -include test/gpu_sim/cuda_shim.h";

// Turns each inline PTX instruction into a call. Any other than these does not compile.
std::string WithoutPtx(const std::string& source) {
  return absl::StrReplaceAll(source,
                             {{R"(asm("cvt.rn.f16.f32 %0, %1;" : "=h")", "gpu_sim_f32_to_f16("},
                              {R"(asm("cvt.rn.bf16.f32 %0, %1;" : "=h")", "gpu_sim_f32_to_bf16("},
                              {R"(asm("cvt.f32.f16 %0, %1;" : "=f")", "gpu_sim_f16_to_f32("},
                              {R"(asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r")", "gpu_sim_pair_to_f16("},
                              {R"(asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r")", "gpu_sim_pair_to_bf16("},
                              {R"( : "f")", ", "},
                              {R"(, "f")", ", "},
                              {R"( : "h")", ", "}});
}

}  // namespace

absl::StatusOr<Function> CompileFunction(const std::string& source, const std::string& name) {
  static int compiled = 0;
  const char* folder = std::getenv("TEST_TMPDIR");
  const std::string path =
      absl::StrCat(folder == nullptr ? P_tmpdir : folder, "/kernel-", getpid(), "-", ++compiled, ".so");
  // NVRTC has C's math functions without a header.
  const std::string text = absl::Substitute(
      "#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS\n#include <math.h>\n$0\n"
      "extern \"C\" constexpr auto cpu_kernel = sluice::gpu_sim::OnCpu<$1>($1);\n",
      WithoutPtx(source), name);
  // NOLINTNEXTLINE(bugprone-command-processor): the command is ours but for the folder of the test.
  FILE* compiler = popen(
      absl::StrCat("cd '", kSources, "' && ", SLUICE_HOST_COMPILER, kFlags, " -o '", path, "' -").c_str(),
      "w");
  if (compiler == nullptr) return Failed("cannot start ", SLUICE_HOST_COMPILER);
  std::fputs(text.c_str(), compiler);
  if (pclose(compiler) != 0) return Failed("this does not compile for the CPU:\n", source);

  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  unlink(path.c_str());
  const auto* kernel =
      library == nullptr ? nullptr : static_cast<const Function*>(dlsym(library, "cpu_kernel"));
  if (kernel == nullptr) return Failed(dlerror());
  return *kernel;
}

}  // namespace sluice::gpu_sim
