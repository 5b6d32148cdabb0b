#pragma once

#include <memory>
#include <vector>

#include "actor/variable_store.h"
#include "job/compile/job_compiler.h"

namespace sluice {

// A compiled plan, and the steps that it is for.
struct ReadyStep {
  StepKind kind;
  Tensors bound;  // The inputs whose values decided shapes.
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<IndexRule> index_rules;
  std::vector<Range> rows;  // This rank's, of each micro-batch.
  bool tiny = false;        // Handing it to other threads would take a good part of its time.
  double model_flops = 0;
  std::shared_ptr<ResidentPlan> plan;
};

}  // namespace sluice
