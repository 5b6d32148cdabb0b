#include "job/setup/objective.h"

#include <algorithm>
#include <map>

#include "job/config/schema.h"

namespace sluice {
namespace {

std::map<config::LossTerm::Kind, Objective>& Objectives() {
  static std::map<config::LossTerm::Kind, Objective> objectives;
  return objectives;
}

}  // namespace

bool RegisterObjective(const Objective& objective) {
  return Objectives().emplace(objective.kind, objective).second;
}

const Objective& ObjectiveOf(const config::LossTerm& term) { return Objectives().at(term.kind()); }

std::string KindName(const config::LossTerm& term) {
  return config::ChoicesOf(*config::LossTerm::Kind_descriptor())[term.kind()];
}

bool Classifies(const config::Job& job) {
  return std::ranges::any_of(job.loss(),
                             [](const config::LossTerm& term) { return ObjectiveOf(term).targets.labels; });
}

}  // namespace sluice
