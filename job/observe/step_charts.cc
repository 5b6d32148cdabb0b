// Places are percentages of the step, so that a style rule alone can zoom.
#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <map>
#include <set>

#include "absl/strings/str_format.h"
#include "job/observe/figures.h"
#include "job/observe/html.h"

namespace sluice {
namespace {

constexpr std::array kZooms = {1, 4, 16};
constexpr int kTicksInView = 10;
constexpr size_t kColouredOps = 5;

class TimeAxis {
 public:
  TimeAxis(double seconds, size_t stages)
      : seconds_(seconds > 0 ? seconds : 1e-6),
        grain_(seconds_ / std::clamp(8000.0 / static_cast<double>(stages), 250.0, 2000.0)) {}

  double Percent(double time) const { return 100 * time / seconds_; }
  // What is shorter is drawn together with its neighbours, which bounds the page's size.
  double grain() const { return grain_; }

  // `rows` under a ruler, with buttons to zoom. `name` is unique in the page.
  std::string Chart(std::string_view name, std::string_view rows, std::string_view legend) const {
    std::string buttons;
    std::string ticks;
    for (const int zoom : kZooms) {
      absl::StrAppendFormat(&buttons,
                            "<input type=\"radio\" name=\"%1$s\" id=\"%1$s%2$d\" value=\"%2$d\"%3$s>"
                            "<label for=\"%1$s%2$d\">%2$d×</label>",
                            name, zoom, zoom == 1 ? " checked" : "");
      absl::StrAppend(&ticks, "<div class=\"at", zoom, "\">", Ticks(zoom * kTicksInView), "</div>");
    }
    return absl::StrCat("<div class=\"chart\" id=\"", name, "\">", buttons,
                        "<div class=\"scroll\"><div class=\"zoomed\">\n<div class=\"row\">"
                        "<div class=\"label\"></div><div class=\"ruler\">",
                        ticks, "</div></div>\n", rows, "</div></div>", legend, "</div>\n");
  }

 private:
  // At round times.
  std::string Ticks(int most) const {
    const double least = seconds_ / most;
    const double power = std::pow(10, std::floor(std::log10(least)));
    double spacing = 10 * power;
    for (const double factor : {5, 2, 1}) {
      if (factor * power >= least) spacing = factor * power;
    }
    std::string html;
    // The last needs room for its label.
    for (int tick = 0; tick * spacing + 0.6 * least < seconds_; ++tick) {
      absl::StrAppendFormat(&html, "<span style=\"left:%.3f%%\">%g ms</span>", Percent(tick * spacing),
                            1e3 * tick * spacing);
    }
    return html;
  }

  double seconds_;
  double grain_;
};

std::string Heading(const StageView& view, std::string_view detail) {
  const std::string text = view.stage.layers.empty()
                               ? std::string(detail)
                               : absl::StrCat("layers ", view.stage.layers, " · ", detail);
  return absl::StrCat("<div class=\"heading\"><span><b>", view.name, "</b> ", EscapeHtml(text),
                      "</span></div>\n");
}

// ---- The timeline.

struct Bar {
  double begin = 0;
  double end = 0;
  std::string_view colour;
  std::string_view label;
  std::function<std::string()> describe;

