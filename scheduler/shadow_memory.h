// The plan checker's model of memory: what each range holds, and who touched it when.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string_view>

#include "absl/status/status.h"
#include "core/plan.h"

namespace sluice {

// For each lane, how many of its firings are known to be over or, for one's own lane, begun.
using LaneClock = std::array<int, plan::Lane_ARRAYSIZE>;

struct Access {
  plan::Lane lane = plan::COMPUTE;
  LaneClock clock{};
  std::string_view who;  // Must outlive the memory.
};

// One firing's value of a buffer.
struct Content {
  int buffer = -1;
  int firing = -1;

  bool operator==(const Content&) const = default;
};

class ShadowMemory {
 public:
  // Both fail if an earlier access could come after this one. Read also if the range holds something else.
  absl::Status Read(int64_t begin, int64_t end, Content content, const Access& access);
  absl::Status Write(int64_t begin, int64_t end, Content content, const Access& access);

 private:
  struct Touch {
    int tick = 0;
    std::string_view who;
  };
  struct Segment {
    Content content;
    plan::Lane writer_lane = plan::COMPUTE;
    Touch write;
    std::array<Touch, plan::Lane_ARRAYSIZE> latest{};  // Read or write, for each lane.
  };
  using Segments = std::map<int64_t, Segment>;

  Segments::iterator SplitAt(int64_t address);

  Segments segments_{{0, {}}};  // By their start; each ends where the next begins.
};

}  // namespace sluice
