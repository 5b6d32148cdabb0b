// The kinds of term in a job's `loss`. Each is one file in objectives/, or shares one with its kin.
#pragma once

#include <string_view>
#include <vector>

#include "job/config/job.pb.h"
#include "job/scope.h"

namespace sluice {

struct Objective {
  struct Operands {
    const Scope& scope;
    const config::LossTerm& keys;
    Value output;
    Value target;
    int64_t class_axis = -1;
    double label_smoothing = 0;

    std::optional<int64_t> ignore() const {
      return keys.has_ignore() ? std::optional(keys.ignore()) : std::nullopt;
    }
  };
  // What its target may be.
  struct Targets {
    bool labels = false;  // Integers, one for each row of classes.
    bool dense = false;   // Like the output.
    bool binary = false;  // Labels 0 and 1: like the output, or without its one channel, which they then get.
  };

  config::LossTerm::Kind kind;
  Targets targets;
  std::vector<std::string_view> own_keys;  // Of those that not every term has.
  // Its mean, as "loss", and any of the other outputs of job/nn/figures.h.
  Outputs (*measure)(const Operands& operands) = nullptr;
};

// For a variable's initializer.
bool RegisterObjective(const Objective& objective);
const Objective& ObjectiveOf(const config::LossTerm& term);
// As job files write it.
std::string KindName(const config::LossTerm& term);
// Whether any term has classes.
bool Classifies(const config::Job& job);

}  // namespace sluice
