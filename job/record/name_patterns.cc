// What the recorder reads from the names of scopes and weights.
#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "core/base/names.h"
#include "core/base/status.h"
#include "job/record/recorder.h"

namespace sluice {
namespace {

// "teacher.*" means the scope "teacher" as well, and "teacher" all that lies below it.
bool CoversScope(const std::string& pattern, const std::string& scope) {
  return NameMatches(pattern, scope) || NameMatches(pattern, scope + ".") ||
         NameMatches(pattern + ".*", scope);
}

bool IsTarget(const std::string& pattern, const std::string& layer) {
  return NameMatches(pattern, layer) || NameMatches("*." + pattern, layer);
}

}  // namespace

std::vector<std::string> Recorder::BlocksOf(const std::string& full_name) const {
  std::vector<std::string> blocks;
  std::string scope;
  for (const std::string_view part : absl::StrSplit(full_name, '.')) {
    absl::StrAppend(&scope, scope.empty() ? "" : ".", part);
    if (blocks_.contains(scope) || (!part.empty() && std::ranges::all_of(part, absl::ascii_isdigit)))
      blocks.push_back(scope);
  }
  return blocks;
}

bool Recorder::Freezes(std::string_view name) {
  return optimizer_.Freezes(*asked_frozen_.insert(FullName(name)).first);
}

bool Recorder::IsKeptEvaluating(const std::string& scope) {
  if (evaluating_scopes_.empty()) return false;
  if (!scope.empty()) seen_scopes_.insert(scope);
  return std::ranges::any_of(evaluating_scopes_,
                             [&](const std::string& pattern) { return CoversScope(pattern, scope); });
}

bool Recorder::Trains(const std::string& outer, const std::string& module) {
  return !IsKeptEvaluating(absl::StrCat(outer, outer.empty() || module.empty() ? "" : ".", module)) &&
         training();
}

absl::Status Recorder::CheckPatternsMatch() {
  for (int64_t number = 0; const std::string& pattern : optimizer_.frozen) {
    if (std::ranges::none_of(asked_frozen_,
                             [&](const std::string& name) { return NameMatches(pattern, name); }))
      RETURN_IF_ERROR(
          WithCause({Cause::Kind::kFreezePattern, number}, CheckMatchesParameter(graph_, "freeze", pattern)));
    ++number;
  }
  for (int64_t number = 0; const std::string& pattern : optimizer_.trainable)
    RETURN_IF_ERROR(WithCause({Cause::Kind::kTrainablePattern, number++},
                              CheckMatchesParameter(graph_, "trainable", pattern)));
  return absl::OkStatus();
}

const LoraOptions* Recorder::AdapterOfLayer() {
  if (!lora_) return nullptr;
  const std::string& layer = linear_layers_.emplace_back(graph_.origin.scope);
  const auto takes = [&](const std::string& target) { return IsTarget(target, layer); };
  return lora_->rank >= 1 && std::ranges::any_of(lora_->targets, takes) ? &*lora_ : nullptr;
}

absl::Status Recorder::CheckAdapters() const {
  if (lora_->rank < 1 || !std::isfinite(lora_->alpha) || lora_->targets.empty())
    return Invalid("LoRA has the rank ", lora_->rank, ", alpha ", lora_->alpha, " and ",
                   lora_->targets.size(),
                   " targets, but needs a rank of at least 1, a finite alpha and a target");
  for (const std::string& target : lora_->targets) {
    if (std::ranges::none_of(linear_layers_,
                             [&](const std::string& layer) { return IsTarget(target, layer); }))
      return Invalid("the LoRA target \"", target,
                     "\" matches no linear layer with weights of its own; give the end of a name, as of \"",
                     linear_layers_.empty() ? "q_proj" : linear_layers_.front(),
                     "\", with * for any text, or * alone for all");
  }
  return absl::OkStatus();
}

absl::Status Recorder::CheckScopesMatch() const {
  for (int64_t number = 0; const std::string& pattern : evaluating_scopes_) {
    const auto covered = [&](const std::string& scope) { return CoversScope(pattern, scope); };
    if (!covered("") && std::ranges::none_of(seen_scopes_, covered)) {
      return WithCause({Cause::Kind::kScopePattern, number},
                       MatchesNothing("eval", pattern, "scope", {seen_scopes_.begin(), seen_scopes_.end()}));
    }
    ++number;
  }
  return absl::OkStatus();
}

}  // namespace sluice
