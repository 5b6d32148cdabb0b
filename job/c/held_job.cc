#include "job/c/held_job.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/str_join.h"
#include "core/backend/host_tensor.h"
#include "core/base/hash.h"
#include "core/base/status.h"
#include "job/record/job_spec.h"
#include "job/setup/job_optimizer.h"
#include "job/setup/wiring.h"
#include "job/train/report.h"
#include "job/train/saved_model.h"

namespace sluice::c {
namespace {

constexpr char kPredictEntry[] = "predict";

int64_t WholeBatch(const Tensors& inputs, int64_t given) {
  if (given != 0 || inputs.empty() || inputs.begin()->second.shape().empty()) return given;
  return inputs.begin()->second.shape()[0];
}

absl::StatusOr<Tensors> OutputsOf(const absl::StatusOr<Results>& results) {
  return results.ok() ? results->All() : results.status();
}

std::string OneNameFor(const std::string& folder) {
  std::error_code error;
  return std::filesystem::weakly_canonical(std::filesystem::absolute(folder, error) / "", error)
             .lexically_normal() /
         "";
}

absl::Status CheckKeysApply(const JobFile& file) {
  const config::Job& job = file.job;
  const std::pair<const char*, bool> of_a_run[] = {{"data", job.has_data()},
                                                   {"epochs", job.has_epochs()},
                                                   {"eval_every", job.has_eval_every()},
                                                   {"early_stopping", job.has_early_stopping()},
                                                   {"checkpoint", job.has_checkpoint()},
                                                   {"launch", job.has_launch()}};
  for (const auto& [key, given] : of_a_run) {
    if (given)
      return file.places.Blame(
          key, Invalid("this key is for `sluice run`; here the caller brings the batches and runs the loop"));
  }
  const config::Schedule& schedule = job.optimizer().schedule();
  const bool lacks_end = (schedule.has_cosine() && !schedule.cosine().has_total_steps()) ||
                         (schedule.has_linear() && !schedule.linear().has_total_steps()) ||
                         (schedule.has_wsd() && !schedule.wsd().has_total_steps());
  if (lacks_end && !job.has_steps())
    return file.places.Blame("optimizer.schedule",
                             Invalid("it must know when to end; give `steps` or its `total_steps`"));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<HeldJob>> HeldJob::Open(const std::string& text, const Tensors& example,
                                                       const Cluster& cluster) {
  auto job = std::make_unique<HeldJob>();
  job->cluster_ = cluster;
  RETURN_IF_ERROR(cluster.Agree(job->Read(text)));
  const JobModel& model = *job->model_;
  if (!job->file_.job.has_optimizer()) {
    const absl::StatusOr<Shapes> shapes = job->ServedShapes(example);
    RETURN_IF_ERROR(cluster.Agree(shapes.status()));
    ASSIGN_OR_RETURN(job->predictor_, model.CompilePredictor(*shapes, {}, cluster));
    return job;
  }
  const absl::StatusOr<JobBuilder> builder = job->BuildTraining(example);
  RETURN_IF_ERROR(cluster.Agree(builder.status()));
  absl::StatusOr<Program> program = builder->Compile(cluster);
  RETURN_IF_ERROR(model.Locate(program.status()));
  RETURN_IF_ERROR(model.LoadWeights(job->program_.emplace(*std::move(program)), cluster));
  return job;
}

absl::Status HeldJob::Read(const std::string& text) {
  ASSIGN_OR_RETURN(file_, JobFile::Parse("job", text, JobFile::Use::kInference));
  RETURN_IF_ERROR(CheckKeysApply(file_));
  ASSIGN_OR_RETURN(model_, JobModel::Open(file_, file_.job.has_optimizer() ? JobFile::Use::kTraining
                                                                           : JobFile::Use::kInference));
  return model_->CheckWeights();
}

absl::StatusOr<Shapes> HeldJob::ServedShapes(const Tensors& example) {
  for (const auto& [name, tensor] : example) {
    model_->TakeIfOptional(name);
    RETURN_IF_ERROR(CheckKnown("input", name, model_->traits().inputs));
  }
  Shapes shapes;
  for (const Family::Port& port : model_->traits().inputs) {
    types_[port.name] = port.dtype;
    if (port.shape) continue;
    if (!example.contains(port.name))
      return Invalid("the model needs an example of its input \"", port.name, "\"");
    shapes[port.name] = example.at(port.name).shape();
  }
  return shapes;
}

absl::StatusOr<JobBuilder> HeldJob::BuildTraining(const Tensors& example) {
  const int64_t batch = WholeBatch(example, 0);
  if (batch < 1)
    return Invalid(
        "a job that trains needs an example of its inputs and targets, with the samples on axis 0");
  file_.job.mutable_data()->set_batch(static_cast<int>(batch));
  file_.job.mutable_data()->mutable_train()->mutable_tensors();
  Tensors zeros;  // The example may be on a GPU.
  for (const auto& [name, tensor] : example) zeros.emplace(name, Tensor(tensor.dtype(), tensor.shape()));
  ASSIGN_OR_RETURN(const Wiring wiring, Wiring::Of(file_, *model_, zeros));
  if (!wiring.unused.empty())
    return Invalid("neither the model nor the loss uses these tensors of the example: ",
                   absl::StrJoin(wiring.unused, ", "));

  JobBuilder builder(wiring.WithLoss(file_, *model_));
  const auto declare = [&](const std::string& column) {
    const ColumnType& type = wiring.contents.columns.at(column);
    builder.Input(column, WithRows(batch, type.shape), types_[column] = type.dtype);
  };
  for (const auto& [column, type] : wiring.contents.columns) declare(column);
  model_->Configure(builder, {});
  model_->ConfigureTraining(builder);
  RETURN_IF_ERROR(AddOptimizerOf(file_, model_->family(), file_.job.steps(), builder));

  builder.Entry(kPredictEntry,
                [&model = *model_, columns = wiring.inputs](const Scope& scope, const Inputs& given) {
                  std::map<std::string, Value> inputs;
                  for (const auto& [port, column] : columns) inputs[port] = given[column];
                  return model.family().Forward(scope, inputs, /*logits=*/{});
                });
  for (const auto& [port, column] : wiring.inputs) declare(column);
  JobSpecOf(builder).further.back().on_demand = true;
  return builder;
}

void HeldJob::Convert(Tensors& inputs) const {
  for (auto& [name, tensor] : inputs) {
    const auto wanted = types_.find(name);
    if (wanted == types_.end() || tensor.gpu()) continue;
    if (IsFloat(wanted->second) || (wanted->second == DType::kI64 && !IsFloat(tensor.dtype())))
      tensor = tensor.Cast(wanted->second);
  }
}

absl::StatusOr<Program*> HeldJob::program() {
  if (!program_) return Invalid("the job has no optimizer, so it only predicts");
  return &*program_;
}

absl::StatusOr<Tensors> HeldJob::Run(Mode mode, Tensors inputs, int64_t batch) {
  RETURN_IF_ERROR(program().status());
  Convert(inputs);
  const std::optional<int64_t> whole =
      inputs.empty() ? std::nullopt : std::optional(WholeBatch(inputs, batch));
  return OutputsOf(mode == Mode::kTrain ? program_->Step(inputs, whole) : program_->Evaluate(inputs, whole));
}

absl::StatusOr<Tensors> HeldJob::Predict(Tensors inputs, int64_t batch) {
  Convert(inputs);
  if (program_) return OutputsOf(program_->Call(kPredictEntry, inputs, WholeBatch(inputs, batch)));
  if (batch != 0) return Invalid("batch is ", batch, ", but a job that only predicts takes whole inputs");
  return predictor_->Run(inputs);
}

absl::StatusOr<Tensors> HeldJob::Weights(WeightSet set) {
  RETURN_IF_ERROR(program().status());
  if (set == WeightSet::kAverage && !file_.job.optimizer().has_ema())
    return Invalid("the job keeps no average of its weights; set optimizer.ema");
  ASSIGN_OR_RETURN(Tensors weights, program_->Weights(std::nullopt, set));
  // The caller may write to them, which must not reach the model's constants.
  Tensors all = model_->AsSaved(std::move(weights));
  for (const auto& [name, constant] : model_->AsSaved({})) all[name] = constant.Clone();
  return all;
}

absl::Status HeldJob::SetWeights(const Tensors& weights) {
  for (const auto& [name, tensor] : weights) RETURN_IF_ERROR(CheckOnHost(name, tensor));
  const Family& family = model_->family();
  ASSIGN_OR_RETURN(const Tensors own, family.FromFile(weights, family.NamingOf(weights)));
  return program_ ? program_->SetWeights(own) : predictor_->SetWeights(own);
}

Notes HeldJob::ConstantHashes() const {
  Notes hashes;
  for (const auto& [name, constant] : model_->AsSaved({})) {
    const std::string_view bytes(static_cast<const char*>(constant.data()), constant.bytes());
    hashes["buffer " + name] = absl::StrCat(absl::Hex(StableHash(bytes)));
  }
  return hashes;
}

absl::Status HeldJob::Save(const std::string& folder) {
  RETURN_IF_ERROR(program().status());
  if (!own_folders_.contains(OneNameFor(folder))) {
    const auto earlier = CheckpointWeights::Find(folder);
    RETURN_IF_ERROR(cluster_.Agree(
        earlier.ok() && earlier->has_value()
            ? Invalid(folder,
                      " has the checkpoints of another run; restore from it first, or choose another folder")
            : absl::OkStatus()));
  }
  RETURN_IF_ERROR(program_->Save(folder, {.notes = ConstantHashes()}));
  own_folders_.insert(OneNameFor(folder));
  return program_->Wait();
}

absl::StatusOr<std::optional<int64_t>> HeldJob::Restore(const std::string& folder) {
  RETURN_IF_ERROR(program().status());
  absl::Status suits;
  // Restore reports any fault in the files.
  if (const auto newest = CheckpointWeights::Find(folder); newest.ok() && newest->has_value()) {
    if (OneNameFor((*newest)->path) == OneNameFor(folder))
      suits = Invalid(folder, " is one checkpoint; give the folder that it is in");
    for (const auto& [buffer, hash] : ConstantHashes()) {
      const auto saved = (*newest)->notes.find(buffer);
      if (saved == (*newest)->notes.end() || saved->second == hash) continue;
      suits.Update(Invalid(
          "the ", buffer, " had other values in ", (*newest)->path,
          ", but is a constant of the compiled model; give the module the same ones, as by the same seed"));
    }
  }
  RETURN_IF_ERROR(cluster_.Agree(suits));
  ASSIGN_OR_RETURN(const std::optional<Checkpoint> checkpoint, program_->Restore(folder));
  own_folders_.insert(OneNameFor(folder));
  if (!checkpoint) return std::nullopt;
  for (const std::string& skipped : checkpoint->skipped) Notice("skipped " + skipped);
  return checkpoint->step;
}

absl::Status HeldJob::SaveOnnx(const std::string& path) {
  RETURN_IF_ERROR(program().status());
  if (!model_->traits().imported)
    return Invalid(model_->key(), " is built in, so it has no ONNX graph to save");
  ASSIGN_OR_RETURN(const Tensors weights, program_->Weights(0));
  return cluster_.Agree(cluster_.rank() == 0 ? model_->family().onnx()->Save(path, weights)
                                             : absl::OkStatus());
}

}  // namespace sluice::c
