// What a job's `loss` minimises and reports. Each kind is one file in objectives/.
#pragma once

#include "job/config/job.pb.h"
#include "job/scope.h"

namespace sluice {

// An objective's outputs. The loss is a mean: over `count` things, or without that over the samples.
inline constexpr char kLoss[] = "loss";
inline constexpr char kCount[] = "count";
inline constexpr char kCorrect[] = "correct";  // Of those.

struct Objective {
  config::Job::Loss kind;
  // Its targets are classes, one for each row of logits on the output's last axis. Otherwise they are floats
  // like the output.
  bool classifies = false;
  // Training needs only the loss.
  Outputs (*measure)(const config::Job& job, Value output, Value target, bool training) = nullptr;
};

// For a variable's initializer.
bool RegisterObjective(const Objective& objective);
const Objective& ObjectiveOf(const config::Job& job);

}  // namespace sluice
