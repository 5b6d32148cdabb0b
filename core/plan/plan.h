// The Plan, and conversions between its messages and the compiler's types.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/backend/kernel_spec.h"
#include "core/backend/mesh.h"
#include "core/backend/target.h"
#include "core/graph/op.h"
#include "core/plan/plan.pb.h"

namespace sluice {

using plan::Plan;

// The key of a constant that no other plan may share, and of every other buffer.
inline constexpr uint64_t kUnsharedKey = 0;

TensorType TypeOf(const plan::Operand& operand);
plan::Operand MakeOperand(int buffer, const TensorType& type);

void SetOp(plan::Instruction& instruction, const OpDef& op, const Attrs& attrs);
// A load, copy or consume has no op.
KernelSpec SpecOf(const plan::Instruction& instruction);

bool IsCollective(const plan::Instruction& instruction);
// Of the ranks alone, so with one micro-batch.
Mesh MeshOf(const Plan& plan);

// Such a kernel is not launched. It stays in the plan, since it may be what waits for a collective.
bool WritesNothing(const plan::Instruction& instruction);

// Whether the buffer hands inputs or outputs from one lane to another, and so is in use beside other steps.
inline bool IsSlot(const plan::Buffer& buffer) { return buffer.copies() > 1; }
// Of all its copies.
inline int64_t Footprint(const plan::Buffer& buffer) {
  return buffer.copies() * RoundUp(buffer.bytes(), kBufferAlignment);
}

// Of the copy that `firing` uses, within the buffer's space. Not for variables or constants.
int64_t OffsetOf(const plan::Buffer& buffer, int64_t firing);

// The bytes that an all-reduce covers.
int64_t SpanBytes(const Plan& plan, const plan::Instruction& instruction);

std::string_view NameOf(plan::Lane lane);

}  // namespace sluice
