#include "tools/cli/arguments.h"

#include <algorithm>
#include <climits>
#include <string_view>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "comm/control/launch_variables.h"
#include "core/backend/mesh.h"
#include "core/base/status.h"
#include "job/config/scalars.h"

namespace sluice {
namespace {

using Command = Arguments::Command;
using Text = const std::string&;

struct Verb {
  std::string_view name;
  Command command;
  std::string_view operands;
  std::string_view help;
  std::string_view examples;
  std::string_view page;  // Of the manual.
};

constexpr Verb kVerbs[] = {
    {"run", Command::kRun, "JOB [flags]", "Trains and evaluates", R"(
  sluice run job.yaml
  sluice run job.yaml --out runs/small --set data.batch=32 --set steps=100
  sluice run job.yaml --resume --nproc-per-node 4
  sluice run job.yaml --nproc-per-node 8 --nnodes 2 --node-rank 0 --master-addr node0
)",
     "job_files.md"},
    {"infer", Command::kInfer, "MODEL [flags]",
     "Runs an .onnx file, or a job file's model, on tensors or photographs", R"(
  sluice infer net.onnx --input in.safetensors --output out.safetensors
  sluice infer job.yaml --set model.weights=runs/job --input photos/
)",
     "inference.md"},
    {"generate", Command::kGenerate, "MODEL [flags]",
     "Continues a text with a language model's folder or job file", R"(
  sluice generate SmolLM2-135M-Instruct --chat --prompt Hello
  sluice generate runs/job --prompt Once --temperature 0.8 --top-p 0.95 --seed 1
)",
     "language_models.md"},
    {"bench", Command::kBench, "JOB [flags]", "Times warm steps; the last line is JSON", R"(
  sluice bench job.yaml --set steps=20
  sluice bench job.yaml --set steps=20 --profile
  sluice bench job.yaml --infer --set data.batch=1
  sluice bench SmolLM2-135M-Instruct --generate
)",
     "performance.md"},
    {"plan", Command::kPlan, "JOB [flags]", "Compiles and checks, without running", R"(
  sluice plan job.yaml
  sluice plan job.yaml --ranks 8 --set device=cuda --set parallel.auto=true
  sluice plan job.yaml --set parallel.memory_limit=8GiB --json
  sluice plan job.yaml --html > plan.html
)",
     "planner.md"},
    {"preview", Command::kPreview, "JOB [flags]", "Shows the first samples as the model will get them", R"(
  sluice preview job.yaml
  sluice preview job.yaml --eval --output eval.png
)",
     "job_files.md"},
    {"launch", Command::kLaunch, "[flags] -- PROGRAM ARGS", "Starts your own program on every rank", R"(
  sluice launch --nproc-per-node 2 -- ./train --epochs 3
  sluice launch --nproc-per-node 8 --nnodes 2 --node-rank 1 --master-addr node0 -- ./train
)",
     "launcher.md"},
    {"doctor", Command::kDoctor, "[flags]", "Shows devices and libraries, and tests collectives", R"(
  sluice doctor
  sluice doctor --device cpu --nproc-per-node 4 --calibrate
)",
     "planner.md"},
    {"schema", Command::kSchema, "", "Prints the JSON Schema with which editors complete job files", R"(
  sluice schema > job.schema.json
)",
     "job_files.md"},
};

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

