#include "actor/executor.h"

#include <glog/logging.h>

#include <algorithm>
#include <set>

#include "actor/lanes.h"
#include "actor/trace.h"
#include "actor/whole_step.h"
#include "core/base/status.h"
#include "core/ops/collectives.h"

namespace sluice {
namespace {

absl::Status PrepareExchanges(Communicator& communicator, const Plan& plan) {
  // For each mesh axis: peers, and whether this rank sends to them.
  std::map<size_t, std::set<std::pair<int, bool>>> links;
  for (const plan::Cycle* cycle : {&plan.once(), &plan.step()}) {
    for (const plan::Actor& actor : cycle->actors()) {
      for (const plan::Instruction& instruction : actor.instructions()) {
        if (instruction.kind() != plan::Instruction::EXCHANGE) continue;
        const ops::ExchangeAttrs attrs = SpecOf(instruction).attrs.As<ops::ExchangeAttrs>();
        for (const int64_t peer : attrs.to) links[attrs.group.mesh_axis].emplace(peer, true);
        for (const int64_t peer : attrs.from) links[attrs.group.mesh_axis].emplace(peer, false);
      }
    }
  }
  for (const auto& [axis, ends] : links) {
    std::vector<Message> messages;
    for (const auto& [peer, sent] : ends) messages.push_back({.peer = peer, .sent = sent});
    RETURN_IF_ERROR(communicator.PrepareExchanges(axis, messages));
  }
  return absl::OkStatus();
}

// By buffer. A loan stands in for the host's copy of an operand, which is then copied within the device. If
// kernels may and can use its address, it stands in for the device's copy too, and nothing is copied.
std::map<int, void*> LentBuffers(const Plan& plan, const Loans& loans, bool to_kernels) {
  std::map<int, void*> lent;
  for (const plan::Actor& actor : plan.step().actors()) {
    const bool in = actor.lane() == plan::COPY_IN;
    if (!in && actor.lane() != plan::COPY_OUT) continue;
    const plan::Instruction& copy = actor.instructions(0);
    for (int i = -1; void* address : in ? loans.inputs : loans.outputs) {
      ++i;
      if (address == nullptr) continue;
      lent[(in ? copy.inputs(i) : copy.outputs(i)).buffer()] = address;
      // Two outputs may be one value.
      if (to_kernels && reinterpret_cast<uintptr_t>(address) % kBufferAlignment == 0)
        lent.try_emplace((in ? copy.outputs(i) : copy.inputs(i)).buffer(), address);
    }
  }
  return lent;
}

}  // namespace

struct Executor::LoadedPlan {
  std::shared_ptr<ResidentPlan> resident;
  RunningCycle once;
  RunningCycle step;
  std::unique_ptr<WholeStep> whole;
  bool ran_whole = false;       // In its last step.
  std::map<int, Memory> slots;  // By buffer, if it has its own.
  Loans loans;                  // With which it is bound.
  bool wants_capture = false;
  bool captured = false;  // Or tried to be, at the present addresses.
};

Executor::Executor(Device& device, Peers& peers, Communicator* communicator)
    : device_(device), peers_(peers), communicator_(communicator) {}

// Kernels go before their stream, and the stream before the memory that it may have used.
Executor::~Executor() {
  if (lanes_ != nullptr) lanes_->Stop();
  if (communicator_ != nullptr) communicator_->SetReplayDropper(nullptr);
}

absl::StatusOr<std::unique_ptr<Executor>> Executor::Create(Device& device, Peers& peers,
                                                           Communicator* communicator,
                                                           const Options& options) {
  RETURN_IF_ERROR(device.AttachThread());
  std::unique_ptr<Executor> executor(new Executor(device, peers, communicator));
  ASSIGN_OR_RETURN(executor->lanes_, Lanes::Create(device, peers, communicator, options.timeout_seconds));
  Stream& stream = executor->lanes_->compute_stream();
  executor->store_ = options.store;
  if (executor->store_ == nullptr) {
    ASSIGN_OR_RETURN(executor->store_, VariableStore::Create(device));
  }
  if (communicator != nullptr) {
    communicator->SetReplayDropper([&plans = executor->plans_] {
      for (const auto& [number, plan] : plans) {
        if (plan->whole != nullptr) plan->whole->DropReplays();
      }
    });
  }
  executor->link_ = std::make_unique<HostLink>(device, stream);
  executor->kernels_ = std::make_unique<KernelCache>(device, stream);
  if (options.trace) {
    ASSIGN_OR_RETURN(executor->trace_, Trace::Start(device, stream));
    executor->lanes_->set_trace(executor->trace_.get());
  }
  return executor;
}

absl::Status Executor::Grow(SharedMemory& shared, int64_t bytes, MemoryKind kind) {
  if (bytes <= shared.bytes) return absl::OkStatus();
  // It holds nothing between plans, and there may be no room for both sizes at once.
  shared.memory.reset();
  absl::StatusOr<Memory> memory = device_.Allocate(bytes, kind);
  if (!memory.ok()) {
    lanes_->Fail(memory.status());  // The earlier plans have lost their memory.
    return memory.status();
  }
  shared = {*std::move(memory), bytes};
  for (const auto& [number, plan] : plans_) {
    plan->loans = {};  // They may have ended.
    Bind(*plan);
  }
  return absl::OkStatus();
}

absl::Status Executor::GiveOwnSlots(LoadedPlan& plan) {
  for (int index = 0; const plan::Buffer& buffer : plan.resident->plan.buffers()) {
    if (IsSlot(buffer)) {
      const MemoryKind kind = buffer.space() == plan::Buffer::HOST ? MemoryKind::kHost : MemoryKind::kDevice;
      ASSIGN_OR_RETURN(plan.slots[index], device_.Allocate(Footprint(buffer), kind));
    }
    ++index;
  }
  plan.once.owns_slots = plan.step.owns_slots = true;
  return absl::OkStatus();
}

bool Executor::ReplaysWithPeers(const LoadedPlan& plan) const {
  return plan.whole != nullptr && communicator_ != nullptr;
}

void Executor::Bind(LoadedPlan& plan) const {
  const std::map<int, void*> lent = LentBuffers(plan.resident->plan, plan.loans, !ReplaysWithPeers(plan));
  const auto address_of = [&](int index, int64_t firing) -> void* {
    const plan::Buffer& buffer = plan.resident->plan.buffers(index);
    if (buffer.space() == plan::Buffer::VARIABLE || buffer.space() == plan::Buffer::CONSTANT)
      return plan.resident->stored[index].get();
    if (const auto loan = lent.find(index); loan != lent.end()) return loan->second;
    if (const auto own = plan.slots.find(index); own != plan.slots.end())
      return static_cast<char*>(own->second.get()) + (OffsetOf(buffer, firing) - buffer.offset());
    const SharedMemory& space = buffer.space() == plan::Buffer::ARENA ? arena_ : host_;
    return static_cast<char*>(space.memory.get()) + OffsetOf(buffer, firing);
  };
  for (RunningCycle* cycle :
       {&plan.once, &plan.step, plan.whole != nullptr ? &plan.whole->cycle() : nullptr}) {
    if (cycle == nullptr) continue;
    for (RunningCycle::Member& member : cycle->members) member.actor.Bind(address_of);
  }
  plan.captured = false;
}

absl::StatusOr<int> Executor::Add(Plan plan) {
  RETURN_IF_ERROR(Settle());
  ASSIGN_OR_RETURN(std::shared_ptr<ResidentPlan> resident, store_->Admit(std::move(plan)));
  return Add(std::move(resident));
}

absl::StatusOr<int> Executor::Add(std::shared_ptr<ResidentPlan> plan, bool own_slots) {
  RETURN_IF_ERROR(Settle());
  RETURN_IF_ERROR(device_.AttachThread());
  auto loaded = std::make_unique<LoadedPlan>(std::move(plan));
  const Plan& own = loaded->resident->plan;
  if (communicator_ != nullptr) RETURN_IF_ERROR(PrepareExchanges(*communicator_, own));
  // Kernels first: preparing one may take scratch memory for a moment.
  const auto load = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(loaded->once, lanes_->Load(own, own.once(), *kernels_));
    ASSIGN_OR_RETURN(loaded->step, lanes_->Load(own, own.step(), *kernels_));
    return absl::OkStatus();
  };
  absl::Status status = load();
  if (absl::IsResourceExhausted(status) && arena_.bytes > 0) {
    // The earlier plans' arena holds nothing now, and can make room.
    const int64_t bytes = std::exchange(arena_, {}).bytes;
    status = load();
    RETURN_IF_ERROR(Grow(arena_, bytes, MemoryKind::kDevice));
  }
  RETURN_IF_ERROR(status);
  RETURN_IF_ERROR(Grow(arena_, own.arena_bytes(), MemoryKind::kDevice));
  RETURN_IF_ERROR(own_slots ? GiveOwnSlots(*loaded) : Grow(host_, own.host_bytes(), MemoryKind::kHost));
  Bind(*loaded);
  plans_[next_plan_] = std::move(loaded);
  return next_plan_++;
}

