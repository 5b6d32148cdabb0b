// How long kernels and collectives take, by a machine's Rates.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/backend/mesh.h"
#include "core/backend/target.h"
#include "core/graph/op.h"

namespace sluice {

// With the work divided evenly among `parts` ranks.
double KernelSeconds(const KernelSpec& spec, const Rates& rates, double parts = 1);
// What a kernel reads and writes.
int64_t MovedBytes(const KernelSpec& spec);

// To change the placement, on one axis of `mesh`, of a tensor that would have `bytes` if Broadcast on it.
double ReshardSeconds(Placement from, Placement to, double bytes, const Mesh& mesh, size_t axis,
                      const Rates& rates);

// To send `bytes` to another rank along that axis.
double SendSeconds(double bytes, const Mesh& mesh, size_t axis, const Rates& rates);

}  // namespace sluice
