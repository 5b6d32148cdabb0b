// Reads a Chrome trace by the rules of the Trace Event Format.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

namespace sluice::test {

struct TracedFiring {
  int rank = 0;
  std::string track;
  std::string name;
  int actor = 0;
  int64_t firing = 0;
  double begin = 0;
  double end = 0;
};

struct TracedArrow {
  TracedFiring from;
  TracedFiring to;
};

// Fails the test unless all spans are on named tracks, where they do not overlap, and each arrow goes forward
// in time from inside one span to inside another of the same rank and step.
std::vector<TracedArrow> CheckedArrows(const std::string& json);

// Those that this rank's arrows join, as "loader>compute".
std::set<std::string> JoinedTracks(const std::vector<TracedArrow>& arrows, int rank);

}  // namespace sluice::test
