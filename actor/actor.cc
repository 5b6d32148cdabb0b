#include "actor/actor.h"

#include <exception>
#include <numeric>
#include <set>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/ops/collectives.h"

namespace sluice {
namespace {

using plan::Instruction;

std::vector<CutTensor> CutTensorsOf(const Instruction& instruction, std::span<void* const> inputs,
                                    std::span<void* const> outputs) {
  const KernelSpec spec = SpecOf(instruction);
  const auto& wholes = instruction.kind() == Instruction::ALL_GATHER ? spec.outputs : spec.inputs;
  std::vector<CutTensor> tensors;
  for (size_t i = 0; i < wholes.size(); ++i) {
    const int64_t blocks = spec.attrs.As<ops::CollectiveAttrs>().blocks[i];
    if (blocks > 0) tensors.push_back({inputs[i], outputs[i], blocks, wholes[i].bytes() / blocks});
  }
  return tensors;
}

std::vector<Message> MessagesOf(const Instruction& instruction, std::span<void* const> inputs,
                                std::span<void* const> outputs) {
  const KernelSpec spec = SpecOf(instruction);
  std::vector<Message> messages;
  messages.reserve(outputs.size() + inputs.size());
  for (size_t i = 0; i < outputs.size(); ++i)
    messages.push_back({static_cast<int>(spec.attrs.As<ops::ExchangeAttrs>().from[i]), outputs[i],
                        spec.outputs[i].bytes(), false});
  for (size_t i = 0; i < inputs.size(); ++i)
    messages.push_back({static_cast<int>(spec.attrs.As<ops::ExchangeAttrs>().to[i]), inputs[i],
                        spec.inputs[i].bytes(), true});
  return messages;
}

DType SummedType(const Instruction& instruction) { return static_cast<DType>(instruction.inputs(0).dtype()); }

// An exception that left a lane's thread would end the process.
absl::Status Call(const HostCallback& callback, std::span<void* const> buffers) {
  try {
    return callback ? callback(buffers) : absl::OkStatus();
  } catch (const std::exception& error) {
    return Failed("a step's callback threw: ", error.what());
  } catch (...) {
    return Failed("a step's callback threw something that is no std::exception");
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
    if (IsCollective(instruction))
      action.mesh_axis = SpecOf(instruction).attrs.As<ops::RankGroup>().mesh_axis;
    if (instruction.kind() != Instruction::KERNEL) continue;
    const absl::StatusOr<std::shared_ptr<Kernel>> kernel = kernels.Get(SpecOf(instruction));
    RETURN_IF_ERROR(Annotate(instruction.origin(), kernel.status()));
    action.kernel = *kernel;
  }
  return actor;
}

void Actor::Bind(AddressOf address_of) {
  replays_.clear();
  for (Action& action : actions_) {
    const Instruction& instruction = *action.instruction;
    int period = 1;
    for (const auto* operands : {&instruction.inputs(), &instruction.outputs()}) {
      for (const plan::Operand& operand : *operands)
        period = std::lcm(period, plan_->buffers(operand.buffer()).copies());
    }
    action.by_firing.assign(period, {});
    for (int firing = 0; firing < period; ++firing) {
      const auto address = [&](int buffer) { return address_of(buffer, firing); };
      Addresses& addresses = action.by_firing[firing];
      for (const plan::Operand& input : instruction.inputs())
        addresses.inputs.push_back(address(input.buffer()));
      for (const plan::Operand& output : instruction.outputs())
        addresses.outputs.push_back(address(output.buffer()));
      if (instruction.has_workspace()) addresses.workspace = address(instruction.workspace());
      if (instruction.kind() == Instruction::EXCHANGE) {
        addresses.messages = MessagesOf(instruction, addresses.inputs, addresses.outputs);
      } else if (IsCollective(instruction) && instruction.kind() != Instruction::ALL_REDUCE) {
        addresses.tensors = CutTensorsOf(instruction, addresses.inputs, addresses.outputs);
      }
    }
  }
}

int64_t Actor::period() const {
  int64_t period = 1;
  for (const Action& action : actions_) period = std::lcm(period, std::ssize(action.by_firing));
  return period;
}

// A replay has its addresses built in, so there is one for each combination of the slots' copies.
absl::Status Actor::Capture(Stream& stream) {
  if (actions_.empty()) return absl::OkStatus();
  std::vector<std::unique_ptr<Replay>> replays(period());
  for (int64_t firing = 0; firing < std::ssize(replays); ++firing) {
    ASSIGN_OR_RETURN(replays[firing],
                     stream.Capture([&] { return PerformAll(firing, &stream, nullptr, {}); }));
    if (replays[firing] == nullptr) return absl::OkStatus();
  }
  replays_ = std::move(replays);
  return absl::OkStatus();
}

absl::Status Actor::Fire(int64_t firing, Stream* stream, Communicator* communicator,
                         const StepCallbacks& callbacks) const {
  if (launch_) return launch_(firing);
  if (replays_.empty() || callbacks.inspect) return PerformAll(firing, stream, communicator, callbacks);
  return Annotate(spec_->name(), replays_[firing % std::ssize(replays_)]->Launch());
}

absl::Status Actor::PerformAll(int64_t firing, Stream* stream, Communicator* communicator,
                               const StepCallbacks& callbacks) const {
  for (const Action& action : actions_) {
    const Addresses& addresses = action.by_firing[firing % std::ssize(action.by_firing)];
    const auto perform = [&] { return Perform(action, addresses, stream, communicator, callbacks); };
    const absl::Status status =
        callbacks.inspect
            ? callbacks.inspect({*plan_, *action.instruction, addresses.inputs, addresses.outputs, stream},
                                perform)
            : perform();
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
        if (bytes > 0 && addresses.outputs[i] != addresses.inputs[i])
          RETURN_IF_ERROR(stream->Copy(addresses.outputs[i], addresses.inputs[i], bytes));
      }
      return absl::OkStatus();
    case Instruction::ALL_REDUCE: {
      const DType dtype = SummedType(instruction);
      return communicator->AllReduce(*stream, action.mesh_axis, addresses.inputs[0],
                                     SpanBytes(*plan_, instruction) / SizeOf(dtype), dtype);
    }
    case Instruction::ALL_GATHER:
      return communicator->AllGather(*stream, action.mesh_axis, addresses.tensors);
    case Instruction::REDUCE_SCATTER:
      return communicator->ReduceScatter(*stream, action.mesh_axis, addresses.tensors,
                                         SummedType(instruction));
    case Instruction::EXCHANGE:
      return communicator->Exchange(*stream, action.mesh_axis, addresses.messages);
    case Instruction::LOAD:
      return Call(callbacks.load, addresses.outputs);
    default:
      return Call(callbacks.consume, addresses.inputs);
  }
}

std::string Actor::DescribePeers() const {
  const Mesh mesh = MeshOf(*plan_);
  std::set<std::string> peers;
  for (const Action& action : actions_) {
    if (action.instruction->kind() != Instruction::EXCHANGE)
      peers.insert(absl::StrCat("the other ranks of its ", mesh.axes()[action.mesh_axis].name, " group"));
    for (const Message& message : action.by_firing[0].messages) {
      peers.insert(absl::StrCat("rank ", mesh.Neighbour(plan_->rank(), action.mesh_axis, message.peer),
                                message.sent ? " to receive" : " to send"));
    }
  }
  return absl::StrJoin(peers, " or ");
}

}  // namespace sluice
