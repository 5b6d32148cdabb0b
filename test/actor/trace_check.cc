#include "test/actor/trace_check.h"

#include <map>
#include <utility>

#include "gtest/gtest.h"
#include "nlohmann/json.hpp"

namespace sluice::test {
namespace {

using Json = nlohmann::json;
using Thread = std::pair<int, int>;
using Track = std::map<double, TracedFiring>;  // By beginning.

Thread ThreadOf(const Json& event) { return {event.at("pid").get<int>(), event.at("tid").get<int>()}; }

std::map<Thread, Track> TracksOf(const Json& events) {
  std::map<Thread, std::string> names;
  for (const Json& event : events) {
    if (event.at("name") == "thread_name") names[ThreadOf(event)] = event.at("args").at("name");
  }
  std::map<Thread, Track> tracks;
  for (const Json& event : events) {
    if (event.at("ph") != "X") continue;
    const Thread thread = ThreadOf(event);
    const double begin = event.at("ts");
    const TracedFiring span{thread.first,
                            names.at(thread),
                            event.at("name"),
                            event.at("args").at("actor"),
                            event.at("args").at("firing"),
                            begin,
                            begin + event.at("dur").get<double>()};
    EXPECT_TRUE(tracks[thread].emplace(begin, span).second) << event;
  }
  for (const auto& [thread, track] : tracks) {
    for (double free = 0; const auto& [begin, span] : track) EXPECT_GE(begin, std::exchange(free, span.end));
  }
  return tracks;
}

TracedFiring Enclosing(const std::map<Thread, Track>& tracks, const Json& event) {
  const Track& track = tracks.at(ThreadOf(event));
  const double time = event.at("ts");
  const auto after = track.lower_bound(time);
  if (after != track.begin() && time < std::prev(after)->second.end) return std::prev(after)->second;
  ADD_FAILURE() << "no span encloses " << event;
  return {};
}

}  // namespace

std::vector<TracedArrow> CheckedArrows(const std::string& json) {
  const Json events = Json::parse(json).at("traceEvents");
  const std::map<Thread, Track> tracks = TracksOf(events);
  std::map<int64_t, Json> starts;
  std::map<int64_t, Json> ends;
  for (const Json& event : events) {
    if (event.at("ph") != "s" && event.at("ph") != "f") continue;
    EXPECT_TRUE((event.at("ph") == "s" ? starts : ends).emplace(event.at("id").get<int64_t>(), event).second)
        << event;
  }
  EXPECT_EQ(starts.size(), ends.size());
  std::vector<TracedArrow> arrows;
  arrows.reserve(starts.size());
  for (const auto& [id, start] : starts) {
    const Json& end = ends.at(id);
    EXPECT_EQ(end.at("bp"), "e") << "otherwise it binds to the next span";
    EXPECT_TRUE(end.at("cat") == start.at("cat") && end.at("name") == start.at("name")) << end;
    const auto& [from, to] = arrows.emplace_back(Enclosing(tracks, start), Enclosing(tracks, end));
    EXPECT_LT(start.at("ts").get<double>(), end.at("ts").get<double>()) << end;
    EXPECT_TRUE(from.rank == to.rank && from.firing == to.firing && from.actor < to.actor) << end;
  }
  return arrows;
}

std::set<std::string> JoinedTracks(const std::vector<TracedArrow>& arrows, int rank) {
  std::set<std::string> pairs;
  for (const auto& [from, to] : arrows) {
    if (from.rank == rank) pairs.insert(from.track + ">" + to.track);
  }
  return pairs;
}

}  // namespace sluice::test
