// Small jobs, and short runs of them.
#pragma once

#include "test/job/files/scratch.h"
#include "test/job/parallel/jobs.h"

namespace sluice::test {

using Names = std::vector<std::string>;

// Two linear layers.
Example MlpExample(int64_t width = 5, double dropout = 0, const Optimizer& optimizer = AdamW{.lr = 0.05},
                   const Schedule& schedule = ConstantSchedule{});

// "loss N" for the steps after `from`, up to `to`. Each step has other targets.
Tensors Steps(Program& program, const Example& example, int from, int to);
Program Compiled(const Example& example, const Cluster& cluster = {}, const Parallel& parallel = {});
// From the folder "saved", which must have one.
Checkpoint Restored(Program& program);

}  // namespace sluice::test
