#include "tools/cli/arguments.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "core/mesh.h"
#include "core/status.h"
#include "job/files/scalars.h"

namespace sluice {
namespace {

using Command = Arguments::Command;
using Text = const std::string&;

struct Verb {
  std::string_view name;
  Command command;
  std::string_view operands;
  std::string_view help;
};

constexpr std::array<Verb, 6> kVerbs = {{
    {"run", Command::kRun, "JOB [flags]", "Trains and evaluates"},
    {"infer", Command::kInfer, "MODEL [flags]",
     "Runs an .onnx file, or a job file's model, on tensors or photographs"},
    {"bench", Command::kBench, "JOB [flags]", "Times warm steps; the last line is JSON"},
    {"plan", Command::kPlan, "JOB [flags]", "Compiles and checks, without running"},
    {"launch", Command::kLaunch, "[flags] -- PROGRAM ARGS", "Starts your own program on every rank"},
    {"doctor", Command::kDoctor, "[flags]", "Shows devices and libraries, and tests collectives"},
}};

// The errors of these follow the flag's name.
template <typename Target, typename Value>
absl::Status Set(Target& target, const Value& value) {
  target = value;
  return absl::OkStatus();
}

absl::Status Append(std::vector<std::string>& list, Text value) {
  list.push_back(value);
  return absl::OkStatus();
}

template <typename Target>
absl::Status SetNumber(Target& target, Text text, int lowest, int highest) {
  int number = 0;
  if (absl::SimpleAtoi(text, &number) && number >= lowest && number <= highest) return Set(target, number);
  return Invalid("must be a whole number from ", lowest, " to ", highest, ", not \"", text, "\"");
}

absl::Status SetDevice(DeviceKind& target, Text text) {
  if (text != "cpu" && text != "cuda") return Invalid("must be cpu or cuda, not \"", text, "\"");
  return Set(target, text == "cpu" ? DeviceKind::kCpu : DeviceKind::kCuda);
}

struct Flag {
  std::string_view name;
  std::string_view value;  // Empty for a switch.
  std::string_view verbs;
  std::string_view help;
  absl::Status (*apply)(Arguments&, Text);
};

constexpr std::string_view kJobVerbs = "run, infer, bench, plan";
constexpr std::string_view kRankVerbs = "run, bench, launch, doctor";
constexpr int kMaxThreads = 1024;
constexpr int kMaxPort = 65535;
constexpr int kMaxCount = 1 << 24;

constexpr Flag kFlags[] = {
    {"--out", "DIR", "run", "Where the results go (default: runs/<job name>)",
     [](Arguments& a, Text value) { return Set(a.run.folder, value); }},
    {"--overwrite", "", "run", "Replaces an earlier run in DIR",
     [](Arguments& a, Text) { return Set(a.run.overwrite, true); }},
    {"--resume", "", "run", "Continues the run in DIR from its newest checkpoint",
     [](Arguments& a, Text) { return Set(a.run.resume, true); }},
    {"--trace", "", "run", "Writes trace.json, a Chrome trace of the first steps",
     [](Arguments& a, Text) { return Set(a.run.trace, true); }},
    {"--input", "FILE", "infer", "An image, a folder of images, or a safetensors file of inputs by name",
     [](Arguments& a, Text value) { return Set(a.input, value); }},
    {"--output", "FILE", "infer", "The safetensors file for the outputs; optional for images",
     [](Arguments& a, Text value) { return Set(a.output, value); }},
    {"--data-only", "", "bench", "Times the loading of batches alone",
     [](Arguments& a, Text) { return Set(a.data_only, true); }},
    {"--profile", "", "bench", "Also shows each kernel's time, and how near it is to the machine's limit",
     [](Arguments& a, Text) { return Set(a.profile, true); }},
    {"--infer", "", "bench", "Times predictions in place of training steps",
     [](Arguments& a, Text) { return Set(a.infer, true); }},
    {"--ranks", "N", "plan", "Plans for N ranks (default: the job's)",
     [](Arguments& a, Text value) { return SetNumber(a.ranks, value, 1, kMaxRanks); }},
    {"--json", "", "plan", "Prints the figures as one line of JSON",
     [](Arguments& a, Text) { return Set(a.json, true); }},
    {"--calibrate", "", "doctor", "Measures the planner's costs, and saves them for later plans and runs",
     [](Arguments& a, Text) { return Set(a.doctor.calibrate, true); }},
    {"--device", "NAME", "doctor", "cpu or cuda (default: cuda if there is a GPU)",
     [](Arguments& a, Text value) { return SetDevice(a.doctor.device, value); }},
    {"--threads", "N", "doctor", "For each CPU rank (default: its share of the cores)",
     [](Arguments& a, Text value) { return SetNumber(a.doctor.threads, value, 1, kMaxThreads); }},
    {"--set", "KEY=VALUE", kJobVerbs, "Overrides a key, as in data.batch=32; repeatable",
     [](Arguments& a, Text value) { return Append(a.job.overrides, value); }},
    {"--disable-pass", "NAME", kJobVerbs, "Skips an optional compiler pass; repeatable",
     [](Arguments& a, Text value) { return Append(a.job.disabled_passes, value); }},
    {"--dump-passes", "DIR", kJobVerbs, "Writes the graph after each pass",
     [](Arguments& a, Text value) { return Set(a.job.dump_folder, value); }},
    {"--nproc-per-node", "N", kRankVerbs,
     "Ranks on this node (default: the job's, or 1; for doctor, the GPUs, or 2)",
     [](Arguments& a, Text value) { return SetNumber(a.ranks, value, 1, kMaxRanks); }},
    {"--nnodes", "N", kRankVerbs, "Nodes in the job, each of which runs this command (default: 1)",
     [](Arguments& a, Text value) { return SetNumber(a.launch.nnodes, value, 1, kMaxRanks); }},
    {"--node-rank", "N", kRankVerbs, "Which of them this is (default: 0)",
     [](Arguments& a, Text value) { return SetNumber(a.launch.node_rank, value, 0, kMaxRanks - 1); }},
    {"--master-addr", "HOST", kRankVerbs, "Node 0, where the ranks meet",
     [](Arguments& a, Text value) { return Set(a.launch.master_addr, value); }},
    {"--master-port", "PORT", kRankVerbs, "The port there (default: a free one, or 29500 across nodes)",
     [](Arguments& a, Text value) { return SetNumber(a.launch.master_port, value, 0, kMaxPort); }},
    {"--job-token", "TEXT", kRankVerbs,
     "Keeps other jobs out; needed across nodes (default: $SLUICE_JOB_TOKEN)",
     [](Arguments& a, Text value) { return Set(a.launch.job_token, value); }},
    {"--max-restarts", "N", kRankVerbs, "Starts the ranks again after a failure; a run resumes (default: 0)",
     [](Arguments& a, Text value) { return SetNumber(a.launch.max_restarts, value, 0, kMaxCount); }},
    {"--shutdown-timeout", "S", kRankVerbs,
     "Seconds for the ranks to save and exit after SIGTERM (default: 300)",
     [](Arguments& a, Text value) { return SetNumber(a.launch.shutdown_timeout, value, 1, kMaxCount); }},
};

template <typename Table>
absl::Status Unknown(std::string_view what, Text word, const Table& table) {
  std::vector<std::string> names;
  names.reserve(std::size(table));
  for (const auto& row : table) names.emplace_back(row.name);
  const std::optional<std::string> closest = ClosestName(word, names);
  return Invalid("unknown ", what, " \"", word, "\"; ",
                 closest ? absl::StrCat("did you mean \"", *closest, "\"?") : "see sluice --help");
}

bool AsksForHelp(Text word) { return word == "--help" || word == "-h"; }

// Takes the flag at `next`, and its value, from `words`.
absl::Status ParseFlag(const Verb& verb, const std::vector<std::string>& words, size_t& next,
                       Arguments& arguments) {
  Text word = words[next++];
  const size_t equals = word.find('=');
  const std::string name = word.substr(0, equals);
  const Flag* flag = std::ranges::find(kFlags, absl::StrReplaceAll(name, {{"_", "-"}}), &Flag::name);
  if (flag == std::end(kFlags)) return Unknown("flag", name, kFlags);
  if (flag->verbs.find(verb.name) == std::string_view::npos) {
    return Invalid(name, " is a flag of ", flag->verbs, ", not of ", verb.name);
  }
  std::string value;
  if (equals != std::string::npos) {
    if (flag->value.empty()) return Invalid(name, " takes no value");
    value = word.substr(equals + 1);
  } else if (!flag->value.empty() && next < words.size() && !words[next].starts_with("--")) {
    value = words[next++];
  }
  if (value.empty() && !flag->value.empty()) return Invalid(name, " needs a value: ", name, " ", flag->value);
  if (flag->verbs != kRankVerbs) {
    arguments.rank_words.push_back(flag->value.empty() ? name : absl::StrCat(name, "=", value));
  }
  const absl::Status status = flag->apply(arguments, value);
  return status.ok() ? status : Invalid(name, " ", status.message());
}

absl::Status TakeOperands(const Verb& verb, const std::vector<std::string>& operands, Arguments& arguments) {
  if (verb.command == Command::kDoctor) {
    if (operands.empty()) return absl::OkStatus();
    return Invalid("doctor takes only flags, not \"", operands[0], "\"");
  }
  const bool launches = verb.command == Command::kLaunch;
  const std::string_view noun = launches ? "program" : verb.command == Command::kInfer ? "model" : "job file";
  if (operands.empty()) {
    return Invalid("no ", noun, " given; usage: sluice ", verb.name, " ", verb.operands);
  }
  if (launches) return Set(arguments.program, operands);
  if (operands.size() == 1) return Set(arguments.job.path, operands[0]);
  return Invalid(verb.name, " takes one ", noun, ", but \"", operands[1], "\" follows \"", operands[0], "\"");
}

absl::Status CheckFlagsAgree(const Arguments& arguments) {
  if (arguments.command == Command::kInfer && arguments.input.empty())
    return Invalid("infer needs --input FILE");
  if (arguments.infer && arguments.data_only) return Invalid("--infer and --data-only exclude each other");
  if (arguments.profile && (arguments.infer || arguments.data_only))
    return Invalid("--profile is for training steps, so it excludes --infer and --data-only");
  if (arguments.infer && (arguments.ranks.value_or(1) != 1 || arguments.launch != LaunchOptions()))
    return Invalid("--infer times one process, so it takes no more ranks and none of the launcher's flags");
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Arguments> ParseArguments(const std::vector<std::string>& words) {
  if (words.empty()) return Invalid("no command given\n\n", Usage());
  if (AsksForHelp(words[0]) || words[0] == "help") return Arguments();
  const auto* verb = std::ranges::find(kVerbs, words[0], &Verb::name);
  if (verb == kVerbs.end()) return Unknown("command", words[0], kVerbs);

  Arguments arguments{.command = verb->command, .rank_words = {words[0]}};
  std::vector<std::string> operands;
  bool flags_ended = false;
  for (size_t next = 1; next < words.size();) {
    if (flags_ended || !words[next].starts_with('-')) {
      operands.push_back(words[next++]);
      flags_ended |= verb->command == Command::kLaunch;  // The rest are the program's.
    } else if (words[next] == "--") {
      flags_ended = true;
      ++next;
    } else if (AsksForHelp(words[next])) {
      return Arguments();
    } else {
      RETURN_IF_ERROR(ParseFlag(*verb, words, next, arguments));
    }
  }
  RETURN_IF_ERROR(TakeOperands(*verb, operands, arguments));
  RETURN_IF_ERROR(CheckFlagsAgree(arguments));
  arguments.rank_words.emplace_back("--");
  arguments.rank_words.insert(arguments.rank_words.end(), operands.begin(), operands.end());
  return arguments;
}

std::string Usage() {
  std::string text = "Usage:\n";
  for (const Verb& verb : kVerbs) {
    absl::StrAppendFormat(&text, "  sluice %-31s %s\n", absl::StrCat(verb.name, " ", verb.operands),
                          verb.help);
  }
  std::string_view heading;
  for (const Flag& flag : kFlags) {
    if (flag.verbs != heading) absl::StrAppend(&text, "\nFlags of ", heading = flag.verbs, ":\n");
    absl::StrAppendFormat(&text, "  %-21s %s\n", absl::StrCat(flag.name, " ", flag.value), flag.help);
  }
  return text +
         "\nExit status: 0 done; 2 the job, a file or the arguments are wrong; 1 failed while running;\n"
         "128 + signal after a signal. SIGTERM or SIGUSR1 makes a run save first.\n"
         "Job files are described in docs/job_files.md, and clusters in docs/launcher.md.";
}

}  // namespace sluice
