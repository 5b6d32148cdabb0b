#include "job/runner/runner.h"

#include <algorithm>
#include <bit>
#include <ranges>
#include <set>

#include "core/backend/host_tensor.h"
#include "core/base/status.h"
#include "job/io/mapped_pages.h"
#include "job/ranks/cluster_state.h"
#include "job/runner/agreement.h"
#include "job/runner/step_inputs.h"
#include "job/runner/weights.h"
#include "scheduler/cost/report.h"

namespace sluice {
namespace {

// The hand-offs between lanes take some 30 microseconds, which a longer step does not notice.
constexpr double kTinyStepSeconds = 1e-3;

// What NCCL is expected to take once a layout is chosen: buffers for each mesh axis that has several ranks.
int64_t BytesForCommunicators(const Device& device, int ranks) {
  constexpr int64_t kBytesForEach = int64_t{512} << 20;
  constexpr int kMostAxes = 3;  // As most layouts have.
  const int axes = std::min(static_cast<int>(std::bit_width(static_cast<unsigned>(ranks))) - 1, kMostAxes);
  return device.gpu() ? axes * kBytesForEach : 0;
}

absl::StatusOr<Decision> DecideLayout(const JobSpec& spec, const Device& device, const Cluster& cluster) {
  if (spec.predicts) return Decision{{.tensor = cluster.size()}, device.target().properties().rates};
  const int64_t expected_bytes = device.AvailableBytes() - BytesForCommunicators(device, cluster.size());
  return Decide(spec, device.target(), cluster, std::max<int64_t>(expected_bytes, 0));
}

bool HasValues(const Tensors& given, const Tensors& bound) {
  return std::ranges::all_of(bound, [&](const auto& entry) {
    const Tensor& tensor = given.at(entry.first);
    return (tensor.size() == 0 || !tensor.gpu()) && SameValues(entry.second, tensor);
  });
}

}  // namespace

Runner::Runner(JobSpec spec, Cluster cluster, Backend backend, Decision decision,
               std::shared_ptr<VariableStore> store)
    : spec_(std::move(spec)),
      cluster_(std::move(cluster)),
      backend_(std::move(backend)),
      available_bytes_(device().AvailableBytes()),
      decision_(std::move(decision)),
      store_(std::move(store)),
      saver_(cluster_, device(), spec_.timeout()),
      compiler_(spec_, device().target(), decision_.rates, decision_.strategy, cluster_.rank()) {}

// The thread that frees the device's memory may not have used the device before.
Runner::~Runner() { device().AttachThread().IgnoreError(); }

absl::StatusOr<std::unique_ptr<Runner>> Runner::Create(const JobSpec& spec, const Cluster& cluster) {
  const absl::Status checked = CheckSpec(spec);
  if (checked.ok()) StateOf(cluster).peers->SetTimeout(spec.timeout());
  RETURN_IF_ERROR(cluster.Agree(checked));
  absl::StatusOr<Backend> backend = OpenBackend(spec, cluster);
  absl::StatusOr<std::shared_ptr<VariableStore>> store =
      backend.ok() ? VariableStore::Create(*backend->device) : backend.status();
  RETURN_IF_ERROR(cluster.Agree(store.status()));
  ASSIGN_OR_RETURN(Decision decision, DecideLayout(spec, *backend->device, cluster));
  std::unique_ptr<Runner> runner(
      new Runner(spec, cluster, *std::move(backend), std::move(decision), *std::move(store)));
  RETURN_IF_ERROR(runner->PrepareDeclared());
  return runner;
}

absl::Status Runner::PrepareDeclared() {
  const std::vector<StepKind> kinds = KindsToPrepare(spec_);
  if (kinds.empty()) return absl::OkStatus();
  Example example;
  const absl::Status status = Prepare(kinds, example);
  // A predictor's first call may bring the values that decide its shapes.
  const bool can_wait =
      spec_.predicts && spec_.further.empty() && spec_.prepared.empty() && !example.bound.empty();
  return can_wait ? absl::OkStatus() : status;
}

absl::StatusOr<Runner::Step> Runner::Find(StepKind kind, const Tensors* inputs) {
  const auto complete = [&]() -> absl::StatusOr<StepKind> {
    ASSIGN_OR_RETURN(const EntrySpec* entry, spec_.FindEntry(kind.entry));
    if (inputs != nullptr) RETURN_IF_ERROR(CheckDeclared(entry->inputs, *inputs, device().gpu()));
    return spec_.Complete(std::move(kind));
  };
  const absl::StatusOr<StepKind> wanted = complete();
  Step step = wanted.ok() ? Cached(*wanted, inputs) : nullptr;
  // Ranks learn of a withdrawal at different calls, so none may talk until it knows.
  if (!spec_.predicts && step == nullptr) RETURN_IF_ERROR(executor().Settle());
  // For the same reason a program's loader checks the steps that have a plan.
  if (cluster_.size() > 1 && (spec_.predicts || (spec_.varies() && step == nullptr))) {
    const absl::Status same = CheckSameKind(cluster_, wanted, step != nullptr);
    if (!same.ok() && !spec_.predicts) cluster_.Fail(same);  // Another rank may have begun its step.
    RETURN_IF_ERROR(same);
  }
  RETURN_IF_ERROR(wanted.status());
  if (step != nullptr) return step;
  const std::lock_guard lock(compiling_);
  if (step = Cached(*wanted, inputs); step != nullptr) return step;
  Example example{.tensors = inputs};
  RETURN_IF_ERROR(Prepare({*wanted}, example));
  return Cached(*wanted, inputs);
}

Runner::Step Runner::Cached(const StepKind& kind, const Tensors* inputs) {
  const std::lock_guard lock(lists_);
  const auto found = std::ranges::find_if(steps_, [&](const Step& step) {
    return step->kind == kind && (inputs == nullptr || HasValues(*inputs, step->bound));
  });
  if (found == steps_.end()) return nullptr;
  steps_.splice(steps_.begin(), steps_, found);
  return steps_.front();
}

absl::Status Runner::Prepare(const std::vector<StepKind>& kinds, Example& example) {
  JobCompiler compiler = compiler_;
  if (spec_.max_plans) compiler.ForgetPlans();
  std::optional<JobCompiler> uninitialized;
  std::vector<CompiledStep> compiled;
  Initialization initialization;
  const auto compile = [&]() -> absl::Status {
    for (const StepKind& kind : kinds) {
      ASSIGN_OR_RETURN(compiled.emplace_back(), compiler.CompileStep(kind, &example));
    }
    uninitialized = compiler;
    ASSIGN_OR_RETURN(initialization, compiler.CompileInitialization());
    RETURN_IF_ERROR(compiler.CheckMemory(available_bytes_));
    return UseEarlyWeights(compiler, initialization);
  };
  RETURN_IF_ERROR(cluster_.Agree(compile()));
  RETURN_IF_ERROR(CheckRanksMatch(cluster_, spec_, device().target(), decision_.strategy, kinds, compiled));
  const auto connect = [&]() -> absl::Status {
    RETURN_IF_ERROR(Connect());
    return compiler.CheckMemory(available_bytes_);
  };
  if (!pools_workers() && sole_ == nullptr) RETURN_IF_ERROR(cluster_.Agree(connect()));

  // Even if the rest fails, the store may have these variables in these layouts.
  compiler_ = *std::move(uninitialized);
  const auto load = [&]() -> absl::Status {
    std::vector<Step> added;
    for (size_t i = 0; i < kinds.size(); ++i) {
      // Loading a plan may wait for other ranks.
      const absl::StatusOr<Step> step = Admit(kinds[i], std::move(compiled[i]), example);
      RETURN_IF_ERROR(cluster_.Agree(step.status()));
      if (sole_ != nullptr) RETURN_IF_ERROR(cluster_.Agree(Load(*sole_, *step)));
      added.push_back(*step);
    }
    RETURN_IF_ERROR(cluster_.Agree(Initialize(std::move(initialization))));
    Remember(added);
    compiler_ = std::move(compiler);
    early_weights_.reset();
    if (sole_ == nullptr) return absl::OkStatus();
    // Last, since each plan that is added may move the memory of all.
    // The ranks agree about each, so in one order.
    std::set<int> plans;
    for (const int plan : std::views::values(sole_->plans)) plans.insert(plan);
    for (const int plan : plans) RETURN_IF_ERROR(Capture(executor(), plan));
    return absl::OkStatus();
  };
  const absl::Status loaded = cluster_.Agree(load());
  // The ranks would no longer hold the same plans, so there is no going on after this.
  if (!loaded.ok() && sole_ != nullptr && (compiled_any_ || spec_.predicts)) cluster_.Fail(loaded);
  compiled_any_ |= loaded.ok();
  return loaded;
}

absl::Status Runner::UseEarlyWeights(const JobCompiler& compiler, Initialization& initialization) const {
  if (!early_weights_) return absl::OkStatus();
  ASSIGN_OR_RETURN(Tensors weights, MatchWeights(compiler.WeightTypes(), *early_weights_));
  for (const auto& [name, part] : compiler.OwnParts(std::move(weights)))
    initialization.values[name] = part.Cast(compiler.variables().at(name).type.dtype);
  return absl::OkStatus();
}

absl::StatusOr<Runner::Step> Runner::Admit(const StepKind& kind, CompiledStep compiled,
                                           const Example& example) {
  auto step =
      std::make_shared<ReadyStep>(ReadyStep{.kind = kind,
                                            .inputs = std::move(compiled.inputs),
                                            .outputs = std::move(compiled.outputs),
                                            .index_rules = std::move(compiled.index_rules),
                                            .rows = RowsOf(decision_.strategy, cluster_.rank(), kind.batch)});
  for (const std::string& name : example.bound) step->bound[name] = example.tensors->at(name).Clone();
  step->model_flops = compiled.model_flops;
  // A GPU's steps are not waited for, and a trace is to show the lanes.
  step->tiny = cluster_.size() == 1 && !device().gpu() && !spec_.trace &&
               EstimateCost(compiled.plan, decision_.rates).kernel_seconds < kTinyStepSeconds;
  ASSIGN_OR_RETURN(step->plan, store_->Admit(std::move(compiled.plan)));
  return step;
}

void Runner::Remember(const std::vector<Step>& steps) {
  const std::lock_guard lock(lists_);
  steps_.insert(steps_.begin(), steps.begin(), steps.end());
  if (!spec_.max_plans || std::ssize(steps_) <= *spec_.max_plans) return;
  steps_.resize(*spec_.max_plans);
  for (const std::unique_ptr<Worker>& idle : idle_) DropEvicted(*idle);
  if (sole_ != nullptr) DropEvicted(*sole_);
}

absl::Status Runner::Initialize(Initialization initialization) {
  if (initialization.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Lease worker, TakeWorker());
  const auto exclusive = running_.Own();
  Executor& executor = *worker->executor;
  if (!initialization.plan.variables().empty())
    RETURN_IF_ERROR(RunOnce(executor, std::move(initialization.plan), {}));
  for (const auto& [name, part] : initialization.values) RETURN_IF_ERROR(store_->Write(name, part));
  return absl::OkStatus();
}

absl::Status Runner::SetWeights(const Tensors& weights, Coverage coverage, WeightSet set) {
  const std::scoped_lock lock(calling_, compiling_);
  if (!compiled_any_) {
    for (const auto& [name, tensor] : weights) RETURN_IF_ERROR(CheckOnHost(name, tensor));
    early_weights_.emplace();
    for (const auto& [name, tensor] : weights) {
      early_weights_->emplace(name, tensor.Clone());
      ReleaseMappedPages();
    }
    return absl::OkStatus();
  }
  if (sole_ != nullptr) RETURN_IF_ERROR(executor().Settle());
  const auto exclusive = running_.Own();
  return ReplaceWeights(*store_, compiler_, weights, coverage, set);
}

absl::Status Runner::ResetState() {
  const std::scoped_lock lock(calling_, compiling_);
  if (sole_ != nullptr) RETURN_IF_ERROR(executor().Settle());
  JobCompiler compiler = compiler_;
  if (!compiler.ForgetState()) return absl::OkStatus();
  ASSIGN_OR_RETURN(Initialization initialization, compiler.CompileInitialization());
  return Initialize(std::move(initialization));
}

std::vector<int64_t> Runner::KnownBatches(const EntrySpec& entry, Mode mode) const {
  std::vector<int64_t> batches{entry.batch()};
  for (const Step& step : steps_) {
    if (step->kind.mode == mode && step->kind.entry == entry.name) batches.push_back(step->kind.batch);
  }
  return batches;
}

}  // namespace sluice
