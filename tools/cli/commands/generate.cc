// `sluice generate`, and `sluice bench --generate`.
#include <cstdio>
#include <numeric>

#include "absl/strings/str_format.h"
#include "core/base/plural.h"
#include "core/base/status.h"
#include "job/generate/open.h"
#include "job/train/report.h"
#include "job/train/timing.h"
#include "nlohmann/json.hpp"
#include "tools/cli/commands/commands.h"

namespace sluice {

absl::Status GenerateText(const JobOptions& job, const GenerateOptions& options, const Cluster& cluster) {
  ASSIGN_OR_RETURN(Generator generator, OpenGenerator(job, cluster));
  const bool streams = options.prompts.size() == 1;
  const auto print = [&](size_t /*prompt*/, std::string_view text) {
    if (cluster.rank() == 0 && streams) Print(text);
  };
  std::vector<std::vector<ChatMessage>> chats;
  for (const std::string& prompt : options.prompts) {
    std::vector<ChatMessage>& chat = chats.emplace_back();
    if (options.system) chat.push_back({"system", *options.system});
    chat.push_back({"user", prompt});
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> texts,
                   options.chat ? generator.Answer(chats, options.sampling, print)
                                : generator.Generate(options.prompts, options.sampling, print));
  for (const std::string& text : texts) {
    if (cluster.rank() == 0) Print((streams ? "" : nlohmann::json(text).dump()) + "\n");
  }
  return absl::OkStatus();
}

absl::Status BenchGeneration(const JobOptions& job, const GenerateOptions& options, const Cluster& cluster) {
  Sampling sampling = options.sampling;
  sampling.stops = false;
  constexpr int kFewestTokens = 2;  // That any vocabulary has.
  Generator::Ids prompt(options.prompt_tokens);
  for (size_t i = 0; i < prompt.size(); ++i) prompt[i] = static_cast<int32_t>(i % kFewestTokens);
  Stopwatch clock;
  ASSIGN_OR_RETURN(Generator generator, OpenGenerator(job, cluster));
  // The first round compiles and loads.
  std::vector<double> rounds[2];
  for (std::vector<double>& laps : rounds) {
    const auto lap = [&](size_t /*prompt*/, int32_t /*id*/) { laps.push_back(clock.LapMilliseconds()); };
    RETURN_IF_ERROR(generator.Continue({prompt}, sampling, lap).status());
  }
  if (cluster.rank() != 0) return absl::OkStatus();
  const std::vector<double>& laps = rounds[1];
  if (laps.size() < 2) return Invalid("only 1 token follows the prompt, but timing needs 2");
  const double later_ms = std::accumulate(laps.begin() + 1, laps.end(), 0.0);
  Print(absl::StrCat("timed a prompt of ", Plural(options.prompt_tokens, "token"), ", and ", laps.size(),
                     " after it\n"));
  Print(JsonLine()
            .Add("step_ms", later_ms / static_cast<double>(laps.size() - 1))
            .Add("prompt_tokens_per_s", 1e3 * options.prompt_tokens / laps[0])
            .Add("tokens_per_s", 1e3 * static_cast<double>(laps.size() - 1) / later_ms)
            .Add("first_token_ms", rounds[0][0])
            .Add("peak_rss_mb", PeakResidentMegabytes())
            .Finish());
  return absl::OkStatus();
}

}  // namespace sluice
