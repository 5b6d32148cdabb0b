#include "core/plan/plan.h"

#include <algorithm>

#include "core/backend/target.h"

namespace sluice {
namespace {

struct AttrWriter {
  void operator()(int64_t value) const { attr->set_integer(value); }
  void operator()(double value) const { attr->set_real(value); }
  void operator()(const std::vector<int64_t>& values) const {
    attr->mutable_integers()->mutable_values()->Assign(values.begin(), values.end());
  }
  void operator()(const Expr& expr) const {
    for (const Instr& instr : expr.code) {
      plan::ScalarInstr* message = attr->mutable_expr()->add_code();
      message->set_op(static_cast<int>(instr.op));
      message->set_dtype(static_cast<int>(instr.dtype));
      message->mutable_args()->Assign(instr.args.begin(), instr.args.end());
      message->set_constant(instr.constant);
    }
    attr->mutable_expr()->mutable_results()->Assign(expr.results.begin(), expr.results.end());
  }

  plan::Attr* attr;
};

Attrs::Value ValueOf(const plan::Attr& attr) {
  if (attr.has_integer()) return attr.integer();
  if (attr.has_real()) return attr.real();
  if (attr.has_integers()) return Shape(attr.integers().values().begin(), attr.integers().values().end());
  Expr expr{.results = {attr.expr().results().begin(), attr.expr().results().end()}};
  for (const plan::ScalarInstr& message : attr.expr().code()) {
    Instr& instr = expr.code.emplace_back();
    instr.op = static_cast<ScalarOp>(message.op());
    instr.dtype = static_cast<DType>(message.dtype());
    std::ranges::copy(message.args(), instr.args.begin());
    instr.constant = message.constant();
  }
  return expr;
}

}  // namespace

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

void SetAttrs(plan::Instruction& instruction, const Attrs& attrs) {
  for (const auto& [name, value] : attrs.all()) {
    plan::Attr* attr = instruction.add_attrs();
    attr->set_name(name);
    std::visit(AttrWriter{attr}, value);
  }
}

KernelSpec SpecOf(const plan::Instruction& instruction) {
  KernelSpec spec{.op = instruction.op()};
  for (const plan::Attr& attr : instruction.attrs()) spec.attrs.Set(attr.name(), ValueOf(attr));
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
  return Mesh::Of(1, plan.mesh(kStageAxis), plan.mesh(kDataAxis), plan.mesh(kTensorAxis));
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
