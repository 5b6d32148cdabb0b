// The `sluice` command. For `run`, `generate`, `bench` and `doctor` it starts itself again, once for each
// rank.
#include <unistd.h>

#include <array>
#include <climits>
#include <cstdio>
#include <new>
#include <string>
#include <vector>

#include "comm/control/peers.h"
#include "core/base/status.h"
#include "glog/logging.h"
#include "job/config/json_schema.h"
#include "tools/cli/arguments.h"
#include "tools/cli/commands/commands.h"
#include "tools/cli/rank.h"
#include "tools/cli/version.h"
#include "tools/launch/launcher.h"

namespace sluice {
namespace {

using Command = Arguments::Command;

// Until a run has a folder for them, only the messages of our own bugs are kept.
void StartLogging() {
  google::InitGoogleLogging("sluice");
  for (int severity = 0; severity < google::NUM_SEVERITIES; ++severity) {
    google::SetLogDestination(static_cast<google::LogSeverity>(severity), "");
  }
  FLAGS_logbufsecs = 0;
}

absl::StatusOr<std::string> OwnPath() {
  std::array<char, PATH_MAX> path{};
  const ssize_t length = readlink("/proc/self/exe", path.data(), path.size());
  if (length < 0) return Failed("cannot find this program's own file: /proc is not mounted");
  return std::string(path.data(), length);
}

absl::Status PrintLine(const std::string& text) {
  std::puts(text.c_str());
  return CheckPrinted(absl::OkStatus());
}

// Only a Slurm task needs the job file for that. If the file is wrong, all ranks hear of it once they have
// met.
int RanksAskedFor(const Arguments& arguments) {
  const bool file_decides = !arguments.ranks && IsSlurmTaskOfWholeNode() &&
                            arguments.command != Command::kDoctor && !arguments.generates;
  return file_decides ? RanksOfJob(arguments.job).value_or(1) : arguments.ranks.value_or(1);
}

PlanForm FormOfPlan(const Arguments& arguments) {
  if (arguments.html) return PlanForm::kPage;
  if (arguments.json) return PlanForm::kJson;
  return arguments.kernels ? PlanForm::kWithKernels : PlanForm::kText;
}

absl::StatusOr<int> Execute(const std::vector<std::string>& words) {
  ASSIGN_OR_RETURN(const Arguments arguments, ParseArguments(words));
  LaunchOptions launch = arguments.launch;
  switch (arguments.command) {
    case Command::kHelp:
      return Report(PrintLine(arguments.help));
    case Command::kVersion:
      return Report(PrintLine(absl::StrCat("sluice ", kVersion)));
    case Command::kSchema:
      return Report(PrintLine(JobJsonSchema()));
    case Command::kPlan:
      return Report(CheckPrinted(PlanJob(arguments.job, arguments.ranks, FormOfPlan(arguments))));
    case Command::kPreview:
      return Report(CheckPrinted(PreviewJob(arguments.job, arguments.evaluation,
                                            arguments.output.empty() ? "preview.png" : arguments.output)));
    case Command::kLaunch:
      launch.nproc_per_node = arguments.ranks.value_or(1);
      return StaysRank(launch.nproc_per_node) ? BecomeProgram(arguments)
                                              : LaunchRanks(launch, arguments.program);
    case Command::kInfer:
      return Report(CheckPrinted(InferJob(arguments.job, arguments.input, arguments.output)));
    case Command::kBench:
      if (arguments.infer) return Report(CheckPrinted(BenchInference(arguments.job, arguments.profile)));
      break;
    case Command::kGenerate:
    case Command::kRun:
    case Command::kDoctor:
      break;
  }
  const bool alone = arguments.generates && arguments.ranks.value_or(1) == 1 && launch == LaunchOptions();
  if (alone || StaysRank(RanksAskedFor(arguments))) return RunRank(arguments);
  ASSIGN_OR_RETURN(const int usual_ranks, arguments.command == Command::kDoctor
                                              ? RanksOfDoctor(arguments.doctor)
                                          : arguments.generates ? 1
                                                                : RanksOfJob(arguments.job));
  launch.nproc_per_node = arguments.ranks.value_or(usual_ranks);
  launch.usr1_stops = true;
  std::vector<std::string> command = arguments.rank_words;
  ASSIGN_OR_RETURN(const std::string program, OwnPath());
  command.insert(command.begin(), program);
  return LaunchRanks(launch, command);
}

}  // namespace
}  // namespace sluice

int main(int argc, char** argv) {
  sluice::StartLogging();
  try {
    const absl::StatusOr<int> exit_status = sluice::Execute({argv + 1, argv + argc});
    return exit_status.ok() ? *exit_status : sluice::Report(exit_status.status());
  } catch (const std::bad_alloc&) {
    return sluice::Report(sluice::Failed("out of memory"));
  }
}
