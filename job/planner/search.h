// Finds out what a layout costs by compiling it, and which layout costs least.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "job/compile/job_compiler.h"
#include "job/planner/layouts.h"
#include "scheduler/cost/report.h"

namespace sluice {

// ---- appraisal.cc

struct Appraisal {
  // The first rank of a stage, which has its largest shares.
  struct Stage {
    MemoryNeed memory;
    absl::Status fits;
    std::vector<std::string> without_tensor_cores;  // If the appraisal was thorough.
    int64_t slot_bytes = 0;                         // For the main step's inputs and outputs.
    int64_t copy_bytes = 0;                         // With which steps go on during a save, if they fit.
    PlanCost cost;
    std::string layers;  // "h.0.ln_1 to h.3.mlp"
    Plan plan;           // Of its main step, if plans were kept.
  };

  Strategy strategy;
  std::vector<Stage> stages;
  StepTime time;
  std::string listing;             // Of rank 0, if the appraisal was thorough.
  int compiled_micro_batches = 0;  // If fewer than the strategy's, the figures are extrapolated from so many.

  const Stage& largest() const;
  int64_t peak_bytes() const { return largest().memory.total(); }
  bool fits() const { return largest().fits.ok(); }
};

// Compiles all the job's plans for a rank of each stage, and checks them against each other. A thorough
// appraisal also checks them against ranks at the far ends of the other axes. A long step is
// extrapolated from shorter ones, unless its plans are kept.
absl::StatusOr<Appraisal> Appraise(const Problem& problem, const Strategy& strategy, bool thorough,
                                   bool keep_plans = false);

// ---- search.cc

struct Ranking {
  struct Entry {
    Strategy strategy;
    double seconds = 0;
    int64_t peak_bytes = 0;
    absl::Status fits;
  };

  // Those that were compiled: first all that fit, from the fastest, and then the rest, from the smallest.
  std::vector<Entry> entries;
  int64_t layouts = 0;
  bool complete =
      false;  // Whether the others are known to be worse or impossible, rather than guessed to be.
};

// Chooses the keys that are unset, which must allow a layout. The result depends on nothing but the problem.
absl::StatusOr<Ranking> Search(const Problem& problem, const Parallel& keys);

// These say by how much a search's smallest layout, or the job's own, is too large, and what would fit.
absl::Status NothingFits(const Problem& problem, const Ranking& ranking);
absl::Status DoesNotFit(const Problem& problem, const Appraisal& given);

// ---- explanation.cc

std::string FormatMilliseconds(double seconds);  // "12.5 ms"

// For `sluice plan`. `ranking` is empty unless the planner chose.
std::string Explain(const Appraisal& appraisal, const Ranking& ranking, const Rates& rates);

}  // namespace sluice
