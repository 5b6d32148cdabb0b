#include "scheduler/cost_model.h"

#include <algorithm>

namespace sluice {
namespace {

// A host has consecutive ranks.
const Rates::Link& LinkOf(const Mesh& mesh, size_t axis, const Rates& rates) {
  const int last = mesh.Neighbour(0, axis, mesh.size(axis) - 1);
  return last < rates.ranks_per_host ? rates.within_host : rates.between_hosts;
}

}  // namespace

// A kernel is bound by arithmetic or by memory, whichever is slower.
double KernelSeconds(const OpDef& op, const KernelSpec& spec, const Rates& rates, double parts) {
  if (op.kind != OpKind::kKernel) return 0;
  double bytes = 0;
  for (const auto* types : {&spec.inputs, &spec.outputs}) {
    for (const TensorType& type : *types) bytes += static_cast<double>(type.bytes());
  }
  const double flops = op.flops == nullptr ? 0 : op.flops(spec);
  const bool half = !spec.inputs.empty() && SizeOf(spec.inputs[0].dtype) == 2;
  const double flops_per_second = half ? rates.half_flops_per_second : rates.flops_per_second;
  return rates.kernel_seconds + std::max(flops / flops_per_second, bytes / rates.bytes_per_second) / parts;
}

double SendSeconds(double bytes, const Mesh& mesh, size_t axis, const Rates& rates) {
  const Rates::Link& link = LinkOf(mesh, axis, rates);
  return link.seconds + bytes / link.bytes_per_second;
}

double ReshardSeconds(Placement from, Placement to, double bytes, const Mesh& mesh, size_t axis,
                      const Rates& rates) {
  const double parts = mesh.size(axis);
  if (from == to || parts == 1) return 0;
  if (from.broadcast()) return rates.kernel_seconds + 2 * bytes / parts / rates.bytes_per_second;
  // In a ring each rank sends all but its own part: once to gather or to scatter, and twice to do both.
  const double ring = bytes * (parts - 1) / parts;
  if (from.partial() && to.broadcast()) return 2 * SendSeconds(ring, mesh, axis, rates);
  return SendSeconds(from.split() && to.split() ? ring / parts : ring, mesh, axis, rates);
}

}  // namespace sluice
