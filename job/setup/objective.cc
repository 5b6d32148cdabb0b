#include "job/setup/objective.h"

#include <map>

namespace sluice {
namespace {

std::map<config::Job::Loss, Objective>& Objectives() {
  static std::map<config::Job::Loss, Objective> objectives;
  return objectives;
}

}  // namespace

bool RegisterObjective(const Objective& objective) {
  return Objectives().emplace(objective.kind, objective).second;
}

const Objective& ObjectiveOf(const config::Job& job) { return Objectives().at(job.loss()); }

}  // namespace sluice
