// The command line of `sluice`.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tools/cli/commands/commands.h"
#include "tools/launch/launcher.h"

namespace sluice {

struct Arguments {
  enum class Command : uint8_t {
    kHelp,
    kVersion,
    kRun,
    kInfer,
    kGenerate,
    kBench,
    kPlan,
    kPreview,
    kLaunch,
    kDoctor,
    kSchema
  };

  Command command = Command::kHelp;
  std::string help;  // The text that was asked for.
  JobOptions job;
  RunOptions run;
  DoctorOptions doctor;
  GenerateOptions generation;
  bool generates = false;  // bench --generate, or that command.
  bool data_only = false;
  bool profile = false;
  bool infer = false;  // bench --infer
  std::string input;
  std::string output;
  bool json = false;
  bool html = false;
  bool kernels = false;
  bool evaluation = false;   // preview --eval
  std::optional<int> ranks;  // --nproc-per-node, or plan's --ranks.
  LaunchOptions launch;      // Apart from that.
  std::vector<std::string> program;
  std::vector<std::string> rank_words;  // The command line without the launcher's flags.
};

// `words` come after the program's name.
absl::StatusOr<Arguments> ParseArguments(const std::vector<std::string>& words);

}  // namespace sluice
