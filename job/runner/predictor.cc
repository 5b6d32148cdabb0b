#include "job/predictor.h"

#include "core/base/status.h"
#include "job/checkpoint/mapped_weights.h"
#include "job/runner/runner.h"

namespace sluice {

Predictor::Predictor(std::unique_ptr<Runner> runner) : runner_(std::move(runner)) {}
Predictor::Predictor(Predictor&&) noexcept = default;
Predictor& Predictor::operator=(Predictor&&) noexcept = default;
Predictor::~Predictor() = default;

absl::StatusOr<Tensors> Predictor::Run(const Tensors& inputs) const { return Call("", inputs); }

absl::Status Predictor::Run(const Tensors& inputs, const Tensors& outputs) const {
  return Call("", inputs, outputs);
}

absl::StatusOr<Tensors> Predictor::Call(const std::string& entry, const Tensors& inputs) const {
  Tensors outputs;
  RETURN_IF_ERROR(runner_->Predict(entry, inputs, outputs, /*allocate=*/true));
  return outputs;
}

absl::Status Predictor::Call(const std::string& entry, const Tensors& inputs, const Tensors& outputs) const {
  Tensors shared = outputs;
  return runner_->Predict(entry, inputs, shared, /*allocate=*/false);
}

absl::Status Predictor::ResetState() { return runner_->ResetState(); }

absl::Status Predictor::SetWeights(const Tensors& weights) { return runner_->SetWeights(weights); }

absl::Status Predictor::LoadWeights(const std::string& path) {
  return checkpoint::WithWeightsIn(path, runner_->cluster(),
                                   [&](const Tensors& weights) { return SetWeights(weights); });
}

std::string Predictor::device() const { return runner_->device().Describe(); }

}  // namespace sluice
