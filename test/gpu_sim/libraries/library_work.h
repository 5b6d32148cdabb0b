// What the simulated cuDNN and cuBLASLt do with each kernel that they launch.
#pragma once

#include "test/gpu_sim/libraries/runtime.h"

namespace sluice::gpu_sim {

struct Algorithm {
  int64_t place = 0;  // Among the heuristics' results.
  bool tensor_cores = false;
  bool epilogue = false;
};

// Made up, for the back end to tune by. Of like algorithms the third is the fastest, and the first the
// slowest. A kernel with an epilogue beats any without, since the elementwise kernel that it saves takes no
// time here.
inline int64_t MicrosecondsOf(const Algorithm& algorithm) {
  constexpr int64_t kTimes[] = {19, 15, 10, 17, 12};
  return kTimes[algorithm.place % std::ssize(kTimes)] * (algorithm.tensor_cores ? 1 : 4) *
         (algorithm.epilogue ? 1 : 2);
}

inline void SubmitLibraryWork(Machine& machine, cudaStream_t stream, Work work, const Algorithm& algorithm) {
  Counts& counts = machine.counts();
  counts.tensor_core_products += algorithm.tensor_cores ? 1 : 0;
  counts.epilogues += algorithm.epilogue ? 1 : 0;
  // Outside an op this is a trial run, whose results are seldom read.
  const bool trial = OpScope::Current() == nullptr;
  if (trial) {
    ++counts.trials;
    work.trial_microseconds = MicrosecondsOf(algorithm);
  } else {
    counts.library_microseconds += MicrosecondsOf(algorithm);
  }
  if ((trial && !machine.options().computes_trials) || !machine.options().arithmetic) work.compute = nullptr;
  if (trial && machine.options().watch_trial) {
    std::vector<std::string_view> inputs;
    for (const Access& access : work.accesses) {
      if (!access.writes) inputs.emplace_back(static_cast<const char*>(access.address), access.bytes);
    }
    work.compute = std::bind_front(machine.options().watch_trial, inputs);
  }
  machine.Submit(TimelineOf(stream), std::move(work));
}

}  // namespace sluice::gpu_sim