  double seconds() const { return end - begin; }
};

std::string Track(std::string_view name, std::vector<Bar> bars, const TimeAxis& axis) {
  std::erase_if(bars, [](const Bar& bar) { return bar.seconds() <= 0; });
  if (bars.empty()) return "";
  std::string html =
      absl::StrCat("<div class=\"row\"><div class=\"label\">", name, "</div><div class=\"track\">\n");
  for (auto first = bars.begin(), after = first; first != bars.end(); first = after) {
    after = std::find_if(first + 1, bars.end(),
                         [&](const Bar& bar) { return bar.end > first->begin + axis.grain(); });
    const Bar& longest = *std::ranges::max_element(first, after, {}, &Bar::seconds);
    const std::string others =
        after - first == 1 ? "" : absl::StrCat("\nand ", after - first - 1, " more, no longer");
    absl::StrAppendFormat(
        &html, "<div class=\"%s\" style=\"left:%.3f%%;width:%.3f%%\" title=\"%s\"><span>%s</span></div>\n",
        longest.colour, axis.Percent(first->begin), axis.Percent((after - 1)->end - first->begin),
        EscapeHtml(longest.describe() + others), EscapeHtml(longest.label));
  }
  return html + "</div></div>\n";
}

std::vector<Bar> ActorBars(const StageView& view, plan::Lane lane) {
  std::vector<Bar> bars;
  for (int index = 0; index < std::ssize(view.starts); ++index) {
    const plan::Actor& actor = view.stage.plan.step().actors(index);
    if (actor.lane() != lane) continue;
    bars.push_back({view.starts[index], view.starts[index] + view.stage.cost.tasks[index].seconds,
                    ColourOf(actor), actor.name(),
                    [&view, index] { return DescribeActor(view.stage, index); }});
  }
  return bars;
}

bool IsKernel(const Forecast::Run& run) { return run.instruction->kind() == plan::Instruction::KERNEL; }

// The ops that take longest have a colour each.
class OpColours {
 public:
  explicit OpColours(std::span<const StageView> stages) {
    std::map<std::string_view, double> seconds;
    for (const StageView& view : stages) {
      for (const Forecast::Run& run : view.forecast.runs) {
        if (IsKernel(run)) seconds[run.instruction->op()] += run.end - run.begin;
      }
    }
    for (const auto& [op, time] : seconds) total_ += time;
    ops_.assign(seconds.begin(), seconds.end());
    std::ranges::stable_sort(ops_, std::greater(), &Op::second);
  }

  std::string_view Of(std::string_view op) const {
    return kClasses[std::min<size_t>(std::ranges::find(ops_, op, &Op::first) - ops_.begin(), kColouredOps)];
  }

  std::string Legend() const {
    std::string html;
    for (size_t i = 0; total_ > 0 && i < std::min(ops_.size(), kColouredOps); ++i)
      html +=
          LegendKey(kClasses[i], absl::StrFormat("%s %.0f%%", ops_[i].first, 100 * ops_[i].second / total_));
    return ops_.size() > kColouredOps ? html + LegendKey(kClasses.back(), "the rest") : html;
  }

 private:
  using Op = std::pair<std::string_view, double>;
  static constexpr std::array<std::string_view, kColouredOps + 1> kClasses = {"op0", "op1", "op2",
                                                                              "op3", "op4", "edge"};

