// A runner's executors: one that talks to the other ranks, or one for each call that runs at once.
#include <glog/logging.h>

#include <algorithm>
#include <cstdlib>

#include "absl/strings/match.h"
#include "comm/ordered/ordered_sums.h"
#include "core/base/status.h"
#include "job/ranks/cluster_state.h"
#include "job/runner/runner.h"

namespace sluice {
namespace {

// NCCL would choose among algorithms that add in different orders, one of them inside the switch. It takes a
// choice only from the environment.
absl::Status PinNcclAlgorithm(const Cluster& cluster) {
  constexpr char kVariable[] = "NCCL_ALGO";
  constexpr char kRing[] = "Ring";
  const char* given = std::getenv(kVariable);
  // Also keeps ranks that are threads of one process from reading the environment while it changes.
  RETURN_IF_ERROR(cluster.Agree(
      given == nullptr || absl::EqualsIgnoreCase(given, kRing)
          ? absl::OkStatus()
          : Invalid(kVariable, " is \"", given, "\", but a deterministic job needs it unset or ", kRing)));
  setenv(kVariable, kRing, /*replace=*/0);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Runner::Worker>> Runner::NewWorker(const Cluster& cluster) {
  auto worker = std::make_unique<Worker>(cluster);
  const Executor::Options options{.timeout_seconds = spec_.timeout(), .trace = spec_.trace, .store = store_};
  ASSIGN_OR_RETURN(worker->executor,
                   Executor::Create(device(), *StateOf(cluster).peers, communicator_.get(), options));
  return worker;
}

absl::Status Runner::Connect() {
  if (cluster_.size() > 1) {
    if (spec_.deterministic && device().gpu()) RETURN_IF_ERROR(PinNcclAlgorithm(cluster_));
    ASSIGN_OR_RETURN(communicator_, backend_.create_communicator(*StateOf(cluster_).peers, device()));
    Strategy ranks = decision_.strategy;
    ranks.micro_batches = 1;
    // The CPU's sums are in order anyway.
    if (ranks.fixed_shares && device().gpu())
      communicator_ = WithOrderedSums(std::move(communicator_), cluster_.rank(), device());
    RETURN_IF_ERROR(communicator_->Connect(ranks.mesh()));
  }
  ASSIGN_OR_RETURN(sole_, NewWorker(cluster_));
  // Only now is it known what the communicator takes.
  available_bytes_ = device().AvailableBytes();
  return absl::OkStatus();
}

absl::StatusOr<Runner::Lease> Runner::TakeWorker() {
  if (!pools_workers()) return sole_;
  std::unique_ptr<Worker> worker;
  if (const std::lock_guard lock(lists_); !idle_.empty()) {
    worker = std::move(idle_.back());
    idle_.pop_back();
  }
  if (worker == nullptr) {
    ASSIGN_OR_RETURN(worker, NewWorker(Cluster()));
  }
  return Lease(worker.release(), [this](Worker* used) {
    std::unique_ptr<Worker> owned(used);
    if (!owned->cluster.status().ok()) return;
    const std::lock_guard lock(lists_);
    DropEvicted(*owned);
    idle_.push_back(std::move(owned));
  });
}

absl::Status Runner::Load(Worker& worker, const Step& step) {
  if (worker.plans.contains(step)) return absl::OkStatus();
  // One at a time, so that two calls cannot count on the same free memory.
  const std::lock_guard lock(loading_);
  RETURN_IF_ERROR(device().AttachThread());
  const int64_t growth =
      pools_workers() ? step->plan->plan.arena_bytes() - worker.executor->arena_bytes() : 0;
  if (const int64_t free = growth > 0 ? device().AvailableBytes() : 0; growth > free) {
    return absl::ResourceExhaustedError(absl::StrCat("the call needs ", FormatBytes(growth),
                                                     " more memory, but beside the other calls only ",
                                                     FormatBytes(free), " is free"));
  }
  ASSIGN_OR_RETURN(const int plan, worker.executor->Add(step->plan, PlansOwnSlots(spec_)));
  if (pools_workers()) RETURN_IF_ERROR(Capture(*worker.executor, plan));
  worker.plans[step] = plan;
  return absl::OkStatus();
}

// A predictor's calls do not overlap, so its copies gain nothing from lanes of their own.
absl::Status Runner::Capture(Executor& executor, int plan) const {
  if (!device().gpu()) return absl::OkStatus();
  const absl::StatusOr<bool> whole = executor.CaptureWhole(plan, /*with_copies=*/spec_.predicts);
  if (!whole.ok()) {
    LOG_FIRST_N(ERROR, 1) << "a step is launched in parts, which gives the same results more slowly: "
                          << whole.status().message();
  }
  const absl::Status own = whole.value_or(false) ? absl::OkStatus() : Failed("not captured");
  return (pools_workers() ? own : cluster_.Agree(own)).ok() ? absl::OkStatus() : executor.Capture(plan);
}

void Runner::DropEvicted(Worker& worker) const {
  std::erase_if(worker.plans, [&](const auto& entry) {
    const bool evicted = std::ranges::find(steps_, entry.first) == steps_.end();
    if (evicted) worker.executor->Remove(entry.second);
    return evicted;
  });
}

}  // namespace sluice
