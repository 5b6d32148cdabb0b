#include "scheduler/cost/cost_model.h"

#include <algorithm>
#include <cmath>

#include "core/ops/head.h"
#include "core/ops/ops.h"

namespace sluice {
namespace {

// A host has consecutive ranks. If any group of the axis spans two hosts, all wait for it in the end.
const Rates::Link& LinkOf(const Mesh& mesh, size_t axis, const Rates& rates) {
  const int span = mesh.Neighbour(0, axis, 1) * mesh.size(axis);
  const bool within =
      mesh.ranks() / mesh.size(kMicroAxis) <= rates.ranks_per_host || rates.ranks_per_host % span == 0;
  return within ? rates.within_host : rates.between_hosts;
}

// For a convolution or either of its gradients.
bool SuitsWinograd(const KernelSpec& spec) {
  constexpr int64_t kFewestChannels = 16;
  if (spec.op != &ops::kConv && spec.op != &ops::kConvGradInput && spec.op != &ops::kConvGradWeight)
    return false;
  const ops::ConvAttrs& attrs = spec.attrs.As<ops::ConvAttrs>();
  const Shape w = attrs.packing.weight_shape.value_or(
      (spec.op == &ops::kConvGradWeight ? spec.outputs[0] : spec.inputs[1]).shape);
  const Shape ones{1, 1};
  return w[2] == 3 && w[3] == 3 && std::min(w[0], w[1]) >= kFewestChannels && attrs.groups == 1 &&
         attrs.strides == ones && attrs.dilations == ones;
}

}  // namespace

int64_t MovedBytes(const KernelSpec& spec) {
  int64_t bytes = ops::LogitsTraffic(spec);
  for (const auto* types : {&spec.inputs, &spec.outputs}) {
    for (const TensorType& type : *types) bytes += type.bytes();
  }
  return bytes;
}

// Arithmetic and memory traffic add up: a product with few rows is slowed by reading its weight.
double KernelSeconds(const KernelSpec& spec, const Rates& rates, double parts) {
  const OpDef& op = *spec.op;
  if (op.kind != OpKind::kKernel) return 0;
  const auto bytes = static_cast<double>(MovedBytes(spec));
  const double flops = op.flops == nullptr ? 0 : op.flops(spec);
  const bool half = !spec.inputs.empty() && SizeOf(spec.inputs[0].dtype) == 2;
  const double flops_per_second =
      half ? rates.half_flops_per_second
           : rates.flops_per_second * (SuitsWinograd(spec) ? rates.winograd_gain : 1);
  return rates.kernel_seconds + (flops / flops_per_second + bytes / rates.bytes_per_second) / parts;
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
  const double others = bytes * (parts - 1) / parts;
  if (from.split() && to.split()) return SendSeconds(others / parts, mesh, axis, rates);
  // Each rank sends all but its own part: once to gather or to scatter, and twice to do both. Where latency
  // counts, the libraries leave the ring for a tree, which needs a round for each doubling of the group.
  const double rounds = std::ceil(std::log2(parts));
  const double passes = from.partial() && to.broadcast() ? 2 : 1;
  return passes * rounds * SendSeconds(others / rounds, mesh, axis, rates);
}

}  // namespace sluice
