// TensorBoard's events, the trace, the plan's page and the summary.
#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <filesystem>
#include <map>

#include <gmock/gmock.h>
#include "absl/strings/str_split.h"
#include "test/actor/trace_check.h"
#include "test/cli/cli_fixture.h"
#include "test/comm/child_process.h"

namespace sluice {
namespace {

using ObservingTest = CliTest;
using Values = std::vector<double>;

// ---- A reader of TFRecords and of Protobuf's wire format that shares nothing with the writer.

uint32_t Crc32c(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc % 2 * 0x82f63b78);
  }
  return ~crc;
}

std::string Take(std::string& bytes, size_t count) {
  if (bytes.size() < count) throw std::runtime_error("the bytes end too soon");
  std::string front = bytes.substr(0, count);
  bytes.erase(0, count);
  return front;
}

template <typename Number>
Number As(std::string bytes) {
  Number number{};
  std::memcpy(&number, Take(bytes, sizeof(number)).data(), sizeof(number));
  return number;
}

std::string TakeChecked(std::string& bytes, size_t count) {
  std::string data = Take(bytes, count);
  const uint32_t crc = Crc32c(data);
  EXPECT_EQ(As<uint32_t>(Take(bytes, 4)), ((crc >> 15) | (crc << 17)) + 0xa282ead8);
  return data;
}

uint64_t TakeVarint(std::string& bytes) {
  const auto low = As<uint8_t>(Take(bytes, 1));
  return low < 128 ? low : low - 128 + 128 * TakeVarint(bytes);
}

// By field number, with whole numbers in decimal.
std::multimap<uint64_t, std::string> FieldsOf(std::string message) {
  std::multimap<uint64_t, std::string> fields;
  while (!message.empty()) {
    const uint64_t key = TakeVarint(message);
    const uint64_t type = key % 8;
    fields.emplace(key / 8, type == 0   ? std::to_string(TakeVarint(message))
                            : type == 2 ? Take(message, TakeVarint(message))
                                        : Take(message, type == 1 ? 8 : 4));
  }
  return fields;
}

std::string Field(const std::string& message, uint64_t number, const std::string& absent = "") {
  const auto fields = FieldsOf(message);
  return fields.contains(number) ? fields.find(number)->second : absent;
}

std::string EventFileOf(const std::string& folder) {
  Words names = ListFolder(folder);
  std::erase_if(names, [](const std::string& name) {
    return !name.starts_with("events.out.tfevents.") || !name.ends_with(".sluice");
  });
  EXPECT_EQ(names.size(), 1);
  return folder + "/" + names.at(0);
}

struct Series {
  Values steps;
  Values times;
  std::vector<float> values;
};

std::map<std::string, Series> ScalarsOf(const std::string& folder) {
  std::string bytes = ReadBytes(EventFileOf(folder));
  const auto next = [&] { return TakeChecked(bytes, As<uint64_t>(TakeChecked(bytes, 8))); };
  EXPECT_EQ(Field(next(), 3), "brain.Event:2");
  EXPECT_EQ(Field(Field(next(), 7), 1), "1") << "session_log.status is START";
  std::map<std::string, Series> scalars;
  while (!bytes.empty()) {
    const std::string event = next();
    for (const auto& [number, value] : FieldsOf(Field(event, 5))) {
      EXPECT_EQ(number, 1);
      Series& series = scalars[Field(value, 1)];
      series.steps.push_back(std::stod(Field(event, 2, "0")));
      series.times.push_back(As<double>(Field(event, 1)));
      series.values.push_back(As<float>(Field(value, 2)));
    }
  }
  return scalars;
}

void ExpectScalarsOfRows(const std::string& folder, const Values& steps, const Values& evaluations) {
  std::map<std::string, Series> scalars = ScalarsOf(folder);
  const Words of_steps{"loss", "lr", "grad_norm", "samples_per_s", "mfu", "step_ms"};
  const Words of_evaluations{"eval_loss", "accuracy", "count"};
  for (const auto& [tags, numbers] : {std::pair(of_steps, steps), {of_evaluations, evaluations}}) {
    for (const std::string& tag : tags) {
      const Values rows = Metric(folder, tag);
      EXPECT_EQ(scalars[tag].values, std::vector<float>(rows.begin(), rows.end())) << tag;
      EXPECT_EQ(scalars[tag].steps, numbers) << tag;
    }
  }
  EXPECT_EQ(scalars.size(), of_steps.size() + of_evaluations.size());
}

