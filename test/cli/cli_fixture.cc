#include "test/cli/cli_fixture.h"

#include <unistd.h>

#include <cmath>
#include <random>
#include <regex>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "job/files/safetensors.h"
#include "nlohmann/json.hpp"
#include "test/comm/child_process.h"

namespace sluice {
namespace {

std::string RowsWithoutTimes(const std::string& folder) {
  return std::regex_replace(ReadBytes(folder + "/metrics.jsonl"), std::regex(R"("samples_per_s": [^}]*)"),
                            "");
}

}  // namespace

void CliTest::SetUp() {
  ScratchTest::SetUp();
  WriteBytes("job.yaml", kJob);
  WriteSamples("train.st", 21);
}

std::function<int()> CliTest::Command(Words words) const {
  words.insert(words.begin(), start() + "/tools/cli/sluice");
  return [words]() mutable {
    std::vector<char*> arguments(words.size() + 1);
    for (size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();
    setenv("CUDA_VISIBLE_DEVICES", "", /*replace=*/1);  // There may be fewer GPUs than ranks.
    return execv(arguments[0], arguments.data());
  };
}

Outcome CliTest::Sluice(const Words& words) const {
  ChildProcess process(Command(words));
  const int status = process.Wait();
  return {status, process.output()};
}

Outcome CliTest::Train(const std::string& out, int ranks, const Words& overrides) const {
  Outcome outcome = Sluice(RunWords(out, ranks, overrides));
  EXPECT_EQ(outcome.status, 0) << outcome.output;
  return outcome;
}

Words RunWords(const std::string& out, int ranks, const Words& overrides) {
  Words words = {"run", "job.yaml", "--out", out, "--nproc-per-node", std::to_string(ranks)};
  for (const std::string& change : overrides)
    words.push_back(change.starts_with("--") ? change : "--set=" + change);
  return words;
}

Words Plus(Words words, const Words& more) {
  words.insert(words.end(), more.begin(), more.end());
  return words;
}

void ExpectSameRun(const std::string& folder, const std::string& undisturbed) {
  EXPECT_EQ(RowsWithoutTimes(folder), RowsWithoutTimes(undisturbed));
  EXPECT_TRUE(ReadBytes(folder + "/model.safetensors") == ReadBytes(undisturbed + "/model.safetensors"));
}

std::array<pid_t, 2> TwoRanksOf(pid_t launcher) {
  std::array<pid_t, 2> ranks{};
  std::istringstream children(ReadBytes(absl::StrCat("/proc/", launcher, "/task/", launcher, "/children")));
  EXPECT_TRUE(children >> ranks[0] >> ranks[1]);
  return ranks;
}

void WriteSamples(const std::string& path, int64_t samples) {
  const Tensor input(DType::kF32, {samples, 4});
  const Tensor target(DType::kI64, {samples});
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (float& value : input.values<float>()) value = std::normal_distribution<float>()(random);
  for (int64_t& label : target.values<int64_t>()) label = random() % 3;
  Save(path, {{"input", input}, {"target", target}});
}

void Save(const std::string& path, const Tensors& tensors) {
  EXPECT_EQ(SaveSafetensors(path, tensors), absl::OkStatus());
}

Tensors WeightsOf(const std::string& folder) {
  const absl::StatusOr<Tensors> weights = LoadSafetensors(folder + "/model.safetensors");
  EXPECT_EQ(weights.status(), absl::OkStatus());
  return weights.value_or(Tensors());
}

std::vector<double> JsonValues(const std::string& lines, const std::string& key) {
  std::vector<double> values;
  std::istringstream stream(lines);
  for (std::string line; std::getline(stream, line);) {
    const nlohmann::json row = nlohmann::json::parse(line);
    if (row.contains(key)) values.push_back(row[key].is_null() ? NAN : row[key].get<double>());
  }
  return values;
}

std::vector<double> Metric(const std::string& folder, const std::string& key) {
  return JsonValues(ReadBytes(folder + "/metrics.jsonl"), key);
}

Words FilesOfRun(const std::string& folder) {
  Words names = ListFolder(folder);
  for (std::string& name : names) {
    if (name.starts_with("events.out.tfevents.")) name = "events.out.tfevents";
  }
  return names;
}

std::string LastLine(const std::string& output) {
  return output.substr(output.rfind('\n', output.size() - 2) + 1);
}

}  // namespace sluice
