#include "scheduler/check/collective_check.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "core/base/status.h"
#include "core/ops/collectives.h"

namespace sluice {
namespace {

using plan::Instruction;

absl::Status CheckSummable(const std::vector<TensorType>& terms) {
  for (const TensorType& term : terms) {
    if (term.dtype != terms[0].dtype || term.dtype == DType::kBool)
      return Failed("it cannot sum ", ToString(term), ": all must have one type, which is not bool");
  }
  return absl::OkStatus();
}

absl::Status CheckCut(const TensorType& whole, const TensorType& part, int64_t axis, int64_t all,
                      int64_t own) {
  Shape expected = whole.shape;
  if (axis < 0 || axis >= whole.rank() || std::exchange(expected[axis], own) != all ||
      part.shape != expected || part.dtype != whole.dtype) {
    return Failed(ToString(part), " and ", ToString(whole), " must differ only on axis ", axis, ", with ",
                  own, " and ", all, " entries");
  }
  const auto outermost = [&](const TensorType& type) {
    return type.size() == 0 || type.shape[axis] == 1 || OrderInMemory(type)[0] == axis;
  };
  if (outermost(whole) && outermost(part) &&
      (part.size() == 0 || OrderInMemory(part, axis) == OrderInMemory(whole, axis))) {
    return absl::OkStatus();
  }
  return Failed(ToString(part), " is not one stretch of the memory of ", ToString(whole));
}

absl::Status CheckPeers(const Shape& peers, size_t tensors, int parts) {
  const std::set<int64_t> distinct(peers.begin(), peers.end());
  if (peers.size() == tensors && distinct.size() == tensors &&
      std::ranges::all_of(peers, [&](int64_t peer) { return peer >= 0 && peer < parts; })) {
    return absl::OkStatus();
  }
  return Failed("its ", tensors, " tensors need as many distinct peers below ", parts, ", not ",
                ToString(peers));
}

absl::Status CheckExchange(const KernelSpec& spec, int parts) {
  const ops::ExchangeAttrs& attrs = spec.attrs.As<ops::ExchangeAttrs>();
  RETURN_IF_ERROR(CheckPeers(attrs.to, spec.inputs.size(), parts));
  RETURN_IF_ERROR(CheckPeers(attrs.from, spec.outputs.size(), parts));
  Shape sizes;
  for (const TensorType& output : spec.outputs) {
    if (output.dtype != attrs.dtype) return Failed(ToString(output), " is not of the type that it receives");
    sizes.insert(sizes.end(), output.shape.begin(), output.shape.end());
  }
  if (sizes == attrs.shapes) return absl::OkStatus();
  return Failed("it receives ", ToString(attrs.shapes), " into outputs of ", ToString(sizes));
}

}  // namespace

Shape OrderInMemory(const TensorType& type, int64_t without) {
  Shape order = type.layout.Order(type.shape.size());
  std::erase_if(order, [&](int64_t axis) { return type.shape[axis] == 1 || axis == without; });
  return order;
}

absl::Status CheckCollective(const Plan& plan, const Instruction& instruction) {
  const KernelSpec spec = SpecOf(instruction);
  const Mesh mesh = MeshOf(plan);
  const size_t axis = spec.attrs.As<ops::RankGroup>().mesh_axis;
  if (axis >= kMeshAxes || mesh.size(axis) < 2) return Failed("the mesh has no other ranks on axis ", axis);
  if (instruction.kind() == Instruction::EXCHANGE) return CheckExchange(spec, mesh.size(axis));

  const size_t count = spec.inputs.size();
  if (count == 0 || spec.outputs.size() != count) return Failed("it needs inputs, and an output for each");
  const bool gathers = instruction.kind() == Instruction::ALL_GATHER;
  if (!gathers) RETURN_IF_ERROR(CheckSummable(spec.inputs));
  if (instruction.kind() == Instruction::ALL_REDUCE) return absl::OkStatus();

  const auto& [group, bytes, axes, blocks, units, weights] = spec.attrs.As<ops::CollectiveAttrs>();
  if (axes.size() != count || blocks.size() != count || units.size() != count)
    return Failed("it needs an axis, blocks and a unit for each of its ", count, " tensors");
  for (size_t i = 0; i < count; ++i) {
    const int64_t own = ShareOf(blocks[i], mesh.size(axis), mesh.Coordinate(plan.rank(), axis)).size;
    RETURN_IF_ERROR(CheckCut((gathers ? spec.outputs : spec.inputs)[i],
                             (gathers ? spec.inputs : spec.outputs)[i], axes[i], blocks[i] * units[i],
                             own * units[i]));
  }
  return absl::OkStatus();
}

}  // namespace sluice
