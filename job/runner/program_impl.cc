#include "job/runner/program_impl.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/status.h"
#include "job/ranks/cluster_state.h"
#include "job/runner/weights.h"
#include "kernels/cuda/switches.h"
#include "scheduler/check/conversation.h"

namespace sluice {
namespace {

std::string Describe(const Strategy& strategy, Precision precision) {
  constexpr std::string_view kPrecisions[] = {"f32", "tf32", "bf16", "f16"};
  return absl::StrCat("the layout data ", strategy.data, ", tensor ", strategy.tensor, ", pipeline ",
                      strategy.pipeline, ", ", strategy.micro_batches, " micro-batches, ZeRO ",
                      static_cast<int>(strategy.shard), strategy.recompute ? ", recomputing" : "",
                      "\nthe precision ", kPrecisions[static_cast<size_t>(precision)]);
}

bool IsCuda(const Device& device) { return device.target().properties().name == "cuda"; }

double TimeoutOf(const JobSpec& spec) {
  return spec.timeout_seconds.value_or(Executor::Options().timeout_seconds);
}

// What NCCL is expected to take once a layout is chosen: buffers for each mesh axis that has several ranks.
int64_t BytesForCommunicators(const Device& device, int ranks) {
  constexpr int64_t kBytesForEach = int64_t{512} << 20;
  constexpr int kMostAxes = 3;  // Data, tensor and pipeline.
  const int axes = std::min(static_cast<int>(std::bit_width(static_cast<unsigned>(ranks))) - 1, kMostAxes);
  return IsCuda(device) ? axes * kBytesForEach : 0;
}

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

Program::Impl::Impl(JobSpec spec, Cluster cluster, Backend backend, Decision decision)
    : spec_(std::move(spec)),
      cluster_(std::move(cluster)),
      backend_(std::move(backend)),
      available_bytes_(backend_.device->AvailableBytes()),
      decision_(std::move(decision)),
      compiler_(spec_, backend_.device->target(), decision_.rates, decision_.strategy, cluster_.rank()),
      saver_(cluster_, *backend_.device, TimeoutOf(spec_)) {}

absl::StatusOr<std::unique_ptr<Program::Impl>> Program::Impl::Create(const JobSpec& spec,
                                                                     const Cluster& cluster) {
  const absl::Status checked = CheckSpec(spec);
  if (checked.ok()) StateOf(cluster).peers->SetTimeout(TimeoutOf(spec));
  RETURN_IF_ERROR(cluster.Agree(checked));
  absl::StatusOr<Backend> backend = OpenBackend(spec, cluster);
  RETURN_IF_ERROR(cluster.Agree(backend.ok() ? backend->device->AttachThread() : backend.status()));
  const Device& device = *backend->device;
  const int64_t expected_bytes =
      std::max<int64_t>(device.AvailableBytes() - BytesForCommunicators(device, cluster.size()), 0);
  ASSIGN_OR_RETURN(Decision decision, Decide(spec, device.target(), cluster, expected_bytes));
  std::unique_ptr<Impl> impl(new Impl(spec, cluster, *std::move(backend), std::move(decision)));
  RETURN_IF_ERROR(impl->Prepare(KindsToPrepare(spec)));
  return impl;
}

absl::StatusOr<const Program::Impl::Prepared*> Program::Impl::Find(StepKind kind) {
  if (!prepared_.contains(kind)) RETURN_IF_ERROR(Prepare({kind}));
  return &prepared_.at(kind);
}

absl::Status Program::Impl::Prepare(const std::vector<StepKind>& kinds) {
  JobCompiler compiler = compiler_;
  std::vector<CompiledStep> steps;
  Initialization initialization;
  const auto compile = [&]() -> absl::Status {
    for (const StepKind kind : kinds) {
      ASSIGN_OR_RETURN(steps.emplace_back(), compiler.CompileStep(kind));
    }
    ASSIGN_OR_RETURN(initialization, compiler.CompileInitialization());
    return compiler.CheckMemory(available_bytes_);
  };
  RETURN_IF_ERROR(cluster_.Agree(compile()));
  RETURN_IF_ERROR(CheckRanksMatch(kinds, steps));
  const auto connect = [&]() -> absl::Status {
    RETURN_IF_ERROR(StartExecutor());
    // Only now is it known what the communicator takes.
    available_bytes_ = device().AvailableBytes();
    return compiler.CheckMemory(available_bytes_);
  };
  RETURN_IF_ERROR(cluster_.Agree(executor_ == nullptr ? connect() : executor_->Wait()));

  const auto load = [&]() -> absl::Status {
    std::map<StepKind, Prepared> added;
    for (size_t i = 0; i < kinds.size(); ++i) {
      const absl::StatusOr<int> plan = executor_->Add(std::move(steps[i].plan));
      // Adding the next one may wait for other ranks.
      RETURN_IF_ERROR(cluster_.Agree(plan.status()));
      added[kinds[i]] = {*plan, std::move(steps[i].inputs), std::move(steps[i].outputs),
                         std::move(steps[i].index_rules)};
    }
    RETURN_IF_ERROR(Initialize(*executor_, std::move(initialization)));
    prepared_.merge(added);
    // Last, since each plan that is added may move the memory of all.
    for (const auto& [kind, prepared] : prepared_) RETURN_IF_ERROR(executor_->Capture(prepared.plan));
    compiler_ = std::move(compiler);
    return absl::OkStatus();
  };
  // The ranks would no longer hold the same plans, so there is no going on after this.
  const absl::Status loaded = cluster_.Agree(load());
  if (!loaded.ok() && !prepared_.empty()) cluster_.Fail(loaded);
  return loaded;
}

absl::Status Program::Impl::CheckRanksMatch(const std::vector<StepKind>& kinds,
                                            const std::vector<CompiledStep>& steps) const {
  std::vector<std::string> facts{absl::StrCat("the device ", device().target().properties().name),
                                 IsCuda(device()) ? cuda::DescribeSwitches() : "",
                                 absl::StrCat("the seed ", spec_.seed),
                                 Describe(decision_.strategy, spec_.precision),
                                 spec_.deterministic ? "deterministic: true" : "deterministic: false",
                                 absl::StrCat(kinds.size(), " plans")};
  for (size_t i = 0; i < kinds.size(); ++i) {
    facts.push_back(absl::StrCat(kinds[i].mode == Mode::kTrain ? "a training" : "an evaluation", " batch of ",
                                 kinds[i].batch));
    facts.push_back(absl::StrCat("a model and optimizer with the hash ", absl::Hex(steps[i].graph_hash)));
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> all,
                   StateOf(cluster_).peers->AllGather(absl::StrJoin(facts, "\n")));
  const std::vector<std::string_view> first = absl::StrSplit(all[0], '\n');
  for (size_t rank = 1; rank < all.size(); ++rank) {
    const std::vector<std::string_view> other = absl::StrSplit(all[rank], '\n');
    const auto [a, b] = std::ranges::mismatch(first, other);
    if (a == first.end() || b == other.end()) continue;
    return Invalid("all ranks must run one job, but rank 0 has ", *a, " and rank ", rank, " has ", *b);
  }
  for (const CompiledStep& step : steps) {
    ASSIGN_OR_RETURN(const std::vector<std::string> digests,
                     StateOf(cluster_).peers->AllGather(DigestOf(ConversationOf(step.plan))));
    RETURN_IF_ERROR(CheckDigests(digests));
  }
  return absl::OkStatus();
}

absl::Status Program::Impl::StartExecutor() {
  Peers& peers = *StateOf(cluster_).peers;
  if (peers.size() > 1) {
    if (spec_.deterministic && IsCuda(device())) RETURN_IF_ERROR(PinNcclAlgorithm(cluster_));
    ASSIGN_OR_RETURN(communicator_, backend_.create_communicator(peers, device()));
    const Strategy& strategy = decision_.strategy;
    RETURN_IF_ERROR(communicator_->Connect(Mesh::Of(1, strategy.pipeline, strategy.data, strategy.tensor)));
  }
  const Executor::Options options{.timeout_seconds = TimeoutOf(spec_), .trace = spec_.trace};
  ASSIGN_OR_RETURN(executor_, Executor::Create(device(), peers, communicator_.get(), options));
  return absl::OkStatus();
}

std::vector<int64_t> Program::Impl::KnownBatches(Mode mode) const {
  std::vector<int64_t> batches{spec_.batch()};
  for (const auto& [kind, prepared] : prepared_) {
    if (kind.mode == mode) batches.push_back(kind.batch);
  }
  return batches;
}

}  // namespace sluice
