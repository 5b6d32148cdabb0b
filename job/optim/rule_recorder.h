// What is behind Optimizer and Update.
#pragma once

#include <optional>

#include "job/optimizer.h"
#include "scheduler/options.h"

namespace sluice {

class RuleRecorder {
 public:
  // The optimizer as the compiler takes it, with no patterns yet.
  static ParameterGroup GroupOf(const Optimizer& optimizer, const std::optional<Schedule>& schedule);
};

}  // namespace sluice
