#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace sluice {

// A loopback socket that already listens, so that nobody can take its port before rank 0 runs.
struct MasterSocket {
  int fd;  // The caller closes it.
  int port;
};

// Port 0 picks a free one.
absl::StatusOr<MasterSocket> OpenMasterSocket(int port);

absl::Status CheckNamesThisHost(const std::string& master_addr);

}  // namespace sluice
