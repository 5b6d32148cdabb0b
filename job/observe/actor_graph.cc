// A row for each lane. An actor stands to the right of its producers, and of those before it on its lane.
#include <algorithm>
#include <map>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "core/base/plural.h"
#include "job/observe/figures.h"
#include "job/observe/html.h"

namespace sluice {
namespace {

constexpr int kMostActors = 400;

// In pixels.
constexpr int kBoxWidth = 148;
constexpr int kBoxHeight = 52;
constexpr int kColumnWidth = 176;
constexpr int kRowHeight = 72;
constexpr int kGap = kColumnWidth - kBoxWidth;
constexpr int kInset = (kRowHeight - kBoxHeight) / 2;

struct Place {
  int column = 0;
  int row = 0;

  int x() const { return kInset + column * kColumnWidth; }
  int y() const { return kInset + row * kRowHeight; }
};

// By the scopes of its first and last instructions that have one.
std::string ScopesOf(const plan::Actor& actor) {
  std::string_view first;
  std::string_view last;
  for (const plan::Instruction& instruction : actor.instructions()) {
    const std::string_view origin = instruction.origin();
    const size_t location = origin.find(" (");
    if (location == std::string_view::npos) continue;
    last = origin.substr(0, location);
    if (first.empty()) first = last;
  }
  return first == last ? std::string(first) : absl::StrCat(first, " … ", last);
}

std::string WorkOf(const plan::Actor& actor, const PlanCost::Task& task) {
  if (actor.instructions().empty()) return "only waits";
  if (actor.lane() == plan::COLLECTIVES) return FormatMilliseconds(task.seconds);
  if (actor.lane() != plan::COMPUTE) return absl::StrCat(actor.slots(), " slots");
  const auto kernels = std::ranges::count(actor.instructions(), false, WritesNothing);
  return absl::StrCat(Plural(kernels, "kernel"), ", ", FormatMilliseconds(task.seconds));
}

std::string PeersOf(const PlanCost::Task& task) {
  std::vector<std::string> peers;
  if (!task.to.empty()) peers.push_back(absl::StrCat("to stage ", task.to[0]));
  if (!task.from.empty()) peers.push_back(absl::StrCat("from stage ", task.from[0]));
  if (task.to.size() > 1 || task.from.size() > 1) return "with several stages";
  return absl::StrJoin(peers, ", ");
}

std::string ActorBox(const StageView& view, int index, Place place) {
  const Appraisal::Stage& stage = view.stage;
  const plan::Actor& actor = stage.plan.step().actors(index);
  const PlanCost::Task& task = stage.cost.tasks[index];
  std::string detail = PeersOf(task);
  if (detail.empty() && task.seconds > 0) detail = "at " + FormatMilliseconds(view.starts[index]);
  // All three roles are too long for a box.
  const std::string name = absl::StrReplaceAll(actor.name(), {{"forward+backward", "fwd+bwd"}});
  return absl::StrFormat(
      "<div class=\"actor %s\" style=\"left:%dpx;top:%dpx;width:%dpx;height:%dpx\" title=\"%s\">"
      "<b>%s</b><span>%s</span><span>%s</span></div>\n",
      ColourOf(actor), place.x(), place.y(), kBoxWidth, kBoxHeight, EscapeHtml(DescribeActor(stage, index)),
      EscapeHtml(name), WorkOf(actor, task), detail);
}

// A long one runs between the rows, so that it crosses no box.
std::string PathOf(Place from, Place to) {
  const int left = from.x() + kBoxWidth;
  const int start = from.y() + kBoxHeight / 2;
  const int end = to.y() + kBoxHeight / 2;
  const auto bend = [](int x, int y, int to_y) {
    return absl::StrFormat("C%d %d %d %d %d %d", x + kGap / 2, y, x + kGap / 4, to_y, x + kGap - 6, to_y);
  };
  std::string path = bend(left, start, end);
  if (to.column > from.column + 1) {
    const int between = from.row < to.row ? to.y() - kInset : to.y() + kBoxHeight + kInset - 1;
    path = absl::StrCat(bend(left, start, between), "H", to.x() - kGap, bend(to.x() - kGap, between, end));
  }
  return absl::StrFormat("M%d %d%sm0 -3l6 3l-6 3v-6", left, start, path);
}

}  // namespace

std::string_view ColourOf(const plan::Actor& actor) {
  if (actor.lane() == plan::COLLECTIVES) return "collective";
  if (actor.lane() != plan::COMPUTE || actor.instructions().empty()) return "edge";
  // Updates are strewn among the other kernels, and take little of their time.
  if (actor.name().starts_with("forward+backward")) return "both";
  if (actor.name().starts_with("forward")) return "forward";
  return actor.name().starts_with("backward") ? "backward" : "update";
}

std::string DescribeActor(const Appraisal::Stage& stage, int index) {
  const plan::Actor& actor = stage.plan.step().actors(index);
  const std::string detail =
      actor.lane() == plan::COLLECTIVES ? Describe(stage.plan, actor.instructions(0)) : ScopesOf(actor);
  return absl::StrCat("actor ", index, ": ", actor.name(), "\n", WorkOf(actor, stage.cost.tasks[index]),
                      detail.empty() ? "" : "\n", detail);
}

std::string ActorGraph(const StageView& view) {
  const plan::Cycle& cycle = view.stage.plan.step();
  const int shown = std::min(cycle.actors_size(), kMostActors);
  std::map<plan::Lane, Place> next_on_lane;
  for (int index = 0; index < shown; ++index) next_on_lane[cycle.actors(index).lane()] = {};
  std::string lanes;
  for (int row = 0; auto& [lane, next] : next_on_lane) {
    next.row = row++;
    absl::StrAppendFormat(&lanes, "<div style=\"line-height:%dpx\">%s</div>", kRowHeight, NameOf(lane));
  }

  std::vector<Place> places(shown);
  std::string boxes;
  std::string arrows;
  int width = 0;
  for (int index = 0; index < shown; ++index) {
    const plan::Actor& actor = cycle.actors(index);
    Place& next = next_on_lane[actor.lane()];
    for (const int producer : actor.producers())
      next.column = std::max(next.column, places[producer].column + 1);
    places[index] = next;
    ++next.column;
    width = std::max(width, places[index].x() + kBoxWidth + kInset);
    boxes += ActorBox(view, index, places[index]);
    for (const int producer : actor.producers()) {
      // The consumer waits for many, which would hide the arrows that matter more.
      absl::StrAppendFormat(&arrows,
                            "<path class=\"slot%s\" d=\"%s\"><title>actor %d → actor %d</title></path>\n",
                            actor.lane() == plan::CONSUMER ? " last" : "",
                            PathOf(places[producer], places[index]), producer, index);
    }
  }
  const int64_t height = std::ssize(next_on_lane) * kRowHeight;
  return absl::StrCat(
      absl::StrFormat("<div class=\"scroll\"><div class=\"row graph\"><div class=\"label\">%s</div>"
                      "<div class=\"canvas\"><svg width=\"%d\" height=\"%d\">\n",
                      lanes, width, height),
      arrows, "</svg>\n", boxes, "</div></div></div>\n",
      shown == cycle.actors_size()
          ? ""
          : absl::StrCat("<p>These are the first ", shown, " of ", cycle.actors_size(), " actors.</p>\n"));
}

}  // namespace sluice