  std::vector<Op> ops_;
  double total_ = 0;
};

std::vector<Bar> KernelBars(const StageView& view, const OpColours& colours) {
  std::vector<Bar> bars;
  for (const Forecast::Run& run : view.forecast.runs) {
    if (!IsKernel(run)) continue;
    const auto describe = [&view, &run] {
      return absl::StrCat(Describe(view.stage.plan, *run.instruction), "\n",
                          FormatMilliseconds(run.end - run.begin));
    };
    bars.push_back({run.begin, run.end, colours.Of(run.instruction->op()), run.instruction->op(), describe});
  }
  return bars;
}

// ---- Memory. Heights are percentages of the largest rank's.

std::string ArenaOutline(const Forecast& forecast, const TimeAxis& axis, double floor,
                         double percent_per_byte) {
  std::string path = absl::StrFormat("M0 %.2f", floor);
  const std::vector<Forecast::Level>& levels = forecast.arena;
  for (auto first = levels.begin(), after = first; first != levels.end(); first = after) {
    after = std::find_if(first + 1, levels.end(), [&](const Forecast::Level& level) {
      return level.time > first->time + axis.grain();
    });
    // The last level within the grain may hold for long after it.
    const int64_t peak = std::ranges::max_element(first, after, {}, &Forecast::Level::bytes)->bytes;
    const auto height = [&](int64_t bytes) { return floor - percent_per_byte * static_cast<double>(bytes); };
    absl::StrAppendFormat(&path, "H%.3fV%.2f", axis.Percent(first->time), height(peak));
    if (const Forecast::Level& last = *(after - 1); last.bytes != peak)
      absl::StrAppendFormat(&path, "H%.3fV%.2f", axis.Percent(last.time), height(last.bytes));
  }
  return absl::StrFormat("%sH100V%.2fZ", path, floor);
}

struct Band {
  std::string_view colour;
  std::string_view name;
  int64_t bytes = 0;
};

// From the bottom up.
std::array<Band, 4> BandsOf(const MemoryNeed& memory) {
  return {{{"weights", "weights", memory.variables - memory.optimizer},
           {"optimizer", "optimizer state", memory.optimizer},
           {"edge", "constants", memory.constants},
           {"arena", "arena", memory.arena}}};
}

std::string MemoryRow(const StageView& view, const TimeAxis& axis, int64_t most_bytes, int pixels) {
  const double percent_per_byte = 100 / static_cast<double>(std::max<int64_t>(most_bytes, 1));
  std::string shapes;
  std::vector<std::string> parts;
  double top = 100;
  double floor = top;
  for (const Band& band : BandsOf(view.stage.memory)) {
    floor = top;
    top -= percent_per_byte * static_cast<double>(band.bytes);
    absl::StrAppendFormat(&shapes, "<rect class=\"%s\" y=\"%.2f\" width=\"100\" height=\"%.2f\"/>",
                          band.colour, top, floor - top);
    if (band.bytes > 0) parts.push_back(absl::StrCat(band.name, " ", FormatBytes(band.bytes)));
  }
  const int64_t peak = std::ranges::max(view.forecast.arena, {}, &Forecast::Level::bytes).bytes;
  return absl::StrFormat(
      "%s<div class=\"row\"><div class=\"label scale\"><span>%s</span><span>0</span></div>"
      "<svg class=\"memory\" height=\"%d\" viewBox=\"0 0 100 100\" preserveAspectRatio=\"none\">%s"
      "<path class=\"live\" d=\"%s\"/></svg></div>\n",
      Heading(view, absl::StrCat(absl::StrJoin(parts, ", "), " (at most ", FormatBytes(peak), " in use)")),
      FormatBytes(most_bytes), pixels, shapes, ArenaOutline(view.forecast, axis, floor, percent_per_byte));
}

std::string Legend(std::string_view name, std::string_view keys) {
  return absl::StrCat("<div class=\"legend\"><b>", name, "</b>", keys, "</div>");
}

}  // namespace

std::string TimelineChart(std::span<const StageView> stages, double seconds) {
  const TimeAxis axis(seconds, stages.size());
  const OpColours op_colours(stages);
  std::string rows;
  std::set<std::string_view> used;
  for (const StageView& view : stages) {
    absl::StrAppend(&rows, Heading(view, FormatMilliseconds(view.stage.cost.kernel_seconds) + " of kernels"),
                    Track("compute", ActorBars(view, plan::COMPUTE), axis),
                    Track("its kernels", KernelBars(view, op_colours), axis),
                    Track("collectives", ActorBars(view, plan::COLLECTIVES), axis));
    for (const plan::Actor& actor : view.stage.plan.step().actors()) used.insert(ColourOf(actor));
  }
  std::string keys;
  for (const std::string_view colour : {"forward", "backward", "both", "update", "collective"}) {
    if (used.contains(colour)) keys += LegendKey(colour, colour);
  }
  return axis.Chart("timeline", rows, Legend("actors", keys) + Legend("kernels", op_colours.Legend()));
}

std::string MemoryChart(std::span<const StageView> stages, double seconds) {
  const TimeAxis axis(seconds, stages.size());
  int64_t most_bytes = 0;
  for (const StageView& view : stages) most_bytes = std::max(most_bytes, view.stage.memory.total());
  std::string rows;
  for (const StageView& view : stages)
    rows += MemoryRow(view, axis, most_bytes, stages.size() == 1 ? 180 : 90);
  std::string keys;
  for (const Band& band : BandsOf({})) keys += LegendKey(band.colour, band.name);
  return axis.Chart("memory", rows, Legend("", keys + LegendKey("live", "arena in use")));
}

}  // namespace sluice