absl::Status SetReal(std::optional<double>& target, Text text) {
  double number = 0;
  return absl::SimpleAtod(text, &number) ? Set(target, number)
                                         : Invalid("must be a number, not \"", text, "\"");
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

constexpr std::string_view kJobVerbs = "run, infer, generate, bench, plan";
constexpr std::string_view kRankVerbs = "run, generate, bench, launch, doctor";
constexpr std::string_view kSamplingVerbs = "generate, bench";
constexpr int kMaxThreads = 1024;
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
    {"--output", "FILE", "infer, preview",
     "infer's safetensors file, optional for images; or preview's PNG (default: preview.png)",
     [](Arguments& a, Text value) { return Set(a.output, value); }},
    {"--prompt", "TEXT", "generate", "With several, each result is a line of JSON; repeatable",
     [](Arguments& a, Text value) { return Append(a.generation.prompts, value); }},
    {"--chat", "", "generate", "Makes the prompt a user's message, in the model's template",
     [](Arguments& a, Text) { return Set(a.generation.chat, true); }},
    {"--system", "TEXT", "generate", "The system message of that chat",
     [](Arguments& a, Text value) { return Set(a.generation.system, value); }},
    {"--max-tokens", "N", kSamplingVerbs, "The most to generate (default: 256)",
     [](Arguments& a, Text value) {
       return SetNumber(a.generation.sampling.max_tokens, value, 1, kMaxCount);
     }},
    {"--temperature", "T", kSamplingVerbs,
     "0 is greedy (default, as of the next three: generation_config.json's)",
     [](Arguments& a, Text value) { return SetReal(a.generation.sampling.temperature, value); }},
    {"--top-k", "K", kSamplingVerbs, "Samples from the K likeliest tokens; 0 is all",
     [](Arguments& a, Text value) { return SetNumber(a.generation.sampling.top_k, value, 0, kMaxCount); }},
    {"--top-p", "P", kSamplingVerbs, "Samples from the likeliest tokens that make up this probability",
     [](Arguments& a, Text value) { return SetReal(a.generation.sampling.top_p, value); }},
    {"--repetition-penalty", "X", kSamplingVerbs, "Above 1, makes earlier tokens less likely",
     [](Arguments& a, Text value) { return SetReal(a.generation.sampling.repetition_penalty, value); }},
    {"--seed", "N", kSamplingVerbs, "Decides the draws of sampling (default: 0)",
     [](Arguments& a, Text value) { return SetNumber(a.generation.sampling.seed, value, 0, INT_MAX); }},
    {"--generate", "", "bench", "Times generation in place of training steps",
     [](Arguments& a, Text) { return Set(a.generates, true); }},
    {"--prompt-tokens", "N", "bench", "The length of its prompt (default: 256)",
     [](Arguments& a, Text value) { return SetNumber(a.generation.prompt_tokens, value, 1, kMaxCount); }},
    {"--eval", "", "preview", "Shows data.eval", [](Arguments& a, Text) { return Set(a.evaluation, true); }},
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
    {"--kernels", "", "plan", "Also lists rank 0's actors and their kernels",
     [](Arguments& a, Text) { return Set(a.kernels, true); }},
    {"--html", "", "plan", "Prints a web page of the timeline, the memory and the actors",
     [](Arguments& a, Text) { return Set(a.html, true); }},
    {"--calibrate", "", "doctor", "Measures the planner's costs, and saves them for later plans and runs",
     [](Arguments& a, Text) { return Set(a.doctor.calibrate, true); }},
    {"--device", "NAME", "doctor", "cpu or cuda (default: cuda if there is a GPU)",
     [](Arguments& a, Text value) { return SetDevice(a.doctor.device, value); }},
    {"--threads", "N", "doctor", "For each CPU rank (default: its share of the cores)",
     [](Arguments& a, Text value) { return SetNumber(a.doctor.threads, value, 1, kMaxThreads); }},
    {"--set", "KEY=VALUE", "run, infer, generate, bench, plan, preview",
     "Overrides a key, as in data.batch=32; repeatable",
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
     "Seconds for the ranks to save and exit after a signal (default: 300)",
     [](Arguments& a, Text value) { return SetNumber(a.launch.shutdown_timeout, value, 1, kMaxCount); }},
};

bool Takes(const Verb& verb, const Flag& flag) { return absl::StrContains(flag.verbs, verb.name); }

std::string Synopsis(const Verb& verb) {
  return absl::StrCat("sluice ", verb.name, verb.operands.empty() ? "" : " ", verb.operands);
}

