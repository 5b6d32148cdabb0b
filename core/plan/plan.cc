#include "core/plan/plan.h"

#include <algorithm>

#include "core/backend/target.h"

namespace sluice {
TensorType TypeOf(const plan::Operand& operand) {
  return {static_cast<DType>(operand.dtype()), Shape(operand.shape().begin(), operand.shape().end()),
          Layout(Shape(operand.order().begin(), operand.order().end()))};
}

plan::Operand MakeOperand(int buffer, const TensorType& type) {
  plan::Operand operand;
  operand.set_buffer(buffer);
  operand.set_dtype(static_cast<int>(type.dtype));
  operand.mutable_shape()->Assign(type.shape.begin(), type.shape.end());
  for (const int64_t axis : type.layout.Order(type.shape.size())) operand.add_order(axis);
  return operand;
}

void SetOp(plan::Instruction& instruction, const OpDef& op, const Attrs& attrs) {
  instruction.set_op(op.name);
  const fields::Words words = attrs.Encode();
  instruction.mutable_attrs()->Assign(words.begin(), words.end());
}

KernelSpec SpecOf(const plan::Instruction& instruction) {
  KernelSpec spec{.op = FindOp(instruction.op())};
  if (spec.op != nullptr && spec.op->attrs != nullptr)
    spec.attrs = Attrs(*spec.op->attrs, instruction.attrs());
  for (const plan::Operand& input : instruction.inputs()) spec.inputs.push_back(TypeOf(input));
  for (const plan::Operand& output : instruction.outputs()) spec.outputs.push_back(TypeOf(output));
  return spec;
}

bool IsCollective(const plan::Instruction& instruction) {
  using plan::Instruction;
  const Instruction::Kind kind = instruction.kind();
  return kind == Instruction::ALL_REDUCE || kind == Instruction::ALL_GATHER ||
         kind == Instruction::REDUCE_SCATTER || kind == Instruction::EXCHANGE;
}

Mesh MeshOf(const Plan& plan) {
  if (plan.mesh().empty()) return Mesh::Of(1, 1, 1, 1);
  return Mesh::Of({1, plan.mesh(kStageAxis), plan.mesh(kDataAxis), plan.mesh(kTensorAxis),
                   plan.mesh(kExpertAxis), plan.mesh(kContextAxis)});
}

bool WritesNothing(const plan::Instruction& instruction) {
  return !IsCollective(instruction) &&
         std::ranges::all_of(instruction.outputs(),
                             [](const plan::Operand& output) { return TypeOf(output).size() == 0; });
}

int64_t OffsetOf(const plan::Buffer& buffer, int64_t firing) {
  return buffer.offset() + firing % buffer.copies() * RoundUp(buffer.bytes(), kBufferAlignment);
}

int64_t SpanBytes(const Plan& plan, const plan::Instruction& instruction) {
  const plan::Buffer& first = plan.buffers(instruction.inputs(0).buffer());
  const plan::Buffer& last = plan.buffers(instruction.inputs().rbegin()->buffer());
  return last.offset() + last.bytes() - first.offset();
}

std::string_view NameOf(plan::Lane lane) {
  constexpr std::string_view kNames[] = {"loader",      "copy in",  "compute",
                                         "collectives", "copy out", "consumer"};
  return kNames[lane];
}

}  // namespace sluice
