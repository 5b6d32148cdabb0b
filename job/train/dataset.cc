#include "job/train/dataset.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/backend/tensor_type.h"
#include "core/base/status.h"
#include "job/record/recorder.h"

namespace sluice {

Dataset::Dataset(Contents contents, Mode mode, const Batches& batches, bool gpu, std::optional<Mixer> mixer)
    : contents_(std::move(contents)), mode_(mode), batches_(batches), gpu_(gpu), mixer_(std::move(mixer)) {
  // Bytes could not be mixed without rounding.
  if (photos() != nullptr && columns().contains(kInput))
    pixels_.emplace(photos()->recipe(), /*as_bytes=*/gpu && !mixer_);
}

absl::Status Dataset::Load(StockSource::Needs needs) {
  if (synthetic()) return absl::OkStatus();
  needs.uses = contents_.uses;
  needs.batch = batches_.batch;
  needs.gpu = gpu_;
  return contents_.source->Load(needs);
}

int64_t Dataset::tokens_per_sample() const {
  for (const auto& [name, use] : contents_.uses) {
    if (use.vocabulary && !columns().at(name).shape.empty()) return ElementCount(columns().at(name).shape);
  }
  return 0;
}

std::vector<InputSpec> Dataset::Inputs(int64_t rows) const {
  std::map<std::string, TensorType> types;
  if (pixels_) types = pixels_->Types(rows);
  if (mixer_) types.merge(Mixer::Types(rows));
  for (const auto& [name, type] : columns()) types.try_emplace(name, type.dtype, WithRows(rows, type.shape));
  std::vector<InputSpec> inputs;
  for (const auto& [name, type] : types) {
    InputSpec& input = inputs.emplace_back(name, type.shape, type.dtype);
    if (!synthetic()) continue;
    const auto ids = static_cast<double>(use(name).vocabulary.value_or(use(name).classes.value_or(1)));
    input.synthetic = IsFloat(type.dtype) ? Initializer::Normal(0, 1) : Initializer::Uniform(0, ids);
  }
  return inputs;
}

Tensors Dataset::NewRows(int64_t rows) const {
  Tensors tensors;
  for (const InputSpec& input : Inputs(rows)) tensors.emplace(input.name, Tensor(input.dtype, input.shape));
  return tensors;
}

Model Dataset::Feeding(Model model) const {
  if (!model) return model;
  return [model = std::move(model), pixels = pixels_, mixer = mixer_](const Scope& scope,
                                                                      const sluice::Inputs& inputs) {
    Recorder& recorder = Recorder::At(scope);
    if (pixels) recorder.Substitute(kInput, pixels->Images(scope, inputs));
    if (mixer && recorder.differentiates()) recorder.Substitute(mixer->target, mixer->Probabilities(inputs));
    return model(scope, inputs);
  };
}

absl::Status Dataset::ReadUnmixed(int64_t step, int64_t first_row, const Tensors& rows) const {
  if (synthetic() || rows.empty()) return absl::OkStatus();
  const std::vector<int64_t> samples = batches_.Samples(step, first_row, rows.begin()->second.shape()[0]);
  const int64_t epoch = step / std::max<int64_t>(batches_.per_epoch(), 1);
  if (!mixer_) return source()->Read(samples, epoch, rows);
  Tensors own = rows;
  for (const auto& [name, type] : Mixer::Types(0)) own.erase(name);
  return source()->Read(samples, epoch, own);
}

absl::Status Dataset::Read(int64_t step, int64_t first_row, const Tensors& rows) const {
  if (!mixer_ || mode_ != Mode::kTrain || rows.empty()) return ReadUnmixed(step, first_row, rows);
  return mixer_->Read(*source(), {step, batches_.Size(step), first_row, pixels_.has_value()}, rows,
                      [&](int64_t first, const Tensors& wider) { return ReadUnmixed(step, first, wider); });
}

absl::StatusOr<Tensors> Dataset::FirstRows(int64_t rows) const {
  Dataset on_host = *this;
  // A short training set may have no whole batch.
  on_host.batches_.drop_last = false;
  if (pixels_) on_host.pixels_.emplace(photos()->recipe(), /*as_bytes=*/false);
  Tensors read = on_host.NewRows(std::min(rows, on_host.batches_.Size(0)));
  RETURN_IF_ERROR(on_host.Read(0, 0, read));
  if (!pixels_) return read;
  const Tensor planes(DType::kF32, WithRows(read[kInput].shape()[0], columns().at(kInput).shape));
  Relayout({DType::kF32, planes.shape(), Layout::ChannelsLast(4)}, read[kInput].data(), Layout(),
           planes.data());
  read[kInput] = planes;
  return read;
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

}  // namespace sluice
