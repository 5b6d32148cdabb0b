#include "job/cuda/loader.h"

#include <dlfcn.h>
#include <unistd.h>

#include <climits>
#include <cstdlib>
#include <string>

#include "absl/strings/escaping.h"
#include "core/base/status.h"

namespace sluice {
namespace {

constexpr const char* kPluginFile = "libsluice_cuda.so";
constexpr const char* kEntryPoint = "SluiceCudaPluginV5";

// CUresult's values, from cuda.h.
constexpr int kDriverSuccess = 0;
constexpr int kDriverIsStub = 34;
constexpr int kDriverHasNoDevice = 100;

template <typename Function>
Function* Symbol(void* library, const char* name) {
  return reinterpret_cast<Function*>(dlsym(library, name));
}

// Never closed: the driver starts threads.
void* OpenDriver() { return dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL); }

absl::StatusOr<int> AskDriver() {
  void* driver = OpenDriver();
  if (driver == nullptr) {
    const std::string reason = dlerror();
    if (access("/dev/nvidiactl", F_OK) != 0) return 0;
    return Failed("this machine has an NVIDIA GPU, but its driver's library does not load: ", reason);
  }
  auto* init = Symbol<int(unsigned)>(driver, "cuInit");
  auto* count_devices = Symbol<int(int*)>(driver, "cuDeviceGetCount");
  auto* describe = Symbol<int(int, const char**)>(driver, "cuGetErrorString");
  if (init == nullptr || count_devices == nullptr || describe == nullptr) {
    return Failed("libcuda.so.1 is not an NVIDIA driver's library");
  }
  int count = 0;
  int result = init(0);
  if (result == kDriverSuccess) result = count_devices(&count);
  if (result == kDriverSuccess || result == kDriverIsStub || result == kDriverHasNoDevice) return count;
  const char* text = nullptr;
  describe(result, &text);
  return Failed("the NVIDIA driver does not start: ", text == nullptr ? "unknown error" : text, " (", result,
                ")");
}

std::string FolderOf(const std::string& path) { return path.substr(0, path.rfind('/') + 1); }

absl::StatusOr<std::string> FindPlugin() {
  Dl_info engine{};
  char resolved[PATH_MAX];
  if (dladdr(reinterpret_cast<void*>(&AskDriver), &engine) == 0 ||
      realpath(engine.dli_fname, resolved) == nullptr) {
    return Failed("cannot tell which folder libsluice.so was loaded from, to look there for ", kPluginFile);
  }
  // Bazel loads the engine through a link, and leaves the plug-in in its package's folder.
  const std::string home = FolderOf(resolved);
  for (const std::string& folder : {FolderOf(engine.dli_fname), home, home + "job/cuda/"}) {
    std::string path = folder + kPluginFile;
    if (access(path.c_str(), F_OK) == 0) return path;
  }
  return Failed("there is a GPU, but no ", kPluginFile, " in ", home, "; build //job/cuda:", kPluginFile,
                " with the CUDA toolkit, or choose the device cpu");
}

absl::StatusOr<const CudaPlugin*> OpenPlugin() {
  using EntryPoint = decltype(SluiceCudaPluginV5);
  // A program may have linked the plug-in.
  if (auto* linked = Symbol<EntryPoint>(RTLD_DEFAULT, kEntryPoint)) return linked();
  ASSIGN_OR_RETURN(const std::string path, FindPlugin());
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return Failed("there is a GPU, but ", path, " does not load: ", dlerror());
  auto* entry = Symbol<EntryPoint>(library, kEntryPoint);
  if (entry == nullptr) return Failed(path, " is from another version of Sluice: it has no ", kEntryPoint);
  return entry();
}

}  // namespace

int VisibleGpus() { return AskDriver().value_or(1); }

absl::StatusOr<std::vector<std::string>> VisibleGpuIds() {
  ASSIGN_OR_RETURN(const int gpus, AskDriver());
  std::vector<std::string> ids;
  for (int ordinal = 0; ordinal < gpus; ++ordinal) {
    auto* get_device = Symbol<int(int*, int)>(OpenDriver(), "cuDeviceGet");
    auto* get_uuid = Symbol<int(char*, int)>(OpenDriver(), "cuDeviceGetUuid_v2");
    int device = 0;
    std::string uuid(16, '\0');
    if (get_device == nullptr || get_uuid == nullptr || get_device(&device, ordinal) != kDriverSuccess ||
        get_uuid(uuid.data(), device) != kDriverSuccess) {
      return Failed("the NVIDIA driver gives no UUID for GPU ", ordinal);
    }
    ids.push_back(absl::BytesToHexString(uuid));
  }
  return ids;
}

absl::StatusOr<const CudaPlugin*> LoadCudaPlugin() {
  ASSIGN_OR_RETURN(const int gpus, AskDriver());
  if (gpus == 0)
    return WithCause({Cause::Kind::kDevice},
                     Invalid("the device cuda needs an NVIDIA GPU and its driver, and none is visible"));
  return OpenPlugin();
}

}  // namespace sluice
