// The plan checker's model of memory: what each range holds, and who touched it when.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>

#include "core/plan/plan.h"

namespace sluice {

// For each lane, how many of its firings are known to be over or, for one's own lane, begun.
using LaneClock = std::array<int, plan::Lane_ARRAYSIZE>;

inline constexpr int kNobody = -1;

struct Access {
  plan::Lane lane = plan::COMPUTE;
  LaneClock clock{};
  int who = kNobody;  // Any number by which the caller knows the instruction.
};

// One firing's value of a buffer.
struct Content {
  int buffer = -1;
  int firing = -1;

  bool operator==(const Content&) const = default;
};

// An earlier access that makes this one wrong: either could come first, or it left something else there.
struct Clash {
  int who = kNobody;
  Content content;  // Of the memory.
};

class ShadowMemory {
 public:
  // Each content is always read and written over the same range.
  std::optional<Clash> Read(int64_t begin, int64_t end, Content content, const Access& access);
  std::optional<Clash> Write(int64_t begin, int64_t end, Content content, const Access& access);

 private:
  struct Touch {
    int tick = 0;
    int who = kNobody;
  };
  struct Segment {
    Content content;
    plan::Lane writer_lane = plan::COMPUTE;
    Touch write;
    std::array<Touch, plan::Lane_ARRAYSIZE> latest{};  // Read or write, for each lane.
  };
  using Segments = std::map<int64_t, Segment>;

  Segments::iterator Containing(int64_t address) { return std::prev(segments_.upper_bound(address)); }

  Segments segments_{{0, {}}};  // By their start; each ends where the next begins.
};

}  // namespace sluice
