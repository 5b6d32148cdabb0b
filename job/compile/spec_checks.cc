// Refuses the settings of a job that are wrong whatever its model does.
#include <algorithm>
#include <set>
#include <utility>

#include "core/base/status.h"
#include "job/compile/job_compiler.h"

namespace sluice {
namespace {

constexpr int kMaxThreads = 4096;

absl::Status CheckBatchAxis(const std::vector<InputSpec>& inputs) {
  for (const InputSpec& input : inputs) {
    if (input.shape.empty())
      return Invalid("the input \"", input.name, "\" is a scalar, but its axis 0 must be the batch");
    if (input.shape[0] != inputs[0].shape[0]) {
      return Invalid("the inputs \"", inputs[0].name, "\" ", ToString(inputs[0].shape), " and \"", input.name,
                     "\" ", ToString(input.shape), " must have one batch size on axis 0");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckSettings(const JobSpec& spec) {
  if (!spec.model) return Invalid("the job has no model function");
  std::set<std::string> names;
  for (const InputSpec& input : spec.inputs) {
    if (!names.insert(input.name).second) return Invalid("the input \"", input.name, "\" is declared twice");
  }
  if (spec.losses.size() > 1) {
    return Invalid(
        "Minimize is called for \"", spec.losses[0], "\" and again for \"", spec.losses[1],
        "\", but a job has one loss and one optimizer; add the losses in the model, or make two jobs");
  }
  if (!spec.trains() && (spec.training.max_gradient_norm || !spec.training.frozen.empty())) {
    return Invalid("the job clips gradients or freezes parameters, but has no loss to minimise");
  }
  if (!spec.trains() && !spec.training.groups.empty())
    return Invalid("the job has a Group, but no loss to minimise");
  if (const int threads = spec.threads.value_or(1); threads < 1 || threads > kMaxThreads) {
    return Invalid("threads is ", threads, ", but must be from 1 to ", kMaxThreads);
  }
  if (const double seconds = spec.timeout_seconds.value_or(1); !(seconds > 0)) {
    return Invalid("the timeout is ", seconds, " s, but must be above 0");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckSpec(const JobSpec& spec) {
  RETURN_IF_ERROR(CheckSettings(spec));
  return CheckBatchAxis(spec.inputs);
}

absl::Status CheckPredictorSpec(const JobSpec& spec) {
  RETURN_IF_ERROR(CheckSettings(spec));
  const std::pair<bool, std::string_view> for_programs[] = {
      {spec.trains(), "Minimize"},
      {!spec.prepared.empty(), "Prepare"},
      {spec.sync_batch_norm, "SyncBatchNorm"},
      {spec.parallel != Parallel(), "Parallelize"},
      {spec.trace, "Trace"},
      {std::ranges::any_of(spec.inputs, [](const InputSpec& input) { return input.synthetic.has_value(); }),
       "SyntheticInput"}};
  for (const auto& [used, name] : for_programs) {
    if (used) return Invalid("a predictor has no use for ", name, "; leave it out, or call Compile");
  }
  return absl::OkStatus();
}

}  // namespace sluice
