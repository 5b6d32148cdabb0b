#include "job/train/divergence.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/graph.h"
#include "core/status.h"
#include "job/checkpoint/soundness.h"

namespace sluice {
namespace {

constexpr int64_t kPatience = 10;
// f16 skips such steps unharmed, and 30 halvings take its loss scale from the first value to the least.
constexpr int64_t kScaledPatience = 40;
constexpr double kLeastLossScale = 0x1p-14;

}  // namespace

void DivergenceWatch::See(int64_t step, const Tensors& outputs) {
  if (diverged()) return;
  const bool finite = std::isfinite(outputs.at(kLoss).At(0));
  if (!outputs.contains("loss_scale")) {
    bad_steps_ = finite ? 0 : bad_steps_ + 1;
    suspect_ = finite ? 0 : step - bad_steps_ + 1;
    if (bad_steps_ == kPatience)
      symptom_ = absl::StrCat("the loss has not been finite since step ", suspect_);
    return;
  }
  // A skipped step shows in the next one's scale, until that can fall no further. From there on any step may
  // have been skipped.
  const double before = std::exchange(loss_scale_, outputs.at("loss_scale").At(0));
  const bool skipping = loss_scale_ < before || loss_scale_ <= kLeastLossScale;
  bad_steps_ = !finite || skipping ? bad_steps_ + 1 : 0;
  if (bad_steps_ < kScaledPatience) return;
  symptom_ = absl::StrCat("f16 has skipped the ", bad_steps_, " steps up to step ", step,
                          ", or run them at its least loss scale");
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
