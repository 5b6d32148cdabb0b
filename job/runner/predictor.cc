#include "job/predictor.h"

#include "core/backend/host_tensor.h"
#include "core/base/status.h"
#include "job/checkpoint/mapped_weights.h"
#include "job/ranks/backend.h"
#include "job/ranks/cluster_state.h"
#include "job/runner/runner.h"
#include "job/runner/step_inputs.h"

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
  const JobSpec& spec = runner_->spec();
  if (!entry.empty() || !spec.finish) return outputs;
  return spec.finish(outputs, CpuThreads(spec, RanksSharingCores(runner_->cluster())));
}

absl::Status Predictor::Call(const std::string& entry, const Tensors& inputs, const Tensors& outputs) const {
  if (!entry.empty() || !runner_->spec().finish) {
    Tensors shared = outputs;
    return runner_->Predict(entry, inputs, shared, /*allocate=*/false);
  }
  ASSIGN_OR_RETURN(const Tensors results, Call(entry, inputs));
  std::vector<Port> ports;
  for (const auto& [name, result] : results) ports.push_back({name, {result.dtype(), result.shape()}});
  for (const auto& [name, output] : outputs) RETURN_IF_ERROR(CheckOnHost(name, output));
  RETURN_IF_ERROR(CheckOutputs(ports, outputs, inputs, std::nullopt));
  for (const auto& [name, output] : outputs) {
    if (output.size() > 0) std::memcpy(output.data(), results.at(name).data(), output.bytes());
  }
  return absl::OkStatus();
}

absl::Status Predictor::ResetState() { return runner_->ResetState(); }

absl::Status Predictor::SetWeights(const Tensors& weights) { return runner_->SetWeights(weights); }

absl::Status Predictor::LoadWeights(const std::string& path) {
  return checkpoint::WithWeightsIn(path, runner_->cluster(),
                                   [&](const Tensors& weights) { return SetWeights(weights); });
}

std::string Predictor::device() const { return runner_->device().Describe(); }

}  // namespace sluice
