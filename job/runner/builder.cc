#include "job/builder.h"

#include "core/base/status.h"
#include "job/optim/rule_recorder.h"
#include "job/planner/detailed_plan.h"
#include "job/record/job_spec.h"
#include "job/runner/runner.h"

namespace sluice {
namespace {

EntrySpec& LastEntry(JobSpec& spec) { return spec.further.empty() ? spec : spec.further.back(); }

}  // namespace

JobBuilder::JobBuilder(Model model) : spec_(std::make_unique<JobSpec>()) { spec_->model = std::move(model); }
JobBuilder::JobBuilder(const JobBuilder& other) : spec_(std::make_unique<JobSpec>(*other.spec_)) {}
JobBuilder::~JobBuilder() = default;

JobBuilder& JobBuilder::operator=(const JobBuilder& other) {
  if (this != &other) *spec_ = *other.spec_;
  return *this;
}

JobBuilder& JobBuilder::Entry(const std::string& name, Model model) {
  spec_->further.push_back({.name = name,
                            .model = std::move(model),
                            .training = {.state_prefix = absl::StrCat(kOptimizerPrefix, name, "/")}});
  return *this;
}

JobBuilder& JobBuilder::SharedInput(const std::string& name, const Shape& shape, DType dtype) {
  LastEntry(*spec_).inputs.push_back({.name = name, .shape = shape, .dtype = dtype, .batched = false});
  return *this;
}

JobBuilder& JobBuilder::Input(const std::string& name, const Shape& shape, DType dtype) {
  LastEntry(*spec_).inputs.push_back({name, shape, dtype});
  return *this;
}

JobBuilder& JobBuilder::SyntheticInput(const std::string& name, const Shape& shape, DType dtype,
                                       const Initializer& values) {
  LastEntry(*spec_).inputs.push_back({name, shape, dtype, values});
  return *this;
}

JobBuilder& JobBuilder::Prepare(Mode mode, int64_t batch) {
  EntrySpec& entry = LastEntry(*spec_);
  entry.prepared.push_back({mode, batch, entry.name});
  return *this;
}

JobBuilder& JobBuilder::Prepare(Mode mode, const Shapes& shapes) {
  EntrySpec& entry = LastEntry(*spec_);
  entry.prepared.push_back({mode, kAnySize, entry.name, shapes});
  return *this;
}

JobBuilder& JobBuilder::Minimize(const std::string& loss, const Optimizer& optimizer,
                                 const Schedule& schedule) {
  LastEntry(*spec_).losses.push_back(loss);
  LastEntry(*spec_).training.loss = loss;
  LastEntry(*spec_).training.rest = RuleRecorder::GroupOf(optimizer, schedule);
  return *this;
}

JobBuilder& JobBuilder::Group(const std::vector<std::string>& patterns, const Optimizer& optimizer,
                              const std::optional<Schedule>& schedule) {
  LastEntry(*spec_).training.groups.emplace_back(RuleRecorder::GroupOf(optimizer, schedule)).patterns =
      patterns;
  return *this;
}

JobBuilder& JobBuilder::ClipGradients(double max_norm) {
  LastEntry(*spec_).training.max_gradient_norm = max_norm;
  return *this;
}

JobBuilder& JobBuilder::Freeze(const std::string& pattern) {
  LastEntry(*spec_).training.frozen.push_back(pattern);
  return *this;
}

JobBuilder& JobBuilder::Trainable(const std::string& pattern) {
  LastEntry(*spec_).training.trainable.push_back(pattern);
  return *this;
}

JobBuilder& JobBuilder::ReportGradientNorm() {
  LastEntry(*spec_).training.reports_norm = true;
  return *this;
}

JobBuilder& JobBuilder::ReportGradients(const std::string& pattern) {
  LastEntry(*spec_).training.reported.push_back(pattern);
  return *this;
}

JobBuilder& JobBuilder::Average(double decay) {
  LastEntry(*spec_).training.average = decay;
  return *this;
}

JobBuilder& JobBuilder::FromAverage() {
  LastEntry(*spec_).from_average = true;
  return *this;
}

JobBuilder& JobBuilder::Evaluating(const std::string& pattern) {
  spec_->evaluating_scopes.push_back(pattern);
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

JobBuilder& JobBuilder::Lora(const LoraOptions& options) {
  spec_->lora = options;
  return Trainable(kLoraParameters);
}

JobBuilder& JobBuilder::StoreParameters(const std::string& pattern, DType dtype) {
  spec_->parameter_types.emplace_back(pattern, dtype);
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
  ASSIGN_OR_RETURN(auto runner, Runner::Create(*spec_, cluster));
  return Program(std::move(runner));
}

absl::StatusOr<Predictor> JobBuilder::CompilePredictor(const PredictorOptions& options,
                                                       const Cluster& cluster) const {
  JobSpec spec = *spec_;
  spec.predicts = true;
  spec.max_plans = options.max_plans;
  ASSIGN_OR_RETURN(auto runner, Runner::Create(spec, cluster));
  return Predictor(std::move(runner));
}

absl::StatusOr<PlanSummary> JobBuilder::Plan(int ranks) const {
  ASSIGN_OR_RETURN(DetailedPlan plan, PlanInDetail(*spec_, ranks, /*keep_plans=*/false));
  return std::move(plan.summary);
}

}  // namespace sluice
