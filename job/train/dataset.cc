#include "job/train/dataset.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/status.h"
#include "job/nn/losses.h"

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
  Dataset dataset(file, mode);
  RETURN_IF_ERROR(dataset.OpenSource(model));
  dataset.batches_ = {.samples = dataset.synthetic() ? data.batch() : dataset.inputs_.column->samples(),
                      .batch = data.batch(),
                      .drop_last = train && data.drop_last()};
  if (train && data.shuffle()) dataset.batches_.shuffle_seed = file.job.seed();
  RETURN_IF_ERROR(dataset.FitTo(model));
  return dataset;
}

const config::Source& Dataset::source() const {
  return mode_ == Mode::kTrain ? file_->job.data().train() : file_->job.data().eval();
}

std::string Dataset::KeyOf(std::string_view name) const {
  return absl::StrCat(mode_ == Mode::kTrain ? "data.train." : "data.eval.", name);
}

absl::StatusOr<int64_t> Dataset::SequenceLength(const JobModel& model) const {
  if (IsFloat(model.input_type())) {
    return file_->places.Blame(KeyOf("tokens"), Invalid(model.key(), " takes ", NameOf(model.input_type()),
                                                        " inputs, not token ids"));
  }
  const config::Source::Tokens& tokens = source().tokens();
  if (tokens.has_length()) return tokens.length();
  if (const std::optional<Shape> usual = model.UsualSample()) return usual->front();
  return file_->places.Blame(KeyOf("tokens"),
                             Invalid("missing key \"length\": the model takes sequences of any length"));
}

absl::Status Dataset::OpenSource(const JobModel& model) {
  const config::Source& source = this->source();
  if (source.has_synthetic()) {
    const auto& given = source.synthetic().shape();
    const std::optional<Shape> shape =
        given.empty() ? model.UsualSample() : Shape(given.begin(), given.end());
    const std::string key = KeyOf("synthetic.shape");
    if (!shape) return Invalid(file_->places.Of(key), ": missing key \"", key, "\"");
    inputs_.sample_shape = *shape;
    return absl::OkStatus();
  }
  const auto open = [&](Part& part, const char* name, const std::string& path, auto opener) -> absl::Status {
    part = {KeyOf(name), path};
    ASSIGN_OR_RETURN(part.column, file_->places.Blame(part.key, opener(path)));
    part.sample_shape = part.column->sample_shape();
    return absl::OkStatus();
  };
  if (source.has_idx()) {
    RETURN_IF_ERROR(open(inputs_, "idx.images", source.idx().images(), OpenIdxImages));
    RETURN_IF_ERROR(open(targets_, "idx.labels", source.idx().labels(), OpenIdxLabels));
  } else if (source.has_tokens()) {
    ASSIGN_OR_RETURN(const int64_t length, SequenceLength(model));
    std::optional<int64_t> width;
    if (source.tokens().format() != config::Source::Tokens::AUTO) width = source.tokens().format();
    for (Part* part : {&inputs_, &targets_}) {
      RETURN_IF_ERROR(open(*part, "tokens.path", source.tokens().path(), [&](const std::string& path) {
        return OpenTokenColumn(path, width, length, /*targets=*/part == &targets_);
      }));
    }
  } else {
    for (const auto& [part, name] : {std::pair(&inputs_, kInput), std::pair(&targets_, kTarget)}) {
      RETURN_IF_ERROR(open(*part, "tensors.path", source.tensors().path(),
                           [&](const std::string& path) { return OpenTensorColumn(path, name); }));
    }
  }
  return CheckColumns();
}

absl::Status Dataset::CheckColumns() const {
  const Column& inputs = *inputs_.column;
  const Column& targets = *targets_.column;
  if (ElementCount(inputs.shape()) == 0) {
    return Blame(inputs_, Invalid("there is no data: the inputs have the shape ", ToString(inputs.shape())));
  }
  if (inputs.samples() != targets.samples()) {
    return Blame(targets_,
                 Invalid("there are ", targets.samples(), " targets for ", inputs.samples(), " inputs"));
  }
  return absl::OkStatus();
}