// Making a replay may allocate, which behind a collective could deadlock; so it is never done in a step.
absl::Status Executor::Capture(int plan) {
  LoadedPlan& loaded = *plans_.at(plan);
  loaded.wants_capture = true;
  if (loaded.captured && loaded.whole == nullptr) return absl::OkStatus();
  RETURN_IF_ERROR(Settle());
  RETURN_IF_ERROR(device_.AttachThread());
  loaded.whole = nullptr;
  for (const int index : loaded.step.by_lane[plan::COMPUTE]) {
    const absl::Status status = loaded.step.members[index].actor.Capture(lanes_->compute_stream());
    if (status.ok() || std::exchange(warned_of_capture_, true)) continue;
    // The command shows no lower severity.
    LOG(ERROR) << "rank " << peers_.rank()
               << " could not capture a task, and launches its kernels one by one, "
               << "which gives the same results more slowly: " << status.message();
  }
  loaded.captured = true;
  return absl::OkStatus();
}

absl::StatusOr<bool> Executor::CaptureWhole(int plan, bool with_copies) {
  LoadedPlan& loaded = *plans_.at(plan);
  // A trace shows each actor.
  if (trace_ != nullptr || (communicator_ != nullptr && !device_.target().properties().captures_collectives))
    return false;
  if (loaded.wants_capture) return loaded.whole != nullptr && Recapture(loaded).ok();
  RETURN_IF_ERROR(Settle());
  RETURN_IF_ERROR(device_.AttachThread());
  ASSIGN_OR_RETURN(
      loaded.whole,
      WholeStep::Create(loaded.resident->plan, with_copies && communicator_ == nullptr, *lanes_, *kernels_));
  loaded.whole->cycle().owns_slots = loaded.step.owns_slots;
  Bind(loaded);
  ASSIGN_OR_RETURN(loaded.captured, loaded.whole->Capture(loaded.step, device_, *lanes_, communicator_));
  return loaded.wants_capture = loaded.captured;
}

