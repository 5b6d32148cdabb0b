// Starts a runner's steps.
#include <algorithm>
#include <cstring>

#include "core/base/status.h"
#include "job/ranks/cluster_state.h"
#include "job/record/index_checks.h"
#include "job/record/recorder.h"
#include "job/runner/agreement.h"
#include "job/runner/feed.h"
#include "job/runner/runner.h"
#include "job/runner/step_inputs.h"

namespace sluice {
namespace {

// The runtime's buffer as a tensor.
Tensor Borrow(const Port& port, void* buffer, std::optional<int64_t> rows = std::nullopt) {
  Shape shape = port.type.shape;
  if (rows && port.batched) shape[0] = *rows;
  return {port.type.dtype, std::move(shape), {std::shared_ptr<void>(), buffer}};
}

absl::Status LoadByRequest(const ReadyStep& step, const StepRequest& request,
                           std::span<void* const> buffers) {
  for (size_t next = 0; const Range rows : step.rows) {
    Tensors inputs;
    for (const Port& port : step.inputs) {
      void* buffer = buffers[next++];
      if (port.read || !port.batched || !request.only_read_inputs)
        inputs.emplace(port.name, Borrow(port, buffer, rows.size));
    }
    RETURN_IF_ERROR(request.load(rows.begin, inputs));
    for (const Port& port : step.inputs) {
      if (port.holds_indices() && inputs.contains(port.name))
        RETURN_IF_ERROR(CheckIndices(port, inputs.at(port.name), port.batched ? rows.begin : 0));
    }
  }
  return absl::OkStatus();
}

// A load that fails on any rank then withdraws the step on all.
HostCallback Withdrawing(HostCallback load, const Cluster& cluster,
                         std::function<void(const absl::Status&)> withdrawn) {
  return
      [load = std::move(load), &cluster, withdrawn = std::move(withdrawn)](std::span<void* const> buffers) {
        absl::Status status = load(buffers);
        if (cluster.size() > 1) status = AgreeOn(Peers::Channel::kLoading, cluster, status);
        if (status.ok() || !cluster.status().ok()) return status;
        withdrawn(status);
        return absl::CancelledError(status.message());
      };
}

// The addresses of those on the GPU, in the plan's order.
std::vector<void*> LentOutputs(const ReadyStep& step, const Tensors& outputs) {
  std::vector<void*> lent;
  for (size_t i = 0; i < step.outputs.size(); ++i) {
    const auto output = outputs.find(step.outputs[i].name);
    if (output == outputs.end() || !output->second.gpu()) continue;
    lent.resize(i);
    lent.push_back(output->second.gpu_data());
  }
  return lent;
}

}  // namespace

absl::Status Runner::StartOn(Worker& worker, const Step& step, StepCallbacks callbacks, const Loans& loans) {
  if (cluster_.size() > 1 && !std::ranges::all_of(step->inputs, &Port::batched)) {
    callbacks.load = [this, step, load = std::move(callbacks.load)](std::span<void* const> buffers) {
      RETURN_IF_ERROR(load(buffers));
      return CheckSameShared(cluster_, step->inputs, buffers);
    };
  }
  // Unlike a batch's size, a length is easily taken from a rank's own rows.
  if (cluster_.size() > 1 && spec_.varies() && !spec_.predicts) {
    // So that no collective starts before the check.
    const bool withdraws = std::exchange(callbacks.may_withdraw, true);
    callbacks.load = [this, step, withdraws,
                      load = std::move(callbacks.load)](std::span<void* const> buffers) {
      RETURN_IF_ERROR(CheckSameKind(cluster_, step->kind, /*compiled=*/true));
      absl::Status status = load ? load(buffers) : absl::OkStatus();
      return withdraws || !absl::IsCancelled(status) ? status : absl::AbortedError(status.message());
    };
  }
  callbacks.on_caller &= step->tiny && !callbacks.may_withdraw;
  return worker.executor->Submit(worker.plans.at(step), std::move(callbacks), loans);
}

absl::Status Runner::Start(const Step& step, StepCallbacks callbacks, const Loans& loans) {
  if (!step->index_rules.empty()) {
    callbacks.consume = [step, consume = std::move(callbacks.consume)](std::span<void* const> buffers) {
      RETURN_IF_ERROR(ReadIndexVerdict(step->index_rules, buffers));
      return consume ? consume(buffers) : absl::OkStatus();
    };
  }
  return StartOn(*sole_, step, std::move(callbacks), loans);
}

absl::Status Runner::Submit(StepRequest request, StepCallbacks callbacks) {
  ASSIGN_OR_RETURN(const Step step, Find({request.mode, request.batch, request.entry, request.shapes}));
  if (!request.load && !step->inputs.empty())
    return Invalid("a step with the input \"", step->inputs[0].name, "\" needs a load callback");
  callbacks.on_caller = request.quick;
  const auto kept = std::make_shared<const StepRequest>(std::move(request));
  if (kept->load) {
    callbacks.load = [step, kept](std::span<void* const> buffers) {
      return LoadByRequest(*step, *kept, buffers);
    };
    callbacks.may_withdraw = kept->withdrawn != nullptr;
    if (callbacks.may_withdraw)
      callbacks.load = Withdrawing(std::move(callbacks.load), cluster_, kept->withdrawn);
  }
  if (kept->consume) {
    callbacks.consume = [step, kept](std::span<void* const> buffers) {
      Tensors outputs;
      for (size_t i = 0; const Port& port : step->outputs)
        outputs.emplace(port.name, Borrow(port, buffers[i++]));
      return kept->consume(outputs);
    };
  }
  return Start(step, std::move(callbacks));
}

// A step that writes to the store, if only its constants, runs alone, since other plans read the same memory.
absl::Status Runner::RunOn(Worker& worker, const Step& step, const StepCallbacks& callbacks,
                           const Loans& loans) {
  RETURN_IF_ERROR(Load(worker, step));
  const auto run = [&] {
    RETURN_IF_ERROR(StartOn(worker, step, callbacks, loans));
    return worker.executor->Wait();
  };
  if (const auto shared = running_.Share(); step->plan->changed.empty() && store_->IsCurrent(*step->plan))
    return run();
  const auto exclusive = running_.Own();
  absl::Status status = run();
  if (!status.ok()) store_->Invalidate();
  return status;
}

absl::Status Runner::Predict(const std::string& entry, const Tensors& inputs, Tensors& outputs, bool allocate,
                             const Inspection& inspect) {
  const auto in_turn = pools_workers() ? std::unique_lock<std::mutex>() : std::unique_lock(calling_);
  StepKind kind{Mode::kEvaluate, 1, entry};
  for (const auto& [name, tensor] : inputs) kind.shapes.emplace(name, tensor.shape());
  ASSIGN_OR_RETURN(const Step step, Find(std::move(kind), &inputs));
  for (const Port& port : step->outputs) {
    if (allocate) outputs[port.name] = Tensor(port.type.dtype, port.type.shape);
  }

  const bool draws = step->inputs.size() > inputs.size();
  Tensors with_counter = draws ? inputs : Tensors();
  if (draws) with_counter.emplace(kDrawCounter, Tensor(DType::kI64, {}));
  ASSIGN_OR_RETURN(const Lease worker, TakeWorker());
  const absl::Status fit =
      allocate ? absl::OkStatus() : CheckOutputs(step->outputs, outputs, inputs, device().gpu());
  const absl::StatusOr<Feed> feed = fit.ok() ? Feed::Of(*step, draws ? with_counter : inputs, /*whole=*/true,
                                                        cluster_.size(), *worker->executor)
                                             : fit;
  RETURN_IF_ERROR(pools_workers() ? feed.status() : cluster_.Agree(feed.status()));
  if (draws) with_counter.at(kDrawCounter).values<int64_t>()[0] = random_calls_++;

  const auto load = [&](std::span<void* const> buffers) {
    feed->CopyTo(buffers);
    return absl::OkStatus();
  };
  absl::Status indices;  // A bad one is the call's fault, and leaves the worker sound.
  const auto consume = [&](std::span<void* const> buffers) {
    indices = ReadIndexVerdict(step->index_rules, buffers);
    for (size_t i = 0; i < step->outputs.size() && indices.ok(); ++i) {
      const auto output = outputs.find(step->outputs[i].name);
      if (output != outputs.end() && output->second.data() != nullptr)
        std::memcpy(output->second.data(), buffers[i], output->second.bytes());
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(RunOn(*worker, step,
                        {.load = load, .consume = consume, .inspect = inspect, .on_caller = true},
                        {feed->loans(), LentOutputs(*step, outputs)}));
  return indices;
}

}  // namespace sluice