std::string Overview() {
  std::string text = "Sluice trains and runs neural networks, on one rank or many.\n\nUsage:\n";
  for (const Verb& verb : kVerbs) absl::StrAppendFormat(&text, "  %-38s %s\n", Synopsis(verb), verb.help);
  return text +
         R"(  sluice help COMMAND                    Shows a command's flags and examples, as COMMAND --help does
  sluice --version

A JOB is a YAML or JSON file: see examples/ and docs/job_files.md.
In a checkout, ./sluice install PREFIX installs the command, the library and the manual.

Exit status: 0 done; 2 the job, a file or the arguments are wrong; 1 failed while running;
128 + signal after a signal. A run saves first on SIGHUP, SIGINT, SIGTERM and SIGUSR1.)";
}

std::string Help(const Verb& verb) {
  std::string text = absl::StrCat("Usage: ", Synopsis(verb), "\n\n", verb.help, ".\n");
  for (const bool of_ranks : {false, true}) {
    std::string rows;
    for (const Flag& flag : kFlags) {
      if (!Takes(verb, flag) || (flag.verbs == kRankVerbs) != of_ranks) continue;
      absl::StrAppendFormat(&rows, "  %-21s %s\n", absl::StrCat(flag.name, " ", flag.value), flag.help);
    }
    if (!rows.empty()) absl::StrAppend(&text, of_ranks ? "\nFlags of the launcher:\n" : "\nFlags:\n", rows);
  }
  return absl::StrCat(text, "\nExamples:", verb.examples, "\nSee docs/", verb.page, ".");
}

template <typename Table>
absl::Status Unknown(std::string_view what, Text word, const Table& table, std::string_view helper) {
  std::vector<std::string> names;
  names.reserve(std::size(table));
  for (const auto& row : table) names.emplace_back(row.name);
  if (what == "command") names.insert(names.end(), {"help", "--version"});
  const std::optional<std::string> closest = ClosestName(word, names);
  return Invalid(
      "unknown ", what, " \"", word, "\"; ",
      closest ? absl::StrCat("did you mean \"", *closest, "\"?") : absl::StrCat("see ", helper, " --help"));
}

absl::StatusOr<const Verb*> FindVerb(Text word) {
  if (word == "install") {
    return Invalid(
        "install needs a checkout of Sluice: there, run ./sluice install PREFIX. "
        "An installed folder can be moved or copied as it is; see docs/install.md");
  }
  const Verb* verb = std::ranges::find(kVerbs, word, &Verb::name);
  if (verb == std::end(kVerbs)) return Unknown("command", word, kVerbs, "sluice");
  return verb;
}

bool AsksForHelp(Text word) { return word == "--help" || word == "-h"; }

// Takes the flag at `next`, and its value, from `words`.
absl::Status ParseFlag(const Verb& verb, const std::vector<std::string>& words, size_t& next,
                       Arguments& arguments) {
  Text word = words[next++];
  const size_t equals = word.find('=');
  const std::string name = word.substr(0, equals);
  const Flag* flag = std::ranges::find(kFlags, absl::StrReplaceAll(name, {{"_", "-"}}), &Flag::name);
  if (flag == std::end(kFlags)) return Unknown("flag", name, kFlags, absl::StrCat("sluice ", verb.name));
  if (!Takes(verb, *flag)) {
    return Invalid(name, " is a flag of ", flag->verbs, ", not of ", verb.name);
  }
  std::string value;
  if (equals != std::string::npos) {
    if (flag->value.empty()) return Invalid(name, " takes no value");
    value = word.substr(equals + 1);
  } else if (!flag->value.empty() && next < words.size() && !words[next].starts_with("--")) {
    value = words[next++];
  } else if (flag->value == "TEXT" && next < words.size()) {
    return Invalid(name, " needs a value; if it begins with --, write ", name, "=TEXT");
  }
  if (value.empty() && !flag->value.empty()) return Invalid(name, " needs a value: ", name, " ", flag->value);
  if (flag->verbs != kRankVerbs) {
    arguments.rank_words.push_back(flag->value.empty() ? name : absl::StrCat(name, "=", value));
  }
  const absl::Status status = flag->apply(arguments, value);
  return status.ok() ? status : Invalid(name, " ", status.message());
}

