// What the command says about itself.
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "test/cli/cli_fixture.h"
#include "tools/cli/arguments.h"
#include "tools/cli/version.h"

namespace sluice {
namespace {

// The words of those lines of `text` that begin with `start`.
std::vector<Words> Rows(const std::string& text, std::string_view start) {
  std::vector<Words> rows;
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    if (line.starts_with(start)) rows.push_back(absl::StrSplit(line, ' ', absl::SkipEmpty()));
  }
  return rows;
}

class HelpTest : public CliTest {
 protected:
  Words Commands() const {
    Words commands;
    for (const Words& row : Rows(Sluice({"--help"}).output, "  sluice ")) {
      if (row.at(1) != "help" && row[1] != "--version") commands.push_back(row[1]);
    }
    EXPECT_GE(commands.size(), 7);
    return commands;
  }
};

TEST_F(HelpTest, TheOverviewListsCommandsButNoFlags) {
  const Outcome outcome = Sluice({"--help"});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_TRUE(Mentions(outcome.output, {"sluice run JOB", "sluice schema", "./sluice install PREFIX"}));
  EXPECT_FALSE(Mentions(outcome.output, {"--set"}));
  EXPECT_EQ(Sluice({"help"}).output, outcome.output);
  EXPECT_EQ(Sluice({}).status, 2);
}

TEST_F(HelpTest, ACommandShowsItsOwnFlags) {
  const Outcome outcome = Sluice({"run", "-h"});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_TRUE(
      Mentions(outcome.output, {"Usage: sluice run JOB", "--resume", "--set KEY=VALUE", "--nnodes N"}));
  EXPECT_FALSE(Mentions(outcome.output, {"--json"}));
  EXPECT_EQ(Sluice({"help", "run"}).output, outcome.output);
  EXPECT_EQ(Sluice({"run", "job.yaml", "--help"}).output, outcome.output);
}

TEST_F(HelpTest, EveryExampleParses) {
  for (const std::string& command : Commands()) {
    const std::vector<Words> examples = Rows(Sluice({command, "--help"}).output, "  sluice ");
    EXPECT_FALSE(examples.empty()) << command;
    for (const Words& example : examples) {
      SCOPED_TRACE(testing::PrintToString(example));
      EXPECT_EQ(example.at(1), command);
      const absl::StatusOr<Arguments> arguments =
          ParseArguments({example.begin() + 1, std::ranges::find(example, ">")});
      ASSERT_EQ(arguments.status(), absl::OkStatus());
      if (arguments->job.path != "job.yaml") continue;
      EXPECT_EQ(RanksOfJob(arguments->job).status(), absl::OkStatus()) << "which reads the overrides";
    }
  }
}

TEST_F(HelpTest, TheManualHasEveryCommandAndFlag) {
  const std::string manual =
      ReadBytes(start() + "/docs/job_files.md") + ReadBytes(start() + "/docs/launcher.md");
  for (const std::string& command : Commands()) {
    const std::string help = Sluice({command, "--help"}).output;
    EXPECT_NE(manual.find("| `sluice " + command), std::string::npos) << command;
    for (const Words& flag : Rows(help, "  --"))
      EXPECT_NE(manual.find("`" + flag[0]), std::string::npos) << flag[0];
    const std::string page = Rows(help, "See docs/").at(0).at(1);
    EXPECT_FALSE(ReadBytes(absl::StrCat(start(), "/", page.substr(0, page.size() - 1))).empty());
  }
}

TEST_F(HelpTest, PrintsTheVersionAndTheSchema) {
  EXPECT_EQ(Sluice({"--version"}).output, absl::StrCat("sluice ", kVersion, "\n"));
  EXPECT_EQ(Rows(Sluice({"doctor", "--nproc-per-node=1"}).output, "sluice").at(0),
            (Words{"sluice", kVersion}));
  EXPECT_TRUE(Sluice({"schema"}).output == ReadBytes(start() + "/docs/job.schema.json"))
      << "run ./sluice schema > docs/job.schema.json";
}

TEST_F(HelpTest, RefusalsPointTheWay) {
  const std::pair<Words, std::string_view> cases[] = {
      {{"install", "/opt/sluice"}, "there, run ./sluice install PREFIX"},
      {{"help", "rnu"}, R"(did you mean "run"?)"},
      {{"version"}, R"(did you mean "--version"?)"},
      {{"--version", "run"}, R"(--version does not take "run")"},
      {{"schema", "job.yaml"}, R"(schema does not take "job.yaml")"},
      {{"plan", "job.yaml", "--zzzzzz"}, "see sluice plan --help"},
  };
  for (const auto& [words, message] : cases) {
    const Outcome outcome = Sluice(words);
    EXPECT_EQ(outcome.status, 2);
    EXPECT_TRUE(Mentions(outcome.output, {message}));
  }
}

}  // namespace
}  // namespace sluice