TEST_F(ObservingTest, EventsHoldEachRowOnceAfterAResumeOrAnOverwrite) {
  ASSERT_EQ(Crc32c("123456789"), 0xe3069283);
  const std::string eval = "data.eval.tensors.path=train.st";
  WriteBytes("out/events.out.tfevents.1700000000.host", "another program's");
  Train("out", 2, {eval, "steps=4", "eval_every=2", "checkpoint.every=2"});
  ExpectScalarsOfRows("out", {1, 2, 3, 4}, {2, 4});
  const std::string first = EventFileOf("out");
  const Values times = ScalarsOf("out")["loss"].times;
  EXPECT_GT(times.at(0), 1.7e9);

  // As after a kill in the middle of a write.
  std::filesystem::remove_all("out/checkpoints/step-4");
  std::filesystem::resize_file(first, std::filesystem::file_size(first) - 5);
  Train("out", 1, {eval, "steps=5", "eval_every=2", "--resume"});
  ExpectScalarsOfRows("out", {1, 2, 3, 4, 5}, {2, 4, 5});
  EXPECT_GT(EventFileOf("out"), first) << "a running TensorBoard goes on only to a later name";
  const Values resumed = ScalarsOf("out")["loss"].times;
  EXPECT_EQ(resumed.at(1), times.at(1));
  EXPECT_NE(resumed.at(2), times.at(2));

  Train("out", 1, {eval, "steps=1", "optimizer.sgd.lr=0", "--overwrite"});
  ExpectScalarsOfRows("out", {1}, {1});
  EXPECT_EQ(ReadBytes("out/events.out.tfevents.1700000000.host"), "another program's");
}

TEST_F(ObservingTest, EventsAloneKeepANewRunOutAndLostOnesAreMadeAgain) {
  Train("out", 1, {"checkpoint.keep=1"});
  std::filesystem::create_directory("kept");
  std::filesystem::rename(EventFileOf("out"), "kept/events.out.tfevents.1700000000.sluice");
  EXPECT_TRUE(Mentions(Sluice(RunWords("kept", 1)).output, {"1700000000.sluice exists already"}));
  Train("out", 1, {"steps=4", "--resume"});
  ExpectScalarsOfRows("out", {1, 2, 3, 4}, {});
}

TEST_F(ObservingTest, AFailedWriteOfEventsStopsTheRun) {
  Train("out", 1, {"steps=1"});
  // These rows are half as long as their events, so that file is the first to reach the limit.
  std::string rows;
  for (int i = 0; i < 1400; ++i) rows += "{\"step\": 1, \"a\": 1}\n";
  WriteBytes("out/metrics.jsonl", rows);
  ChildProcess run([&] {
    const rlimit limit{1 << 16, 1 << 16};
    std::signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &limit);
    return Command(RunWords("out", 1, {"steps=1e9", "--resume"}))();
  });
  EXPECT_EQ(run.Wait(), 1);
  EXPECT_TRUE(Mentions(run.output(), {"step 2/", "cannot write out/events.out.tfevents.", "File too large"}));
}

TEST_F(ObservingTest, OneTraceHasTheSlotsOfAllRanks) {
  for (const std::string layout : {"{}", "{pipeline: 2, micro_batches: 2}"}) {
    Train("out", 2, {"parallel=" + layout, "--trace", "--overwrite"});
    const std::vector<test::TracedArrow> arrows = test::CheckedArrows(ReadBytes("out/trace.json"));
    for (const int rank : {0, 1}) {
      const std::set<std::string> joined = test::JoinedTracks(arrows, rank);
      for (const char* pair :
           {"loader>compute", "compute>collectives", "collectives>compute", "compute>consumer"})
        EXPECT_TRUE(joined.contains(pair)) << layout << ", rank " << rank << ", " << pair;
    }
  }
}

// The shares in the summary's table, in per cent.
std::map<std::string, double> SharesIn(const std::string& output) {
  std::map<std::string, double> shares;
  double total = 0;
  for (const std::string_view line : absl::StrSplit(output.substr(output.find("time in all")), '\n')) {
    if (!line.starts_with("  ")) continue;
    total += shares[std::string(line.substr(2, line.find("  ", 2) - 2))] =
        std::stod(std::string(line.substr(line.rfind(' ', line.find('%')))));
  }
  EXPECT_NEAR(total, 100, 0.05 * static_cast<double>(shares.size())) << output;
  return shares;
}