absl::Status Dataset::FindClasses() {
  const config::Job& job = file_->job;
  const auto refuse = [&](const char* key, const auto&... parts) {
    return file_->places.Blame(key, Invalid(parts...));
  };
  if (job.has_class_axis() && !classifies()) return refuse("class_axis", "mse has no classes");
  if (job.has_class_axis() && job.class_axis() == 0) return refuse("class_axis", "must be 1 or -1, not 0");
  if (!classifies() || outputs_.size() == 1) return absl::OkStatus();
  if (outputs_.empty())
    return refuse("loss", "cross_entropy needs classes, but the model gives one number for each sample");
  if (job.model().has_gpt2()) {
    if (job.class_axis() == 1) return refuse("class_axis", "GPT-2 has its classes on axis -1, not 1");
    return absl::OkStatus();
  }
  const bool first_fits = targets_.sample_shape == Shape(outputs_.begin() + 1, outputs_.end());
  const bool last_fits = targets_.sample_shape == Shape(outputs_.begin(), outputs_.end() - 1);
  if (first_fits && last_fits && !job.has_class_axis() && !source().has_tokens()) {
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
  if (!synthetic() && IsFloat(inputs_.column->dtype()) && !IsFloat(input_type_)) {
    return Blame(inputs_, Invalid("the inputs are ", NameOf(inputs_.column->dtype()),
                                  ", but the model takes ", NameOf(input_type_)));
  }
  ASSIGN_OR_RETURN(const JobModel::Sample sample,
                   model.Probe(InputShape(std::min(batches_.batch, batches_.samples))));
  outputs_ = sample.output;
  vocabulary_ = sample.vocabulary;
  RETURN_IF_ERROR(FindClasses());
  const Shape wanted(outputs_.begin(), outputs_.end() - (classifies() ? 1 : 0));
  if (synthetic()) targets_.sample_shape = wanted;
  if (synthetic()) return absl::OkStatus();
  const Column& targets = *targets_.column;
  const Shape whole = WithRows(targets.samples(), wanted);
  if (classifies() && (IsFloat(targets.dtype()) || targets.shape() != whole)) {
    return Blame(targets_,
                 Invalid("cross_entropy needs one whole-number label for each ",
                         wanted.empty() ? "sample" : "row of classes, " + ToString(whole),
                         ", but the targets are ", NameOf(targets.dtype()), ToString(targets.shape())));
  }
  if (targets.shape() == whole) return absl::OkStatus();
  return Blame(targets_, Invalid("mse needs targets shaped like the model's outputs, ", ToString(whole),
                                 ", but they are ", ToString(targets.shape())));
}

absl::Status Dataset::Load() {
  if (synthetic()) return absl::OkStatus();
  for (const Part* part : {&inputs_, &targets_}) {
    RETURN_IF_ERROR(file_->places.Blame(part->key, part->column->Load()));
  }
  if (source().has_tokens()) {
    RETURN_IF_ERROR(file_->places.Blame(inputs_.key, inputs_.column->CheckTokens(vocabulary())));
    if (!classifies()) return absl::OkStatus();
    return file_->places.Blame(targets_.key, targets_.column->CheckTokens(classes()));
  }
  if (file_->job.model().has_gpt2())
    RETURN_IF_ERROR(Blame(inputs_, inputs_.column->CheckTokens(vocabulary())));
  if (!classifies()) return absl::OkStatus();
  return Blame(targets_, CheckLabels(*targets_.column, classes(), kIgnoredTarget));
}

Shape Dataset::InputShape(int64_t rows) const { return WithRows(rows, inputs_.sample_shape); }

Shape Dataset::TargetShape(int64_t rows) const { return WithRows(rows, targets_.sample_shape); }

DType Dataset::target_type() const { return classifies() ? DType::kI64 : DType::kF32; }

Tensors Dataset::NewRows(int64_t rows) const {
  return {{kInput, Tensor(input_type_, InputShape(rows))},
          {kTarget, Tensor(target_type(), TargetShape(rows))}};
}

absl::Status Dataset::Read(int64_t step, int64_t first_row, const Tensors& rows) const {
  if (synthetic()) return absl::OkStatus();
  const std::vector<int64_t> samples = batches_.Samples(step, first_row, rows.at(kInput).shape()[0]);
  RETURN_IF_ERROR(file_->places.Blame(inputs_.key, inputs_.column->Read(samples, rows.at(kInput))));
  return file_->places.Blame(targets_.key, targets_.column->Read(samples, rows.at(kTarget)));
}

StepRequest Dataset::Request(int64_t step) const {
  const auto load = [this, step](int64_t first_row, const Tensors& rows) {
    return Read(step, first_row, rows);
  };
  return {.mode = mode_, .batch = batches_.Size(step), .load = load};
}

absl::Status Dataset::Blame(const Part& part, const absl::Status& status) const {
  return file_->places.Blame(part.key, Annotate(part.path, status));
}

bool Dataset::classifies() const { return file_->job.loss() == config::Job::CROSS_ENTROPY; }

}  // namespace sluice
