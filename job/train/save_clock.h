// When a run saves, if its job does not say.
#pragma once

#include <algorithm>

namespace sluice {

// The time from one save to the next, for a run that has trained for so long and whose last save took so
// long. A kill then loses at most a fifth of a short run, and five minutes of a long one.
inline double SecondsBetweenSaves(double trained_seconds, double save_seconds) {
  constexpr double kLeast = 5;
  constexpr double kMost = 300;
  constexpr double kTrainingForEachSaving = 50;
  return std::clamp(std::max(trained_seconds / 4, kTrainingForEachSaving * save_seconds), kLeast, kMost);
}

}  // namespace sluice