TEST_F(ObservingTest, ARunEndsWithItsTimeAndItsResults) {
  const std::string output = Train("out", 2, {"data.eval.tensors.path=train.st"}).output;
  const std::map<std::string, double> shares = SharesIn(output);
  for (const char* part : {"set-up and compiling", "steps", "waiting for data", "evaluation", "saving"})
    EXPECT_TRUE(shares.contains(part)) << output;
  EXPECT_TRUE(Mentions(LastLine(output), {"trained 3 steps in ", "accuracy "}));
  EXPECT_EQ(SharesIn(Train("none", 1, {"steps=0"}).output).size(), 2) << "it only sets up and saves";

  ChildProcess run(Command(RunWords("stopped", 2, {"steps=1e9", "--trace"})));
  ASSERT_TRUE(run.AwaitOutput("step 1/")) << run.output();
  kill(TwoRanksOf(run.pid())[1], SIGTERM);
  EXPECT_EQ(run.Wait(), 128 + SIGTERM);
  EXPECT_EQ(SharesIn(run.output()).size(), 4) << "all but evaluation";
  EXPECT_TRUE(Mentions(run.output(), {"\ninterrupted after step ", "; last loss "}));
  EXPECT_EQ(ScalarsOf("stopped")["loss"].steps, Metric("stopped", "step"));
  EXPECT_FALSE(test::CheckedArrows(ReadBytes("stopped/trace.json")).empty());
}

int64_t Occurrences(std::string_view text, std::string_view part) {
  return std::ssize(std::vector<std::string_view>(absl::StrSplit(text, part))) - 1;
}

TEST_F(ObservingTest, ThePageGivesEachLayersMemory) {
  const Outcome page =
      Sluice({"plan", "job.yaml", "--html", "--set=model={mlp: {widths: [511, 1024, 4]}}",
              "--set=data={train: {synthetic: {}}, batch: 8}", "--set=optimizer={adamw: {lr: 1}}"});
  // 512 * 1024 floats, and two moments for each.
  EXPECT_THAT(page.output,
              testing::ContainsRegex("<tr><td>[a-z.]*0</td>(<td>[0-9.]+</td>){3}<td>6.0+ MiB</td>"));
}

TEST_F(ObservingTest, ThePageShowsEachStageAndLoadsNothing) {
  const Outcome page =
      Sluice({"plan", "job.yaml", "--html", "--ranks=4", "--set=parallel={pipeline: 2, micro_batches: 2}"});
  ASSERT_EQ(page.status, 0) << page.output;
  EXPECT_TRUE(page.output.starts_with("<!DOCTYPE html>") && page.output.ends_with("</html>\n"));
  EXPECT_TRUE(Mentions(page.output, {"stage 0", "stage 1", "to stage 1", "rank 2", "bubble"}));
  EXPECT_EQ(Occurrences(page.output, "<svg class=\"memory\""), 2);
  EXPECT_EQ(Occurrences(page.output, "class=\"track\""), 2 * 3);
  for (const char* part : {"<script", "src=", "href=", "url(", "@import", "nan%", "inf%"})
    EXPECT_EQ(Occurrences(page.output, part), 0) << part;

  EXPECT_EQ(Occurrences(Sluice({"plan", "job.yaml", "--html", "--ranks=2"}).output, "class=\"actor "),
            JsonValues(Sluice({"plan", "job.yaml", "--json", "--ranks=2"}).output, "actors").at(0));
  const Outcome both = Sluice({"plan", "job.yaml", "--html", "--json"});
  EXPECT_EQ(both.status, 2);
  EXPECT_TRUE(Mentions(both.output, {"--html and --json exclude each other"}));
}

// The file's name is in the title, and in each instruction's origin.
TEST_F(ObservingTest, NamesInThePageStayText) {
  const std::string name = WriteBytes("</svg><script>\"'&amp;\xff\xc3\x1b é.yaml", kJob);
  WriteSamples("</train.st", 21);
  const std::string page = Sluice({"plan", name, "--html"}).output;
  const std::string plain = Sluice({"plan", "job.yaml", "--html"}).output;
  for (const char* markup : {"<", ">", "\"", "'"})
    EXPECT_EQ(Occurrences(page, markup), Occurrences(plain, markup)) << markup;
  EXPECT_EQ(Occurrences(page, "svg&#62;&#60;script&#62;&#34;&#39;&#38;amp;\uFFFD\uFFFD\uFFFD é.yaml"),
            Occurrences(plain, "job.yaml"));
  EXPECT_GT(Occurrences(plain, "job.yaml"), 2);
}

TEST_F(ObservingTest, APageThatCannotBeWrittenIsAnError) {
  ChildProcess plan([&] {
    dup2(open("/dev/full", O_WRONLY), STDOUT_FILENO);
    return Command({"plan", "job.yaml", "--html"})();
  });
  EXPECT_EQ(plan.Wait(), 1);
  EXPECT_TRUE(Mentions(plan.output(), {"cannot write to stdout"}));
}

}  // namespace
}  // namespace sluice
