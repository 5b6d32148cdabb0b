#include "job/train/divergence.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/base/status.h"
#include "job/checkpoint/manifest.h"
#include "job/checkpoint/soundness.h"
#include "job/nn/figures.h"
#include "job/runner/runner.h"

namespace sluice {
namespace {

constexpr int64_t kPatience = 10;
// f16 skips such steps unharmed, and 30 halvings take its loss scale from the first value to the least.
constexpr int64_t kScaledPatience = 40;

}  // namespace

void DivergenceWatch::See(int64_t step, const Tensors& outputs) {
  if (diverged()) return;
  const bool finite = std::isfinite(outputs.at(kLoss).At(0));
  if (!outputs.contains(checkpoint::kUpdates)) {
    bad_steps_ = finite ? 0 : bad_steps_ + 1;
    suspect_ = finite ? 0 : step - bad_steps_ + 1;
    if (bad_steps_ == kPatience)
      symptom_ = absl::StrCat("the loss has not been finite since step ", suspect_);
    return;
  }
  const int64_t before = updates_.value_or(0);
  updates_ = outputs.at(checkpoint::kUpdates).values<int64_t>()[0];
  bad_steps_ = !finite || updates_ == before ? bad_steps_ + 1 : 0;
  if (bad_steps_ >= kScaledPatience)
    SeeSkipping(step, absl::StrCat("f16 has skipped the ", bad_steps_, " steps up to step ", step));
}

void DivergenceWatch::SeeEnd(int64_t step) {
  if (!diverged() && updates_ == 0)
    SeeSkipping(step, absl::StrCat("f16 has skipped all ", step, " steps, so nothing was trained"));
}

void DivergenceWatch::SeeSkipping(int64_t step, std::string symptom) {
  symptom_ = std::move(symptom);
  suspect_ = step;
  weights_are_spoilt_ = false;
}

void DivergenceWatch::SeeBrokenWeights(int64_t step) {
  if (diverged() && suspect_ <= step) return;
  symptom_ = absl::StrCat("the weights are not finite after step ", step);
  suspect_ = suspect_ == 0 ? step : std::min(suspect_, step);
  weights_are_spoilt_ = true;
}

bool IsSound(Program& program, const std::string& name, const Tensor& weight) {
  return !checkpoint::HasDiverged(weight, RunnerOf(program).compiler().variables().at(name).initializer);
}

absl::StatusOr<std::string> FindCause(Program& program, const TrainingJob& job, int64_t done,
                                      int64_t suspect) {
  const std::vector<std::string> entries = job.TrainingEntries();
  for (int64_t step = done + 1; step <= suspect; ++step) {
    for (const std::string& entry : entries) {
      StepRequest request = job.train().Request(step - 1);
      request.entry = entry;
      // A loss is computed before its step's update, so the update before it may be at fault.
      if (step >= suspect - 1) {
        ASSIGN_OR_RETURN(const std::optional<std::string> cause, program.FindNotFinite(request));
        if (cause) return absl::StrCat("in step ", step, ", ", *cause);
      }
      if (step < suspect || entry != entries.back()) RETURN_IF_ERROR(program.Submit(request));
    }
  }
  return absl::StrCat("step ", suspect, " was finite when it ran again");
}

}  // namespace sluice
