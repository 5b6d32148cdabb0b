#include "scheduler/check/shadow_memory.h"

namespace sluice {

std::optional<Clash> ShadowMemory::Read(int64_t begin, int64_t end, Content content, const Access& access) {
  if (begin == end) return std::nullopt;
  for (auto entry = Containing(begin); entry != segments_.end() && entry->first < end; ++entry) {
    Segment& segment = entry->second;
    if (segment.content != content || segment.write.tick > access.clock[segment.writer_lane])
      return Clash{segment.write.who, segment.content};
    segment.latest[access.lane] = {access.clock[access.lane], access.who};
  }
  return std::nullopt;
}

std::optional<Clash> ShadowMemory::Write(int64_t begin, int64_t end, Content content, const Access& access) {
  if (begin == end) return std::nullopt;
  auto first = Containing(begin);
  auto stop = first;
  for (; stop != segments_.end() && stop->first < end; ++stop) {
    for (size_t lane = 0; lane < access.clock.size(); ++lane) {
      const Touch& touch = stop->second.latest[lane];
      if (touch.tick > access.clock[lane]) return Clash{touch.who, stop->second.content};
    }
  }
  stop = segments_.try_emplace(stop, end, std::prev(stop)->second);
  if (first->first < begin) first = segments_.try_emplace(std::next(first), begin);
  segments_.erase(std::next(first), stop);
  Segment& segment = first->second = {content, access.lane, {access.clock[access.lane], access.who}};
  segment.latest[access.lane] = segment.write;
  return std::nullopt;
}

}  // namespace sluice
