// What a job's keys tell a JobBuilder.
#include "core/base/status.h"
#include "job/record/job_spec.h"
#include "job/setup/model/job_model.h"

namespace sluice {
namespace {

Parallel ParallelOf(const config::Parallel& keys) {
  constexpr Shard kShards[config::Parallel::Shard_ARRAYSIZE] = {Shard::kNone, Shard::kOptimizer,
                                                                Shard::kGradients, Shard::kParameters};
  Parallel parallel{.automatic = keys.auto_()};
  if (keys.has_tensor()) parallel.tensor = keys.tensor();
  if (keys.has_pipeline()) parallel.pipeline = keys.pipeline();
  if (keys.has_micro_batches()) parallel.micro_batches = keys.micro_batches();
  if (keys.has_expert()) parallel.expert = keys.expert();
  if (keys.has_context()) parallel.context = keys.context();
  if (keys.has_interleave()) parallel.interleave = keys.interleave();
  if (keys.has_fixed_shares()) parallel.fixed_shares = keys.fixed_shares();
  if (keys.has_shard()) parallel.shard = kShards[keys.shard()];
  if (keys.has_recompute()) parallel.recompute = keys.recompute();
  if (keys.gradient_traffic() == config::Parallel::BF16) parallel.gradient_traffic = GradientTraffic::kBf16;
  return parallel;
}

}  // namespace

void JobModel::TakeIfOptional(const std::string& input) {
  const auto port = std::ranges::find(traits_.optional_inputs, input, &Family::Port::name);
  if (port == traits_.optional_inputs.end()) return;
  traits_.inputs.push_back(*port);
  traits_.optional_inputs.erase(port);
}

Model JobModel::Forward() const {
  return [model = *this](const Scope& scope, const Inputs& given) {
    std::map<std::string, Value> inputs;
    for (const Family::Port& port : model.traits().inputs) inputs[port.name] = given[port.name];
    return model.family().Forward(scope, inputs, /*logits=*/{});
  };
}

JobBuilder JobModel::Serving() const {
  if (!traits_.imported) return JobBuilder(Forward());
  JobBuilder builder = family_->onnx()->Job();
  JobSpecOf(builder).inputs.clear();
  return builder;
}

absl::StatusOr<Predictor> JobModel::CompilePredictor(const Shapes& inputs, const JobOptions& options,
                                                     const Cluster& cluster) const {
  JobBuilder builder = Serving();
  for (const Family::Port& port : traits_.inputs)
    builder.Input(port.name, port.shape ? *port.shape : inputs.at(port.name), port.dtype);
  Configure(builder, options);
  ASSIGN_OR_RETURN(Predictor predictor, builder.CompilePredictor({}, cluster));
  RETURN_IF_ERROR(LoadWeights(predictor, cluster));
  return predictor;
}

void JobModel::Configure(JobBuilder& builder, const JobOptions& options) const {
  constexpr DeviceKind kDevices[config::Job::Device_ARRAYSIZE] = {DeviceKind::kAuto, DeviceKind::kCpu,
                                                                  DeviceKind::kCuda};
  const config::Job& job = file_->job;
  builder.Location(file_->places.Of(key())).Seed(job.seed()).Device(kDevices[job.device()]);
  constexpr Precision kPrecisions[config::Job::Precision_ARRAYSIZE] = {Precision::kF32, Precision::kTf32,
                                                                       Precision::kBf16, Precision::kF16};
  builder.MixedPrecision(kPrecisions[job.precision()]).Deterministic(job.deterministic());
  if (job.parallel().has_memory_limit()) builder.MemoryLimit(job.parallel().memory_limit());
  if (job.has_threads()) builder.Threads(job.threads());
  if (job.has_timeout()) builder.Timeout(job.timeout());
  if (lora_ || (use_ == JobFile::Use::kInference && !traits_.imported))
    builder.StoreParameters("*", stored_type());
  if (lora_) builder.Lora(*lora_).StoreParameters(kLoraParameters, DType::kF32);
  if (lora_ && !traits_.head.empty() && use_ == JobFile::Use::kTraining)
    builder.Trainable(traits_.head + ".*");
  if (lora_ && !traits_.head.empty()) builder.StoreParameters(traits_.head + ".*", DType::kF32);
  for (const std::string& pass : options.disabled_passes) builder.DisablePass(pass);
  if (options.dump_folder) builder.DumpPasses(*options.dump_folder);
}

void JobModel::ConfigureTraining(JobBuilder& builder) const {
  const config::Job& job = file_->job;
  builder.Parallelize(ParallelOf(job.parallel())).SyncBatchNorm(job.parallel().sync_batch_norm());
  for (const std::string& pattern : job.model().freeze()) builder.Freeze(family_->OwnPattern(pattern));
  for (const std::string& pattern : job.model().trainable()) builder.Trainable(family_->OwnPattern(pattern));
  for (const std::string& pattern : job.model().eval()) builder.Evaluating(family_->OwnPattern(pattern));
}

// The API knows nothing of keys, but says which setting is at fault. Errors in the model have their place.
absl::Status JobModel::Locate(const absl::Status& status) const {
  using enum Cause::Kind;
  if (!absl::IsInvalidArgument(status)) return status;
  const Cause cause = CauseOf(status);
  const auto item = [&](std::string_view list) { return absl::StrCat(list, "[", cause.number, "]"); };
  const std::map<Cause::Kind, std::string> keys{
      {kFreezePattern, item("model.freeze")},
      {kTrainablePattern, item("model.trainable")},
      {kScopePattern, item("model.eval")},
      {kGroup, item("optimizer.groups")},
      {kFreeze, file_->job.model().freeze().empty() ? "model.trainable" : "model.freeze"},
      {kMemoryLimit, "parallel.memory_limit"},
      {kMicroBatches, "parallel.micro_batches"},
      {kPipeline, "parallel.pipeline"},
      {kTensor, "parallel.tensor"},
      {kExpert, "parallel.expert"},
      {kContext, "parallel.context"},
      {kInterleave, "parallel.interleave"},
      {kFixedShares, "parallel.fixed_shares"},
      {kModel, key()},
      {kLora, "model.lora"},
      {kBatch, "data.batch"},
      {kDevice, "device"}};
  const auto found = keys.find(cause.kind);
  return found == keys.end() ? status : file_->places.Blame(found->second, status);
}

}  // namespace sluice
