#include "job/train/divergence.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/base/status.h"
#include "core/graph/graph.h"
#include "job/checkpoint/manifest.h"
#include "job/checkpoint/soundness.h"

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

bool AreSound(const Tensors& weights, const JobSetup& setup) {
  Tensors suspects = weights;
  std::erase_if(suspects, [](const auto& weight) { return !checkpoint::HasDiverged(weight.second, {}); });
  if (suspects.empty()) return true;
  const Batches& batches = setup.train().batches();
  const absl::StatusOr<Graph> graph =
      setup.model().Record(setup.train().InputShape(std::min(batches.batch, batches.samples)));
  if (!graph.ok()) return false;
  for (const Variable& variable : graph->variables) {
    const auto found = suspects.find(variable.name);
    if (found != suspects.end() && !checkpoint::HasDiverged(found->second, variable.initializer))
      suspects.erase(found);
  }
  return suspects.empty();
}

absl::StatusOr<std::string> FindCause(Program& program, const Dataset& data, int64_t done, int64_t suspect) {
  for (int64_t step = done + 1; step <= suspect; ++step) {
    // A loss is computed before its step's update, so the update before it may be at fault.
    if (step >= suspect - 1) {
      ASSIGN_OR_RETURN(const std::optional<std::string> cause, program.FindNotFinite(data.Request(step - 1)));
      if (cause) return absl::StrCat("in step ", step, ", ", *cause);
    }
    if (step < suspect) RETURN_IF_ERROR(program.Submit(data.Request(step - 1)));
  }
  return absl::StrCat("step ", suspect, " was finite when it ran again");
}

}  // namespace sluice
