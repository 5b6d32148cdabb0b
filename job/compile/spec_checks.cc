// Refuses the settings of a job that are wrong whatever its model does.
#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/match.h"
#include "core/base/names.h"
#include "core/base/status.h"
#include "job/compile/job_compiler.h"

namespace sluice {
namespace {

constexpr int kMaxThreads = 4096;

absl::Status CheckBatchAxis(const std::vector<InputSpec>& inputs) {
  const auto first = std::ranges::find_if(inputs, &InputSpec::batched);
  for (const InputSpec& input : inputs) {
    if (!input.batched) continue;
    if (input.shape.empty())
      return Invalid("the input \"", input.name,
                     "\" is a scalar, but its axis 0 must be the batch; see SharedInput");
    if (input.shape[0] != first->shape[0]) {
      return Invalid("the inputs \"", first->name, "\" ", ToString(first->shape), " and \"", input.name,
                     "\" ", ToString(input.shape), " must have one batch size on axis 0");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckFitsPredictor(const JobSpec& spec, const EntrySpec& entry) {
  const std::pair<bool, std::string_view> for_programs[] = {
      {entry.trains(), "Minimize"},
      {std::ranges::any_of(
           entry.prepared,
           [](const StepKind& kind) { return kind.mode == Mode::kTrain || kind.shapes.empty(); }),
       "Prepare, other than of shapes to evaluate"},
      {spec.sync_batch_norm, "SyncBatchNorm"},
      {spec.parallel != Parallel(), "Parallelize"},
      {spec.trace, "Trace"},
      {std::ranges::any_of(entry.inputs, [](const InputSpec& input) { return input.synthetic.has_value(); }),
       "SyntheticInput"}};
  for (const auto& [used, name] : for_programs) {
    if (used) return Invalid("a predictor has no use for ", name, "; leave it out, or call Compile");
  }
  return absl::OkStatus();
}

absl::Status CheckEntry(const JobSpec& spec, const EntrySpec& entry) {
  if (!entry.model) return Invalid("the job has no model function");
  std::set<std::string> names;
  for (const InputSpec& input : entry.inputs) {
    if (!names.insert(input.name).second) return Invalid("the input \"", input.name, "\" is declared twice");
  }
  if (entry.losses.size() > 1) {
    return Invalid("Minimize is called for \"", entry.losses[0], "\" and again for \"", entry.losses[1],
                   "\", but a step has one loss and one optimizer; add the losses in the model, or give the "
                   "second an Entry");
  }
  // Lora adds that pattern itself, and serves inference too.
  const bool chooses = std::ranges::any_of(
      entry.training.trainable, [](const std::string& pattern) { return pattern != kLoraParameters; });
  if (!entry.trains() && (entry.training.max_gradient_norm || !entry.training.frozen.empty() || chooses))
    return Invalid("the job clips gradients or freezes parameters, but has no loss to minimise");
  if (!entry.trains() && !entry.training.groups.empty())
    return Invalid("the job has a Group, but no loss to minimise");
  if (!entry.trains() &&
      (entry.training.average || entry.training.reports_norm || !entry.training.reported.empty()))
    return Invalid("the job averages weights or reports gradients, but has no loss to minimise");
  if (entry.from_average && (entry.trains() || !spec.averages() || !spec.trains()))
    return Invalid("FromAverage is for an entry without a loss, in a job that calls Average");
  if (spec.predicts) return CheckFitsPredictor(spec, entry);
  if (entry.trains() && !spec.trains())
    return Invalid("it has a loss, so the job's first model needs one too: checkpoints count its steps");
  return CheckBatchAxis(entry.inputs);
}

absl::Status CheckEntries(const JobSpec& spec) {
  RETURN_IF_ERROR(CheckEntry(spec, spec));
  std::set<std::string> taken;
  for (const EntrySpec& entry : spec.further) {
    if (entry.name.empty() || absl::StrContains(entry.name, '/') || IsReservedWord(entry.name) ||
        !taken.insert(entry.name).second) {
      return Invalid("an entry is called \"", entry.name,
                     "\", but needs a name of its own without a slash, and not average, low_bits or state");
    }
    RETURN_IF_ERROR(Annotate(absl::StrCat("the entry \"", entry.name, "\""), CheckEntry(spec, entry)));
  }
  return spec.FindKindsToPrepare().status();
}

}  // namespace

absl::Status CheckSpec(const JobSpec& spec) {
  RETURN_IF_ERROR(CheckEntries(spec));
  for (const auto& [pattern, dtype] : spec.parameter_types) {
    if (!IsFloat(dtype) || dtype == DType::kF64)
      return Invalid("the parameters \"", pattern, "\" are to be stored as ", NameOf(dtype),
                     ", but must be f32, f16 or bf16");
  }
  if (const int plans = spec.max_plans.value_or(1); plans < 1)
    return Invalid("max_plans is ", plans, ", but must be at least 1");
  if (const int threads = spec.threads.value_or(1); threads < 1 || threads > kMaxThreads) {
    return Invalid("threads is ", threads, ", but must be from 1 to ", kMaxThreads);
  }
  if (const double seconds = spec.timeout_seconds.value_or(1); !(seconds > 0)) {
    return Invalid("the timeout is ", seconds, " s, but must be above 0");
  }
  return absl::OkStatus();
}

}  // namespace sluice
