#include "scheduler/shadow_memory.h"

#include "core/status.h"

namespace sluice {

ShadowMemory::Segments::iterator ShadowMemory::SplitAt(int64_t address) {
  return segments_.emplace(address, std::prev(segments_.upper_bound(address))->second).first;
}

absl::Status ShadowMemory::Read(int64_t begin, int64_t end, Content content, const Access& access) {
  const auto stop = SplitAt(end);
  for (auto entry = SplitAt(begin); entry != stop; ++entry) {
    Segment& segment = entry->second;
    if (segment.content != content) {
      if (segment.write.who.empty())
        return Failed(access.who, " reads buffer ", content.buffer, " before anything writes it");
      return Failed(access.who, " reads buffer ", content.buffer, ", but its memory holds buffer ",
                    segment.content.buffer, " from ", segment.write.who);
    }
    if (segment.write.tick > access.clock[segment.writer_lane]) {
      return Failed(access.who, " reads buffer ", content.buffer, " without waiting for ", segment.write.who);
    }
    segment.latest[access.lane] = {access.clock[access.lane], access.who};
  }
  return absl::OkStatus();
}

absl::Status ShadowMemory::Write(int64_t begin, int64_t end, Content content, const Access& access) {
  if (begin == end) return absl::OkStatus();
  const auto stop = SplitAt(end);
  const auto first = SplitAt(begin);
  for (auto entry = first; entry != stop; ++entry) {
    for (size_t lane = 0; lane < access.clock.size(); ++lane) {
      const Touch& touch = entry->second.latest[lane];
      if (touch.tick > access.clock[lane])
        return Failed(access.who, " writes over memory that ", touch.who, " may still be using");
    }
  }
  segments_.erase(std::next(first), stop);
  Segment& segment = first->second = {content, access.lane, {access.clock[access.lane], access.who}};
  segment.latest[access.lane] = segment.write;
  return absl::OkStatus();
}

}  // namespace sluice
