#include "job/builder.h"

#include "core/base/status.h"
#include "job/optim/rule_recorder.h"
#include "job/planner/detailed_plan.h"
#include "job/record/job_spec.h"
#include "job/runner/program_impl.h"

namespace sluice {

JobBuilder::JobBuilder(Model model) : spec_(std::make_unique<JobSpec>()) { spec_->model = std::move(model); }
JobBuilder::JobBuilder(const JobBuilder& other) : spec_(std::make_unique<JobSpec>(*other.spec_)) {}
JobBuilder::~JobBuilder() = default;

JobBuilder& JobBuilder::operator=(const JobBuilder& other) {
  if (this != &other) *spec_ = *other.spec_;
  return *this;
}

JobBuilder& JobBuilder::Input(const std::string& name, const Shape& shape, DType dtype) {
  spec_->inputs.push_back({name, shape, dtype});
  return *this;
}

JobBuilder& JobBuilder::SyntheticInput(const std::string& name, const Shape& shape, DType dtype,
                                       const Initializer& values) {
  spec_->inputs.push_back({name, shape, dtype, values});
  return *this;
}

JobBuilder& JobBuilder::Prepare(Mode mode, int64_t batch) {
  spec_->prepared.push_back({mode, batch});
  return *this;
}

JobBuilder& JobBuilder::Minimize(const std::string& loss, const Optimizer& optimizer,
                                 const Schedule& schedule) {
  spec_->losses.push_back(loss);
  spec_->training.loss = loss;
  spec_->training.rest = RuleRecorder::GroupOf(optimizer, schedule);
  return *this;
}

JobBuilder& JobBuilder::Group(const std::vector<std::string>& patterns, const Optimizer& optimizer,
                              const std::optional<Schedule>& schedule) {
  spec_->training.groups.emplace_back(RuleRecorder::GroupOf(optimizer, schedule)).patterns = patterns;
  return *this;
}

JobBuilder& JobBuilder::ClipGradients(double max_norm) {
  spec_->training.max_gradient_norm = max_norm;
  return *this;
}

JobBuilder& JobBuilder::Freeze(const std::string& pattern) {
  spec_->training.frozen.push_back(pattern);
  return *this;
}

JobBuilder& JobBuilder::SyncBatchNorm(bool enabled) {
  spec_->sync_batch_norm = enabled;
  return *this;
}

JobBuilder& JobBuilder::Parallelize(const Parallel& parallel) {
  spec_->parallel = parallel;
  return *this;
}

JobBuilder& JobBuilder::MixedPrecision(Precision precision) {
  spec_->precision = precision;
  return *this;
}

JobBuilder& JobBuilder::Seed(uint64_t seed) {
  spec_->seed = seed;
  return *this;
}

JobBuilder& JobBuilder::Device(DeviceKind device) {
  spec_->device = device;
  return *this;
}

JobBuilder& JobBuilder::Deterministic(bool enabled) {
  spec_->deterministic = enabled;
  return *this;
}

JobBuilder& JobBuilder::Threads(int threads) {
  spec_->threads = threads;
  return *this;
}

JobBuilder& JobBuilder::MemoryLimit(int64_t bytes) {
  spec_->memory_limit = bytes;
  return *this;
}

JobBuilder& JobBuilder::Timeout(double seconds) {
  spec_->timeout_seconds = seconds;
  return *this;
}

JobBuilder& JobBuilder::Trace(bool enabled) {
  spec_->trace = enabled;
  return *this;
}

JobBuilder& JobBuilder::DisablePass(const std::string& name) {
  spec_->disabled_passes.insert(name);
  return *this;
}

JobBuilder& JobBuilder::DumpPasses(const std::string& folder) {
  spec_->dump_folder = folder;
  return *this;
}

JobBuilder& JobBuilder::Location(const std::string& location) {
  spec_->location = location;
  return *this;
}

absl::StatusOr<Program> JobBuilder::Compile(const Cluster& cluster) const {
  ASSIGN_OR_RETURN(auto impl, Program::Impl::Create(*spec_, cluster));
  return Program(std::move(impl));
}

absl::StatusOr<PlanSummary> JobBuilder::Plan(int ranks) const {
  ASSIGN_OR_RETURN(DetailedPlan plan, PlanInDetail(*spec_, ranks, /*keep_plans=*/false));
  return std::move(plan.summary);
}

}  // namespace sluice
