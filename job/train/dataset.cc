#include "job/train/dataset.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "core/backend/tensor_type.h"
#include "core/base/status.h"
#include "job/setup/data_keys.h"
#include "job/setup/objective.h"

namespace sluice {
namespace {

Shape WithRows(int64_t rows, Shape sample) {
  sample.insert(sample.begin(), rows);
  return sample;
}

}  // namespace

absl::StatusOr<Dataset> Dataset::Open(const JobFile& file, const JobModel& model, Mode mode) {
  const config::Data& data = file.job.data();
  const bool train = mode == Mode::kTrain;
  // A job for inference may lack these.
  if (!data.has_train() || !data.has_batch()) {
    return Invalid(file.places.Of("data"), ": missing key \"data.", data.has_train() ? "batch" : "train",
                   "\"");
  }
  Dataset dataset(file, mode);
  RETURN_IF_ERROR(CheckDataKeys(file, mode));
  RETURN_IF_ERROR(dataset.OpenSource(model));
  dataset.batches_ = {.samples = dataset.synthetic() ? data.batch() : dataset.source_->samples(),
                      .batch = data.batch(),
                      .drop_last = train && data.drop_last()};
  if (train && data.shuffle()) dataset.batches_.shuffle_seed = file.job.seed();
  RETURN_IF_ERROR(dataset.FitTo(model));
  return dataset;
}

absl::Status Dataset::OpenSource(const JobModel& model) {
  const config::Source& keys = SourceKeys(*file_, mode_);
  if (keys.has_synthetic()) {
    const auto& given = keys.synthetic().shape();
    const std::optional<Shape> shape =
        given.empty() ? model.UsualSample() : Shape(given.begin(), given.end());
    const std::string key = SourceKey(mode_, "synthetic.shape");
    if (!shape) return Invalid(file_->places.Of(key), ": missing key \"", key, "\"");
    input_sample_ = *shape;
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(source_, SourceKindOf(keys).open(*file_, model, mode_));
  photos_ = dynamic_cast<const PhotoSource*>(source_.get());
  input_sample_ = source_->inputs().sample_shape;
  target_sample_ = source_->targets().sample_shape;
  return absl::OkStatus();
}

absl::Status Dataset::FindClasses(const JobModel& model) {
  const config::Job& job = file_->job;
  const auto refuse = [&](const char* key, const auto&... parts) {
    return file_->places.Blame(key, Invalid(parts...));
  };
  if (job.has_class_axis() && !classifies()) return refuse("class_axis", "mse has no classes");
  if (job.has_class_axis() && job.class_axis() == 0) return refuse("class_axis", "must be 1 or -1, not 0");
  if (!classifies() || outputs_.size() == 1) return absl::OkStatus();
  if (outputs_.empty())
    return refuse("loss", "cross_entropy needs classes, but the model gives one number for each sample");
  if (model.traits().language) {
    if (job.class_axis() == 1)
      return refuse("class_axis", "a language model has its classes on axis -1, not 1");
    return absl::OkStatus();
  }
  const bool first_fits = target_sample_ == Shape(outputs_.begin() + 1, outputs_.end());
  const bool last_fits = target_sample_ == Shape(outputs_.begin(), outputs_.end() - 1);
  if (first_fits && last_fits && !job.has_class_axis() && content() != SourceKind::Content::kSequences) {
    return refuse("loss", "the model gives ", ToString(outputs_),
                  " for each sample, whose first or last axis could ",
                  "be the classes; set class_axis to 1, as in PyTorch, or to -1");
  }
  classes_first_ = job.has_class_axis() ? job.class_axis() == 1 : first_fits && !last_fits;
  if (classes_first_) std::ranges::rotate(outputs_, outputs_.begin() + 1);
  return absl::OkStatus();
}

absl::Status Dataset::FitTo(const JobModel& model) {
  input_type_ = model.input_type();
  if (!synthetic() && IsFloat(source_->inputs().dtype) && !IsFloat(input_type_)) {
    return source_->Blame(source_->inputs(), Invalid("the inputs are ", NameOf(source_->inputs().dtype),
                                                     ", but the model takes ", NameOf(input_type_)));
  }
  ASSIGN_OR_RETURN(const JobModel::Sample sample,
                   model.Probe(InputShape(std::min(batches_.batch, batches_.samples))));
  outputs_ = sample.output;
  vocabulary_ = sample.vocabulary;
  RETURN_IF_ERROR(FindClasses(model));
  const Shape wanted(outputs_.begin(), outputs_.end() - (classifies() ? 1 : 0));
  if (synthetic()) target_sample_ = wanted;
  if (synthetic()) return absl::OkStatus();
  const SampleSource::Part& targets = source_->targets();
  const Shape whole = WithRows(batches_.samples, wanted);
  const Shape given = TargetShape(batches_.samples);
  if (classifies() && (IsFloat(targets.dtype) || given != whole)) {
    return source_->Blame(targets, Invalid("cross_entropy needs one whole-number label for each ",
                                           wanted.empty() ? "sample" : "row of classes, " + ToString(whole),
                                           ", but the targets are ", NameOf(targets.dtype), ToString(given)));
  }
  if (given == whole) return absl::OkStatus();
  return source_->Blame(targets, Invalid("mse needs targets shaped like the model's outputs, ",
                                         ToString(whole), ", but they are ", ToString(given)));
}

absl::Status Dataset::Load(int local_ranks) {
  if (synthetic()) return absl::OkStatus();
  SampleSource::Needs needs{.vocabulary = vocabulary(), .local_ranks = local_ranks};
  if (classifies()) needs.classes = classes();
  return source_->Load(needs);
}

Shape Dataset::InputShape(int64_t rows) const { return WithRows(rows, input_sample_); }

Shape Dataset::TargetShape(int64_t rows) const { return WithRows(rows, target_sample_); }

DType Dataset::target_type() const { return classifies() ? DType::kI64 : DType::kF32; }

std::map<std::string, TensorType> Dataset::RowTypes(int64_t rows) const {
  std::map<std::string, TensorType> types{{kInput, {input_type_, InputShape(rows)}}};
  if (photos_ != nullptr) types = photos_->pixel_input().Types(rows);
  types[kTarget] = {target_type(), TargetShape(rows)};
  return types;
}

Tensors Dataset::NewRows(int64_t rows) const {
  Tensors tensors;
  for (const auto& [name, type] : RowTypes(rows)) tensors.emplace(name, Tensor(type.dtype, type.shape));
  return tensors;
}

absl::Status Dataset::Read(int64_t step, int64_t first_row, const Tensors& rows) const {
  if (synthetic() || rows.empty()) return absl::OkStatus();
  const std::vector<int64_t> samples = batches_.Samples(step, first_row, rows.begin()->second.shape()[0]);
  return source_->Read(samples, step / batches_.per_epoch(), rows);
}

absl::StatusOr<Tensor> Dataset::FirstInputs() const {
  const Shape shape = InputShape(std::min(batches_.batch, batches_.samples));
  Tensor inputs(photos_ != nullptr ? DType::kF32 : input_type_, shape);
  const Tensor read =
      photos_ != nullptr ? Tensor(DType::kF32, {shape[0], shape[2], shape[3], shape[1]}) : inputs;
  // In order, since a short training set may have no whole batch.
  std::vector<int64_t> samples(shape[0]);
  std::iota(samples.begin(), samples.end(), 0);
  RETURN_IF_ERROR(source_->Read(samples, 0, {{kInput, read}}));
  if (photos_ == nullptr) return inputs;
  Relayout({DType::kF32, shape, Layout::ChannelsLast(shape.size())}, read.data(), Layout(), inputs.data());
  return inputs.Cast(input_type_);
}

StepRequest Dataset::Request(int64_t step) const {
  const auto load = [this, step](int64_t first_row, const Tensors& rows) {
    return Read(step, first_row, rows);
  };
  return {.mode = mode_,
          .batch = batches_.Size(step),
          .load = load,
          .only_read_inputs = true,
          .quick = !reads_files()};
}

bool Dataset::classifies() const { return ObjectiveOf(file_->job).classifies; }

}  // namespace sluice
