#include <algorithm>

#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

// The first of the member's inputs that has more than one element, or else its first.
const TensorType& LeaderOf(std::span<const TensorType> inputs) {
  const auto leader = std::ranges::find_if(inputs, [](const TensorType& input) { return input.size() != 1; });
  return leader == inputs.end() ? inputs[0] : *leader;
}

absl::StatusOr<Types> InferElementwiseGroup(const KernelSpec& spec) {
  const auto& [expr, members, summed] = spec.attrs.As<GroupAttrs>();
  if (members < 1 || spec.inputs.empty() || spec.inputs.size() % members != 0)
    return Invalid("a group cannot share ", spec.inputs.size(), " inputs among ", members, " members");
  const size_t each = spec.inputs.size() / members;
  Types outputs;
  for (size_t first = 0; first < spec.inputs.size(); first += each) {
    const std::span<const TensorType> inputs(&spec.inputs[first], each);
    const Shape& shape = LeaderOf(inputs).shape;
    std::vector<DType> dtypes;
    for (const TensorType& input : inputs) {
      if (input.size() != 1 && input.shape != shape)
        return Invalid("a group's member has both ", ToString(shape), " and ", ToString(input.shape));
      dtypes.push_back(input.dtype);
    }
    RETURN_IF_ERROR(CheckTypes(expr, dtypes));
    for (const int result : expr.results) {
      const DType dtype = expr.code[result].dtype;
      if (summed && dtype != DType::kF32) return Invalid("a group cannot sum ", NameOf(dtype));
      outputs.push_back({dtype, summed ? Shape(shape.size(), 1) : shape});
    }
  }
  return outputs;
}

std::vector<InPlace> WithinMembers(const KernelSpec& spec) {
  const auto& [expr, members, summed] = spec.attrs.As<GroupAttrs>();
  if (summed) return {};
  const size_t results = expr.results.size();
  const size_t each = spec.inputs.size() / members;
  std::vector<InPlace> pairs;
  for (size_t output = 0; output < spec.outputs.size(); ++output) {
    const size_t first = output / results * each;
    for (size_t input = first; input < first + each; ++input) {
      if (spec.inputs[input] == spec.outputs[output]) pairs.push_back({output, input});
    }
  }
  return pairs;
}

}  // namespace

// It is made after placement and layouts, so it needs no rules for them.
const OpDef kElementwiseGroup{.name = "elementwise_group",
                              .attrs = &kAttrsType<GroupAttrs>,
                              .infer = InferElementwiseGroup,
                              .in_place = WithinMembers};

}  // namespace sluice::ops