absl::Status TakeOperands(const Verb& verb, const std::vector<std::string>& operands, Arguments& arguments) {
  if (verb.command == Command::kDoctor || verb.command == Command::kSchema) {
    if (operands.empty()) return absl::OkStatus();
    return Invalid(verb.name, " does not take \"", operands[0], "\"; usage: ", Synopsis(verb));
  }
  const bool launches = verb.command == Command::kLaunch;
  const std::string_view noun = launches                             ? "program"
                                : verb.operands.starts_with("MODEL") ? "model"
                                                                     : "job file";
  if (operands.empty()) {
    return Invalid("no ", noun, " given; usage: ", Synopsis(verb));
  }
  if (launches) return Set(arguments.program, operands);
  if (operands.size() == 1) return Set(arguments.job.path, operands[0]);
  return Invalid(verb.name, " takes one ", noun, ", but \"", operands[1], "\" follows \"", operands[0], "\"");
}

absl::Status CheckFlagsAgree(const Arguments& arguments) {
  if (arguments.command == Command::kInfer && arguments.input.empty())
    return Invalid("infer needs --input FILE");
  if (arguments.command == Command::kGenerate && arguments.generation.prompts.empty())
    return Invalid("generate needs --prompt TEXT");
  if (arguments.generation.system && !arguments.generation.chat) return Invalid("--system needs --chat");
  if (arguments.generates && (arguments.infer || arguments.data_only || arguments.profile))
    return Invalid("--generate excludes --infer, --data-only and --profile");
  for (const std::string& word : arguments.rank_words) {
    const Flag* flag = std::ranges::find(kFlags, word.substr(0, word.find('=')), &Flag::name);
    if (!arguments.generates && flag != std::end(kFlags) &&
        (flag->verbs == kSamplingVerbs || flag->name == "--prompt-tokens"))
      return Invalid(flag->name, " needs --generate");
  }
  if (arguments.html && arguments.json) return Invalid("--html and --json exclude each other");
  if (arguments.kernels && (arguments.html || arguments.json))
    return Invalid("--kernels excludes --html and --json");
  if (arguments.infer && arguments.data_only) return Invalid("--infer and --data-only exclude each other");
  if (arguments.profile && arguments.data_only)
    return Invalid("--profile is for kernels, so it excludes --data-only");
  if (arguments.infer && (arguments.ranks.value_or(1) != 1 || arguments.launch != LaunchOptions()))
    return Invalid("--infer times one process, so it takes no more ranks and none of the launcher's flags");
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Arguments> ParseArguments(const std::vector<std::string>& words) {
  if (words.empty()) return Invalid("no command given\n\n", Overview());
  if (words[0] == "--version") {
    if (words.size() > 1) return Invalid("--version does not take \"", words[1], "\"");
    return Arguments{.command = Command::kVersion};
  }
  if (AsksForHelp(words[0]) || words[0] == "help") {
    if (words.size() == 1 || AsksForHelp(words[1]) || words[1] == "help")
      return Arguments{.help = Overview()};
    ASSIGN_OR_RETURN(const Verb* topic, FindVerb(words[1]));
    return Arguments{.help = Help(*topic)};
  }
  ASSIGN_OR_RETURN(const Verb* verb, FindVerb(words[0]));

  Arguments arguments{
      .command = verb->command, .generates = verb->command == Command::kGenerate, .rank_words = {words[0]}};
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
      return Arguments{.help = Help(*verb)};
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

}  // namespace sluice
