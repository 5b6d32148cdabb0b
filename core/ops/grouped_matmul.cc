// Each member is a matmul, whose rules are used here.
#include <map>

#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

constexpr int64_t kMaxMembers = 4096;

// That of the matmul that gives a member's result without its bias, were it f32.
KernelSpec MemberSpec(const KernelSpec& group, int64_t member) {
  const int64_t members = group.attrs.As<GroupedMatMulAttrs>().members;
  KernelSpec spec{&kMatMul, MatMulAttrs{group.attrs.As<Transposes>()}};
  for (const int64_t input : {member, members + member})
    spec.inputs.push_back({DType::kF32, group.inputs[input].shape});
  if (!group.outputs.empty()) spec.outputs = {group.outputs[member]};
  return spec;
}

absl::StatusOr<TensorType> InferMember(const KernelSpec& spec, int64_t member) {
  const int64_t members = spec.attrs.As<GroupedMatMulAttrs>().members;
  const DType dtype = spec.inputs[0].dtype;
  for (int64_t input = member; input < std::ssize(spec.inputs); input += members) {
    const TensorType& type = spec.inputs[input];
    const char* name = input < members ? "a" : input < 2 * members ? "b" : "bias";
    RETURN_IF_ERROR(CheckFloatType(name, type));
    if (type.dtype != dtype)
      return Invalid(name, " is ", ToString(type), ", but must be ", NameOf(dtype), " like the first a");
    if (input < 2 * members && type.rank() != 2)
      return Invalid(name, " ", ToString(type.shape), " must have 2 axes");
  }
  ASSIGN_OR_RETURN(const Types product, kMatMul.infer(MemberSpec(spec, member)));
  const Shape& result = product[0].shape;
  if (spec.attrs.As<GroupedMatMulAttrs>().bias) {
    const Shape& bias = spec.inputs[2 * members + member].shape;
    if (bias != Shape{result[1]}) {
      return Invalid("bias ", ToString(bias), " must be [", result[1], "], to suit the product ",
                     ToString(result));
    }
  }
  return TensorType{dtype, result};
}

absl::StatusOr<Types> InferGroupedMatMul(const KernelSpec& spec) {
  Types results;
  for (int64_t member = 0; member < spec.attrs.As<GroupedMatMulAttrs>().members; ++member) {
    absl::StatusOr<TensorType> result = InferMember(spec, member);
    if (!result.ok()) return Annotate(absl::StrCat("GroupedMatMul member ", member), result.status());
    results.push_back(*std::move(result));
  }
  return results;
}

// The products that give one kind of operand its gradients.
class GradientGroup {
 public:
  void Add(size_t input, ValueId left, ValueId right) {
    inputs_.push_back(input);
    left_.push_back(left);
    right_.push_back(right);
  }

  void Multiply(Graph& graph, bool transpose_left, bool transpose_right, ValueIds& grads) const {
    const ValueIds products = GroupedMatMul(graph, left_, right_, {}, transpose_left, transpose_right);
    for (size_t i = 0; i < inputs_.size(); ++i) grads[inputs_[i]] = products[i];
  }

  // The transposes of those products.
  GradientGroup Swapped() const {
    GradientGroup swapped = *this;
    std::swap(swapped.left_, swapped.right_);
    return swapped;
  }

 private:
  std::vector<size_t> inputs_;
  ValueIds left_;
  ValueIds right_;
};

ValueIds GroupedMatMulGradient(Graph& graph, const GradientRequest& request) {
  const ValueIds& inputs = request.node.inputs;
  const size_t members = request.output_grads.size();
  GradientGroup of_a;
  GradientGroup of_b;
  GradientGroup of_bias;  // A row of ones sums the rows of dy.
  std::map<int64_t, ValueId> ones;
  for (size_t a = 0; a < members; ++a) {
    const ValueId dy = request.output_grads[a];
    if (dy == kNoValue) continue;
    const size_t b = members + a;
    const size_t bias = members + b;
    if (request.wanted[a]) of_a.Add(a, dy, inputs[b]);
    if (request.wanted[b]) of_b.Add(b, inputs[a], dy);
    if (bias >= inputs.size() || !request.wanted[bias]) continue;
    const TensorType type = graph.type(dy);
    const auto [row, is_new] = ones.try_emplace(type.shape[0]);
    if (is_new) row->second = Fill(graph, {1, type.shape[0]}, type.dtype, 1);
    of_bias.Add(bias, row->second, dy);
  }

  const auto [transpose_a, transpose_b] = request.node.attrs.As<Transposes>();
  ValueIds grads(inputs.size(), kNoValue);
  if (transpose_a) {
    of_a.Swapped().Multiply(graph, transpose_b, true, grads);
  } else {
    of_a.Multiply(graph, false, !transpose_b, grads);
  }
  if (transpose_b) {
    of_b.Swapped().Multiply(graph, true, transpose_a, grads);
  } else {
    of_b.Multiply(graph, !transpose_a, false, grads);
  }
  of_bias.Multiply(graph, false, false, grads);
  for (size_t bias = 2 * members; bias < inputs.size(); ++bias) {
    if (grads[bias] != kNoValue) grads[bias] = Reshape(graph, grads[bias], graph.shape(inputs[bias]));
  }
  return grads;
}

// All members are cut the same way.
Signatures GroupedMatMulShardings(const KernelSpec& spec, const Parts& parts) {
  const size_t members = spec.outputs.size();
  KernelSpec first = MemberSpec(spec, 0);
  if (spec.attrs.As<GroupedMatMulAttrs>().bias) first.inputs.push_back(spec.inputs[2 * members]);
  Signatures signatures = kMatMul.signatures(first, parts);
  for (Signature& signature : signatures) {
    for (std::vector<Placement>* placements : {&signature.inputs, &signature.outputs}) {
      for (const Placement placement : std::exchange(*placements, {}))
        placements->insert(placements->end(), members, placement);
    }
  }
  return signatures;
}

double GroupedMatMulFlops(const KernelSpec& spec) {
  double flops = 0;
  for (int64_t member = 0; member < std::ssize(spec.outputs); ++member)
    flops += kMatMul.flops(MemberSpec(spec, member));
  return flops;
}

}  // namespace

const OpDef kGroupedMatMul{.name = "grouped_matmul",
                           .attrs = &kAttrsType<GroupedMatMulAttrs>,
                           .infer = InferGroupedMatMul,
                           .gradient = GroupedMatMulGradient,
                           .signatures = GroupedMatMulShardings,
                           .flops = GroupedMatMulFlops};

ValueIds GroupedMatMul(Graph& graph, const ValueIds& a, const ValueIds& b, const ValueIds& bias,
                       bool transpose_a, bool transpose_b) {
  if (b.size() != a.size() || (!bias.empty() && bias.size() != a.size())) {
    graph.Fail(Invalid("GroupedMatMul has ", a.size(), " of a, ", b.size(), " of b and ", bias.size(),
                       " of bias; each a needs a b, and either all or none have a bias"));
  }
  if (std::ssize(a) > kMaxMembers)
    graph.Fail(Invalid("GroupedMatMul has ", a.size(), " members, but may have at most ", kMaxMembers));
  if (a.empty()) return {};
  ValueIds operands = a;
  operands.insert(operands.end(), b.begin(), b.end());
  operands.insert(operands.end(), bias.begin(), bias.end());
  return graph.Add(kGroupedMatMul, operands,
                   GroupedMatMulAttrs{std::ssize(a), !bias.empty(), {transpose_a, transpose_b}}, a.size());
}

}  // namespace sluice::ops
