#include "actor/actor.h"

#include <exception>
#include <numeric>

#include "core/status.h"

namespace sluice {
namespace {

using plan::Buffer;
using plan::Instruction;

void* AddressOf(const Plan& plan, int index, const Spaces& spaces, int64_t firing) {
  const Buffer& buffer = plan.buffers(index);
  if (buffer.space() == Buffer::VARIABLE || buffer.space() == Buffer::CONSTANT)
    return spaces.stored[index].get();
  return (buffer.space() == Buffer::ARENA ? spaces.arena : spaces.host) + OffsetOf(buffer, firing);
}

// An exception that left a lane's thread would end the process.
absl::Status Call(const HostCallback& callback, std::span<void* const> buffers) {
  try {
    return callback ? callback(buffers) : absl::OkStatus();
  } catch (const std::exception& error) {
    return Failed("a step's callback threw: ", error.what());
  }
}

}  // namespace

absl::StatusOr<std::shared_ptr<Kernel>> KernelCache::Get(const KernelSpec& spec) {
  std::shared_ptr<Kernel>& kernel = kernels_[ToString(spec)];
  if (kernel == nullptr) {
    ASSIGN_OR_RETURN(kernel, device_.Prepare(spec, stream_));
  }
  return kernel;
}

void KernelCache::DropUnused() {
  std::erase_if(kernels_, [](const auto& entry) { return entry.second.use_count() <= 1; });
}

absl::StatusOr<Actor> Actor::Create(const Plan& plan, const plan::Actor& spec, KernelCache& kernels) {
  Actor actor(plan, spec);
  for (const Instruction& instruction : spec.instructions()) {
    const bool on_host =
        instruction.kind() == Instruction::LOAD || instruction.kind() == Instruction::CONSUME;
    if (!on_host && WritesNothing(instruction)) continue;
    Action& action = actor.actions_.emplace_back(Action{.instruction = &instruction});
    if (instruction.kind() != Instruction::KERNEL) continue;
    const absl::StatusOr<std::shared_ptr<Kernel>> kernel = kernels.Get(SpecOf(instruction));
    RETURN_IF_ERROR(Annotate(instruction.origin(), kernel.status()));
    action.kernel = *kernel;
  }
  return actor;
}

void Actor::Bind(const Spaces& spaces) {
  for (Action& action : actions_) {
    const Instruction& instruction = *action.instruction;
    int period = 1;
    for (const auto* operands : {&instruction.inputs(), &instruction.outputs()}) {
      for (const plan::Operand& operand : *operands)
        period = std::lcm(period, plan_->buffers(operand.buffer()).copies());
    }
    action.by_firing.assign(period, {});
    for (int firing = 0; firing < period; ++firing) {
      const auto address = [&](int buffer) { return AddressOf(*plan_, buffer, spaces, firing); };
      Addresses& addresses = action.by_firing[firing];
      for (const plan::Operand& input : instruction.inputs())
        addresses.inputs.push_back(address(input.buffer()));
      for (const plan::Operand& output : instruction.outputs())
        addresses.outputs.push_back(address(output.buffer()));
      if (instruction.has_workspace()) addresses.workspace = address(instruction.workspace());
    }
  }
}

absl::Status Actor::Fire(int64_t firing, Stream* stream, Communicator* communicator,
                         const StepCallbacks& callbacks) const {
  for (const Action& action : actions_) {
    const absl::Status status = Perform(action, action.by_firing[firing % std::ssize(action.by_firing)],
                                        stream, communicator, callbacks);
    if (!status.ok()) return Annotate(action.instruction->origin(), status);
  }
  return absl::OkStatus();
}

absl::Status Actor::Perform(const Action& action, const Addresses& addresses, Stream* stream,
                            Communicator* communicator, const StepCallbacks& callbacks) const {
  const Instruction& instruction = *action.instruction;
  switch (instruction.kind()) {
    case Instruction::KERNEL:
      return action.kernel->Launch(*stream, {addresses.inputs, addresses.outputs, addresses.workspace});
    case Instruction::COPY:
      for (int i = 0; i < instruction.inputs_size(); ++i) {
        const int64_t bytes = plan_->buffers(instruction.inputs(i).buffer()).bytes();
        if (bytes > 0) RETURN_IF_ERROR(stream->Copy(addresses.outputs[i], addresses.inputs[i], bytes));
      }
      return absl::OkStatus();
    case Instruction::ALL_REDUCE: {
      // Bools are summed only to gather them, where one rank at most has a 1.
      const auto stored = static_cast<DType>(instruction.inputs(0).dtype());
      const DType dtype = stored == DType::kBool ? DType::kU8 : stored;
      return communicator->AllReduce(*stream, addresses.inputs[0],
                                     SpanBytes(*plan_, instruction) / SizeOf(dtype), dtype);
    }
    case Instruction::LOAD:
      return Call(callbacks.load, addresses.outputs);
    default:
      return Call(callbacks.consume, addresses.inputs);
  }
}

}  // namespace sluice
