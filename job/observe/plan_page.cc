#include "job/observe/plan_page.h"

#include <vector>

#include "absl/strings/str_format.h"
#include "job/observe/figures.h"
#include "job/observe/html.h"

namespace sluice {
namespace {

constexpr int64_t kListedLines = 1000;
constexpr size_t kMostOpenGraphs = 4;

// The policy is a second fence behind EscapeHtml.
constexpr std::string_view kHead = R"(<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
* { box-sizing: border-box }
body { max-width: 1500px; margin: 0 auto; padding: 20px 28px; font: 14px/1.4 system-ui, sans-serif;
       color: #1d2530; background: #fff }
h1 { margin: 0 0 12px; font-size: 22px; overflow-wrap: anywhere }
h2 { margin: 26px 0 2px; font-size: 17px }
p { margin: 0 0 6px; color: #5a6573 }
pre { margin: 6px 0; padding: 10px; overflow: auto; max-height: 520px; font-size: 12px; background: #f4f6f8 }
summary { margin: 6px 0; cursor: pointer; overflow-wrap: anywhere }
th, td { padding: 1px 12px 1px 0; font-size: 12px; text-align: right }
th:first-child, td:first-child { text-align: left; overflow-wrap: anywhere }
.facts { display: flex; flex-wrap: wrap; gap: 8px }
.facts div { padding: 6px 14px; border-radius: 6px; color: #5a6573; background: #f4f6f8 }
.facts b { display: block; font-size: 18px; color: #1d2530 }

.forward { --colour: #7db4ec } .backward { --colour: #f5b36b } .update { --colour: #86cf9f }
.both { --colour: #b9aaea } .collective { --colour: #ec7f92 } .edge { --colour: #c3cad3 }
.op0 { --colour: #2f6690 } .op1 { --colour: #3a9d93 } .op2 { --colour: #8a5a9e }
.op3 { --colour: #b08a22 } .op4 { --colour: #a8553f }
.weights { --colour: #2f6690 } .optimizer { --colour: #7db4ec }
.arena { --colour: #fdf0df } .live { --colour: #f0a04b }
.legend { display: flex; flex-wrap: wrap; gap: 0 16px; margin-top: 4px; font-size: 12px }
.legend b { width: 68px; font-weight: normal; color: #5a6573 }
.legend i { display: inline-block; width: 10px; height: 10px; margin-right: 5px; background: var(--colour) }

.scroll { overflow-x: auto; padding-bottom: 4px }
.row { display: flex; margin-bottom: 2px }
.label { position: sticky; left: 0; z-index: 1; flex: 0 0 84px; font-size: 12px; line-height: 20px;
         color: #5a6573; background: #fff }
.heading { margin: 6px 0 2px; font-size: 12px; overflow-wrap: anywhere }
.heading span { position: sticky; left: 0 }
.chart { position: relative }
.chart input { margin: 0 3px 0 0; vertical-align: -2px }
.chart label { margin-right: 12px; font-size: 12px }
[value="4"]:checked ~ .scroll .zoomed { width: 400% }
[value="16"]:checked ~ .scroll .zoomed { width: 1600% }
.ruler div { display: none }
[value="1"]:checked ~ * .at1, [value="4"]:checked ~ * .at4, [value="16"]:checked ~ * .at16 { display: block }
.ruler, .track { position: relative; flex: 1; height: 20px; overflow: hidden }
.ruler { border-bottom: 1px solid #c3cad3 }
.ruler span { position: absolute; bottom: 0; padding-left: 3px; border-left: 1px solid #c3cad3;
              font-size: 11px; white-space: nowrap; color: #5a6573 }
.track { background: #f4f6f8 }
.track div { position: absolute; height: 100%; min-width: 1px; container-type: inline-size;
             background: var(--colour) }
.track div:hover, .actor:hover { filter: brightness(1.15) }
.track [class^="op"] { color: #fff }
.track span { display: none; height: 100%; overflow: hidden; text-overflow: ellipsis; white-space: nowrap;
              font-size: 11px; line-height: 20px; text-indent: 3px; border-right: 1px solid #fff }
@container (min-width: 5px) { .track span { display: block; font-size: 0 } }
@container (min-width: 44px) { .track span { font-size: 11px } }
.scale { display: flex; flex-direction: column; justify-content: space-between; line-height: 1 }
.memory { flex: 1; width: 0; border-top: 1px dotted #c3cad3 }
.memory * { fill: var(--colour) }

.graph { width: max-content; min-width: 100% }
.canvas { position: relative; flex: 1; background: #f4f6f8 }
.canvas svg { display: block }
.slot { fill: none; stroke: #5a6573; stroke-width: 1.2; stroke-linejoin: round }
.slot.last { stroke: #b3bcc7 }
.slot:hover { stroke: #d6336c; stroke-width: 3 }
.actor { position: absolute; padding: 3px 5px; border-radius: 5px; font-size: 11px; line-height: 15px;
         background: var(--colour) }
.actor * { display: block; overflow: hidden; text-overflow: ellipsis; white-space: nowrap }
</style>
)";

std::string Facts(const DetailedPlan& plan) {
  const Strategy& layout = plan.appraisal.strategy;
  std::string html;
  const auto add = [&](std::string_view figure, std::string_view meaning) {
    absl::StrAppend(&html, "<div><b>", EscapeHtml(figure), "</b>", meaning, "</div>");
  };
  add(absl::StrCat(layout.ranks(), " × ", plan.summary.device), RanksInWords(layout, " × "));
  add(FormatMilliseconds(plan.appraisal.time.seconds), "a step, predicted");
  add(FormatBytes(plan.summary.peak_bytes), "on the largest rank");
  if (layout.micro_batches > 1) add(absl::StrCat(layout.micro_batches), "micro-batches");
  if (layout.pipeline > 1) add(absl::StrFormat("%.1f%%", 100 * plan.summary.bubble), "bubble");
  return absl::StrCat("<div class=\"facts\">", html, "</div>\n");
}

std::string Section(std::string_view heading, std::string_view note, std::string_view body) {
  return absl::StrCat("<h2>", heading, "</h2>\n<p>", note, "</p>\n", body);
}

std::string Folded(const StageView& view, std::string_view summary, std::string_view body, bool open) {
  return absl::StrCat("<details", open ? " open" : "", "><summary><b>", view.name, "</b> ", summary,
                      "</summary>\n", body, "</details>\n");
}

std::string Preformatted(std::string_view text) {
  return absl::StrCat("<pre>", EscapeHtml(text), "</pre>\n");
}

}  // namespace

std::string PlanPage(std::string_view title, const DetailedPlan& plan) {
  const Appraisal& appraisal = plan.appraisal;
  const size_t count = appraisal.stages.size();
  std::vector<StageView> stages;
  stages.reserve(count);
  std::string graphs;
  std::string listings;
  for (size_t i = 0; i < count; ++i) {
    const Appraisal::Stage& stage = appraisal.stages[i];
    const std::vector<double>& starts = appraisal.time.starts[i];
    const StageView& view = stages.emplace_back(count == 1 ? "" : absl::StrCat("stage ", i), stage, starts,
                                                ForecastStep(stage.plan, plan.rates, starts));
    graphs += Folded(view, absl::StrCat(stage.cost.tasks.size(), " actors"), ActorGraph(view),
                     /*open=*/i == 0 || count <= kMostOpenGraphs);
    listings += Folded(view, absl::StrCat("the instructions of rank ", stage.plan.rank()),
                       Preformatted(ToString(stage.plan, kListedLines)), /*open=*/false);
  }
  const std::string name = EscapeHtml(title);
  return absl::StrCat(
      kHead, "<title>", name, "</title>\n</head>\n<body>\n<h1>The plan of ", name, "</h1>\n", Facts(plan),
      Section("Predicted timeline",
              "One step by the cost model, which leaves out loading. Point at a bar for its details.",
              TimelineChart(stages, appraisal.time.seconds)),
      Section(
          "Memory over a step",
          "Each rank holds all of this from the start. Activations, gradients and workspace take turns in "
          "the arena.",
          MemoryChart(stages, appraisal.time.seconds)),
      Section("By layer",
              "For each stage's first rank, summed over the micro-batches. A kernel that serves several "
              "layers counts for the first.",
              LayerTable(stages)),
      Section(
          "Actor graph",
          "Each lane fires its actors from left to right. An arrow is a slot, from its producer to a reader.",
          graphs),
      Section("In words", "", Preformatted(plan.summary.explanation) + listings), "</body>\n</html>\n");
}

}  // namespace sluice
