#include "comm/cpu/ucc_library.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <initializer_list>
#include <string>
#include <utility>

#include "comm/cpu/private_segments.h"
#include "core/base/status.h"

namespace sluice {
namespace {

using Settings = std::initializer_list<std::pair<const char*, const char*>>;

// Results depend on these, or sites set them for MPI's sake, so they replace the user's.
constexpr Settings kRequired = {
    {"UCC_CLS", "basic"},
    {"UCC_CL_BASIC_TLS", "ucp,self"},
    {"UCC_TL_UCP_TUNE", "bcast:0-inf:@knomial"},
    // Send at once. A receive that had to fetch its data would fail when the sender dies, and UCC calls a
    // failed receive done. Besides, every handshake may find the other rank asleep.
    {"UCX_RNDV_THRESH", "inf"},
    {"UCX_PROTOS", "all"},
    // UCC takes only transports that claim to handle a peer's failure, yet reports a collective that met one
    // as done. So UCX must make the claim and never look: Peers knows who is alive.
    {"UCX_SYSV_ERROR_HANDLING", "y"},
    {"UCX_KEEPALIVE_INTERVAL", "inf"},
};

constexpr Settings kDefaults = {
    // Leave the process's signals and memory calls alone, and start no threads or CUDA contexts.
    {"UCX_HANDLE_ERRORS", "none"},
    {"UCX_ERROR_SIGNALS", ""},
    {"UCX_DEBUG_SIGNO", "0"},
    {"UCX_MEM_EVENTS", "n"},
    {"UCX_MEM_MMAP_HOOK_MODE", "none"},
    {"UCX_MEM_CUDA_HOOK_MODE", "none"},
    {"UCX_MEM_MALLOC_HOOKS", "n"},
    {"UCX_RCACHE_ENABLE", "n"},
    {"UCX_VFS_ENABLE", "n"},
    // Failures come back as one Status.
    {"UCX_LOG_LEVEL", "fatal"},
    {"UCC_LOG_LEVEL", "fatal"},
    {"UCC_CL_BASIC_LOG_LEVEL", "fatal"},
    {"UCC_TL_UCP_LOG_LEVEL", "fatal"},
    {"UCX_WARN_UNUSED_ENV_VARS", "n"},
    // A queue that holds a whole piece.
    {"UCX_SYSV_SEG_SIZE", "32k"},
    {"UCX_SYSV_FIFO_SIZE", "64"},
    {"UCX_SYSV_RX_BUFS_GROW", "128"},
    {"UCX_TCP_TX_SEG_SIZE", "64k"},
    {"UCX_TCP_BRIDGE_ENABLE", "y"},  // The job's interface may be one.
    // A connection that a firewall swallows must not block the thread, nor a cut link end one: Peers decides.
    {"UCX_TCP_CONN_NB", "y"},
    {"UCX_TCP_KEEPIDLE", "inf"},
    // Between collectives, UCC would pass only one call in a thousand on to UCX.
    {"UCC_THROTTLE_PROGRESS", "0"},
};

void Require(const std::string& name, const std::string& value) {
  setenv(name.c_str(), value.c_str(), /*replace=*/1);
  // Under UCC, this spelling overrides the plain one.
  if (name.starts_with("UCX_")) setenv(("UCC_" + name).c_str(), value.c_str(), /*replace=*/1);
}

// UCX would otherwise listen on every interface. RDMA devices have no listener.
std::string NetworkDevices(const std::string& interface) {
  constexpr int kMostInList = 64;  // UCX aborts on more.
  std::string devices = interface;
  int count = 1;
  std::error_code absent;
  for (const auto& device : std::filesystem::directory_iterator("/sys/class/infiniband", absent)) {
    if (++count <= kMostInList) absl::StrAppend(&devices, ",", device.path().filename().string());
  }
  return devices;
}

// System V segments need no room in /dev/shm and go with their last process. Not cma, which aborts the
// process when a peer dies in mid-copy. "ib" is every kind of RDMA.
void Choose(Transports transports, const std::string& interface) {
  const bool local = transports == Transports::kSharedMemory;
  Require("UCX_TLS",
          absl::StrCat(transports == Transports::kNetwork ? "" : "sysv,", local ? "" : "ib,tcp,", "self"));
  setenv("UCX_MODULES", local ? "^cuda,ib,rdmacm,cma" : "^cuda,rdmacm,cma", /*replace=*/0);
  if (!local) setenv("UCX_NET_DEVICES", NetworkDevices(interface).c_str(), /*replace=*/0);
}

// An installed engine has UCC in sluice/ beside it. The engine's own search path would find that, but is not
// used when a sanitizer's runtime makes the call to dlopen.
std::string UccFile() {
  constexpr const char* kName = "libucc.so.1";
  Dl_info engine{};
  if (dladdr(reinterpret_cast<void*>(&UccFile), &engine) == 0) return kName;
  const std::filesystem::path installed =
      std::filesystem::path(engine.dli_fname).replace_filename("sluice") / kName;
  return access(installed.c_str(), F_OK) == 0 ? installed.string() : kName;
}

absl::StatusOr<UccLibrary> Load(Transports transports, const std::string& interface) {
  Choose(transports, interface);
  for (const auto& [name, value] : kRequired) Require(name, value);
  for (const auto& [name, value] : kDefaults) setenv(name, value, /*replace=*/0);
  void* handle = dlopen(UccFile().c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) return Failed("cannot load UCC, which CPU ranks exchange tensors over: ", dlerror());
  RETURN_IF_ERROR(KeepUcxSegmentsPrivate(handle));

  UccLibrary library{};
#define SLUICE_RESOLVE(name)                                                     \
  library.name = reinterpret_cast<decltype(library.name)>(dlsym(handle, #name)); \
  if (library.name == nullptr) return Failed("libucc.so.1 has no ", #name);
  SLUICE_UCC_FUNCTIONS(SLUICE_RESOLVE)
#undef SLUICE_RESOLVE
  return library;
}

}  // namespace

const absl::StatusOr<UccLibrary>& LoadUcc(Transports transports, const std::string& interface) {
  static const auto* const library = new absl::StatusOr<UccLibrary>(Load(transports, interface));
  return *library;
}

}  // namespace sluice
