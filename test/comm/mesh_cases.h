// What every communicator must do, on every axis of a mesh.
#pragma once

#include <cstddef>
#include <functional>

#include "core/backend/communicator.h"

namespace sluice {

inline constexpr int64_t kMeshCaseBytes = int64_t{8} << 20;

// One rank, after Connect.
struct MeshRank {
  Mesh mesh;
  int rank = 0;
  Communicator& communicator;
  Stream& stream;
  std::byte* memory = nullptr;           // kMeshCaseBytes, which the host and the communicator can both use.
  std::function<absl::Status()> finish;  // Waits for the stream.
};

// All ranks call each of these together. The first prepares exchanges between all members of each group.
void PrepareMeshCases(const MeshRank& rank);
void RunMeshCases(const MeshRank& rank);

}  // namespace sluice
