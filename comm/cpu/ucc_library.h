// UCC's entry points. The library is opened at run time because UCX, which it loads, hooks signals and
// memory calls as it starts unless told not to; and so that one-rank jobs never load it.
#pragma once

#include <ucc/api/ucc.h>

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

namespace sluice {

#define SLUICE_UCC_FUNCTIONS(X) \
  X(ucc_collective_finalize)    \
  X(ucc_collective_init)        \
  X(ucc_collective_post)        \
  X(ucc_context_config_read)    \
  X(ucc_context_config_release) \
  X(ucc_context_create)         \
  X(ucc_context_destroy)        \
  X(ucc_context_progress)       \
  X(ucc_finalize)               \
  X(ucc_init_version)           \
  X(ucc_lib_config_read)        \
  X(ucc_lib_config_release)     \
  X(ucc_status_string)          \
  X(ucc_team_create_post)       \
  X(ucc_team_create_test)       \
  X(ucc_team_destroy)

struct UccLibrary {
#define SLUICE_DECLARE(name) decltype(&::name) name;  // NOLINT(bugprone-macro-parentheses)
  SLUICE_UCC_FUNCTIONS(SLUICE_DECLARE)
#undef SLUICE_DECLARE
};

// What may carry tensors between two ranks. UCX takes the fastest that reaches.
enum class Transports : uint8_t { kSharedMemory, kNetwork, kBoth };

// The first call sets UCC's and UCX's variables in this process's environment; later ones change nothing.
// Unless the user has chosen others, TCP uses only that network interface.
const absl::StatusOr<UccLibrary>& LoadUcc(Transports transports, const std::string& interface);

}  // namespace sluice
