#include "comm/ucc_library.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <initializer_list>
#include <string>
#include <utility>

#include "core/status.h"

namespace sluice {
namespace {

using Settings = std::initializer_list<std::pair<const char*, const char*>>;

// Results depend on these, or sites set them for MPI's sake, so they replace the user's.
constexpr Settings kRequired = {
    // With a larger radix each rank adds the terms in an order of its own, and gets other bits.
    {"UCC_TL_UCP_KN_RADIX", "2"},
    {"UCC_CLS", "basic"},
    {"UCC_CL_BASIC_TLS", "ucp,self"},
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
    // Every handshake may find the other rank asleep. So send at once, into a queue that holds a whole piece.
    {"UCX_RNDV_THRESH", "inf"},
    {"UCX_SYSV_SEG_SIZE", "32k"},
    {"UCX_SYSV_FIFO_SIZE", "64"},
    {"UCX_SYSV_RX_BUFS_GROW", "128"},
    {"UCX_TCP_TX_SEG_SIZE", "64k"},
    // A connection that a firewall swallows must not block the thread, nor a cut link end one: Peers decides.
    {"UCX_TCP_CONN_NB", "y"},
    {"UCX_TCP_KEEPIDLE", "inf"},
    // Between collectives, UCC would pass only one call in a thousand on to UCX.
    {"UCC_THROTTLE_PROGRESS", "0"},
    // Few rounds. Only for large pieces on four or more ranks is UCC's reduce-scatter and gather quicker.
    {"UCC_TL_UCP_TUNE", "allreduce:0-inf:[1-3]:@knomial#allreduce:0-128k:[4-inf]:@knomial"},
};

// System V segments need no room in /dev/shm and go with their last process. Not cma, which aborts the
// process when a peer dies in mid-copy. "ib" is every kind of RDMA.
void Choose(Transports transports) {
  const bool local = transports == Transports::kSharedMemory;
  const std::string names =
      absl::StrCat(transports == Transports::kNetwork ? "" : "sysv,", local ? "" : "ib,tcp,", "self");
  setenv("UCX_TLS", names.c_str(), /*replace=*/1);
  setenv("UCX_MODULES", local ? "^cuda,ib,rdmacm,cma" : "^cuda,rdmacm,cma", /*replace=*/0);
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

absl::StatusOr<UccLibrary> Load(Transports transports) {
  Choose(transports);
  for (const auto& [name, value] : kRequired) setenv(name, value, /*replace=*/1);
  for (const auto& [name, value] : kDefaults) setenv(name, value, /*replace=*/0);
  void* handle = dlopen(UccFile().c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) return Failed("cannot load UCC, which CPU ranks exchange tensors over: ", dlerror());

  UccLibrary library{};
#define SLUICE_RESOLVE(name)                                                     \
  library.name = reinterpret_cast<decltype(library.name)>(dlsym(handle, #name)); \
  if (library.name == nullptr) return Failed("libucc.so.1 has no ", #name);
  SLUICE_UCC_FUNCTIONS(SLUICE_RESOLVE)
#undef SLUICE_RESOLVE
  return library;
}

}  // namespace

const absl::StatusOr<UccLibrary>& LoadUcc(Transports transports) {
  static const auto* const library = new absl::StatusOr<UccLibrary>(Load(transports));
  return *library;
}

}  // namespace sluice