absl::Status Executor::Recapture(LoadedPlan& plan) {
  if (plan.captured) return absl::OkStatus();
  RETURN_IF_ERROR(Settle());
  RETURN_IF_ERROR(device_.AttachThread());
  ASSIGN_OR_RETURN(plan.captured, plan.whole->Capture(plan.step, device_, *lanes_, communicator_));
  return absl::OkStatus();
}

void Executor::Remove(int plan) {
  device_.AttachThread().IgnoreError();  // The next call reports it.
  plans_.erase(plan);
  kernels_->DropUnused();
  int64_t needed = 0;
  for (const auto& [number, other] : plans_) needed = std::max(needed, other->resident->plan.arena_bytes());
  if (2 * needed >= arena_.bytes) return;
  arena_.bytes = -1;
  Grow(arena_, needed, MemoryKind::kDevice).IgnoreError();  // Likewise.
}

absl::Status Executor::Ready(int plan, const Loans& loans) {
  LoadedPlan& loaded = *plans_.at(plan);
  if (loans != loaded.loans) {
    RETURN_IF_ERROR(Settle());
    RETURN_IF_ERROR(device_.AttachThread());
    loaded.loans = loans;
    const bool captured = loaded.captured;
    Bind(loaded);
    // Only addresses that come again are worth new replays.
    if (!ReplaysWithPeers(loaded)) return absl::OkStatus();
    loaded.captured = captured;
  }
  if (loaded.whole == nullptr) return loaded.wants_capture ? Capture(plan) : absl::OkStatus();
  const absl::Status status = Recapture(loaded);
  return status.ok() || communicator_ != nullptr ? status : Capture(plan);
}

absl::Status Executor::Submit(int plan, StepCallbacks callbacks, const Loans& loans) {
  LoadedPlan& loaded = *plans_.at(plan);
  absl::Status ready = Ready(plan, loans);
  const bool whole = loaded.whole != nullptr && loaded.captured && !callbacks.inspect;
  // The two cycles share their slots.
  if (std::exchange(loaded.ran_whole, whole) != whole) ready.Update(Settle());
  if (callbacks.on_caller) ready.Update(device_.AttachThread());
  // Start returns it, and tells the callbacks.
  if (!ready.ok() && !absl::IsCancelled(ready)) lanes_->Fail(ready);
  const bool stale = !loaded.once.members.empty() && !store_->IsCurrent(*loaded.resident);
  // An error here comes back from the next Start as well, which tells the callbacks.
  if (!stale || lanes_->Start(loaded.once, {}).ok()) store_->NoteStep(*loaded.resident);
  return lanes_->Start(whole ? loaded.whole->cycle() : loaded.step, std::move(callbacks));
}

absl::Status Executor::Settle() { return lanes_->Drain(); }

absl::Status Executor::Wait() {
  absl::Status status = lanes_->Drain(/*go_on=*/true);
  // What was dropped may have been due to compute constants.
  if (absl::IsCancelled(status)) store_->Invalidate();
  return status;
}

absl::StatusOr<Tensor> Executor::Download(const Tensor& tensor) {
  RETURN_IF_ERROR(Settle());
  Tensor copy(tensor.dtype(), tensor.shape());
  RETURN_IF_ERROR(link_->Download(copy.data(), tensor.gpu_data(), copy.bytes()));
  return copy;
}

absl::StatusOr<const Trace*> Executor::AwaitTrace() {
  if (trace_ == nullptr) return Invalid("there is no trace: the job was compiled without tracing");
  RETURN_IF_ERROR(Settle());
  RETURN_IF_ERROR(device_.AttachThread());
  return trace_.get();
}

}  // namespace sluice
