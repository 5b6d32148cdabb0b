#include "actor/executor.h"

#include <algorithm>

#include "actor/host_link.h"
#include "actor/lanes.h"
#include "actor/trace.h"
#include "actor/variable_store.h"
#include "core/status.h"

namespace sluice {

struct Executor::LoadedPlan {
  Plan plan;
  Memory constants;
  std::vector<void*> variables;
  RunningCycle once;
  RunningCycle step;
  bool changes_variables = false;
  int64_t constants_version = -1;  // Of the variables from which the constants were computed.
};

Executor::Executor(Device& device, Peers& peers) : device_(device), peers_(peers) {}

// Kernels go before their stream, and the stream before the memory that it may have used.
Executor::~Executor() {
  if (lanes_ != nullptr) lanes_->Stop();
}

absl::StatusOr<std::unique_ptr<Executor>> Executor::Create(Device& device, Peers& peers,
                                                           Communicator* communicator,
                                                           const Options& options) {
  RETURN_IF_ERROR(device.AttachThread());
  std::unique_ptr<Executor> executor(new Executor(device, peers));
  ASSIGN_OR_RETURN(executor->lanes_, Lanes::Create(device, peers, communicator, options.timeout_seconds));
  Stream& stream = executor->lanes_->compute_stream();
  executor->link_ = std::make_unique<HostLink>(device, stream);
  executor->variables_ = std::make_unique<VariableStore>(device, *executor->link_);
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
  for (const std::unique_ptr<LoadedPlan>& plan : plans_) Bind(*plan);
  return absl::OkStatus();
}

void Executor::Bind(LoadedPlan& plan) const {
  const Spaces spaces{static_cast<char*>(arena_.memory.get()), static_cast<char*>(host_.memory.get()),
                      static_cast<char*>(plan.constants.get()), plan.variables};
  for (RunningCycle* cycle : {&plan.once, &plan.step}) {
    for (RunningCycle::Member& member : cycle->members) member.actor.Bind(spaces);
  }
}

absl::StatusOr<int> Executor::Add(Plan plan) {
  RETURN_IF_ERROR(Wait());
  RETURN_IF_ERROR(device_.AttachThread());
  auto loaded = std::make_unique<LoadedPlan>(std::move(plan));
  const Plan& own = loaded->plan;
  // Kernels first: preparing one may take scratch memory for a moment.
  ASSIGN_OR_RETURN(loaded->once, lanes_->Load(own, own.once(), *kernels_));
  ASSIGN_OR_RETURN(loaded->step, lanes_->Load(own, own.step(), *kernels_));
  ASSIGN_OR_RETURN(loaded->variables, variables_->Declare(own));
  loaded->changes_variables = std::ranges::any_of(own.variables(), &plan::Variable::has_after);
  ASSIGN_OR_RETURN(loaded->constants, device_.Allocate(own.constant_bytes(), MemoryKind::kDevice));
  for (const plan::Buffer& buffer : own.buffers()) {
    if (!buffer.has_literal()) continue;
    RETURN_IF_ERROR(link_->Upload(static_cast<char*>(loaded->constants.get()) + buffer.offset(),
                                  buffer.literal().data(), buffer.bytes()));
  }
  RETURN_IF_ERROR(Grow(arena_, own.arena_bytes(), MemoryKind::kDevice));
  RETURN_IF_ERROR(Grow(host_, own.host_bytes(), MemoryKind::kHost));
  Bind(*plans_.emplace_back(std::move(loaded)));
  return static_cast<int>(plans_.size() - 1);
}

absl::Status Executor::Submit(int plan, StepCallbacks callbacks) {
  LoadedPlan& loaded = *plans_[plan];
  if (!loaded.once.members.empty() && loaded.constants_version != variables_->version()) {
    // A failure here comes back from the next Start as well, which tells the callbacks.
    lanes_->Start(loaded.once, {}).IgnoreError();
  }
  // A plan's constants never depend on the variables that it changes itself.
  if (loaded.changes_variables) variables_->MarkChanged();
  loaded.constants_version = variables_->version();
  return lanes_->Start(loaded.step, std::move(callbacks));
}

absl::Status Executor::Wait() { return lanes_->Drain(); }

absl::StatusOr<Tensor> Executor::ReadVariable(const std::string& name) {
  RETURN_IF_ERROR(Wait());
  return variables_->Read(name);
}

absl::Status Executor::WriteVariable(const std::string& name, const Tensor& tensor) {
  RETURN_IF_ERROR(Wait());
  return variables_->Write(name, tensor);
}

absl::StatusOr<std::string> Executor::TraceEvents() {
  if (trace_ == nullptr) return Invalid("there is no trace: the job was compiled without tracing");
  RETURN_IF_ERROR(Wait());
  RETURN_IF_ERROR(device_.AttachThread());
  return trace_->Events(peers_.rank());
}

}  // namespace sluice
