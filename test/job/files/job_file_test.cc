#include "job/config/job_file.h"

#include <cstdlib>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "job/config/scalars.h"
#include "test/job/files/scratch.h"

namespace sluice {
namespace {

using JobFileTest = ScratchTest;

constexpr std::string_view kJob = R"(model:
  mlp: {widths: [4, 3]}
data:
  train: {tensors: {path: train.st}}
  batch: 8
optimizer:
  sgd: {lr: 0.001}
steps: 5
device: cpu
)";

std::string Edited(std::string_view from, std::string_view to) {
  EXPECT_TRUE(Mentions(kJob, {from}));
  return absl::StrReplaceAll(kJob, {{from, to}});
}

absl::StatusOr<JobFile> Read(std::string_view text, const std::vector<std::string>& overrides = {}) {
  return JobFile::Read(WriteBytes("job.yaml", text), overrides);
}

// The job as it is understood, or why it is not.
std::string Meaning(std::string_view text, const std::vector<std::string>& overrides = {}) {
  const absl::StatusOr<JobFile> file = Read(text, overrides);
  return file.ok() ? ToYaml(file->job) : std::string(file.status().message());
}

std::string Utf16(std::string_view text, bool big_endian) {
  std::string wide = big_endian ? "\xfe\xff" : "\xff\xfe";
  for (const char letter : text) wide += big_endian ? std::string{'\0', letter} : std::string{letter, '\0'};
  return wide;
}

TEST_F(JobFileTest, ReadsValuesAndFillsInDefaults) {
  const absl::StatusOr<JobFile> file = Read(kJob);
  ASSERT_TRUE(file.ok()) << file.status();
  EXPECT_EQ(file->job.model().mlp().widths(1), 3);
  EXPECT_EQ(file->job.optimizer().sgd().lr(), 0.001);
  EXPECT_EQ(file->job.device(), config::Job::CPU);
  EXPECT_EQ(file->job.data().train().tensors().path(), here() + "/train.st");
  EXPECT_TRUE(
      Mentions(ToYaml(file->job), {"shuffle: true", "drop_last: true", "loss: cross_entropy", "seed: 0",
                                   "momentum: 0", "nproc_per_node: 1", "sync_batch_norm: false"}));
  EXPECT_TRUE(Mentions(Meaning(Edited("sgd: {lr: 0.001}", "adamw:")),
                       {"lr: 0.001", "betas: [0.9, 0.999]", "eps: 0.00000001", "weight_decay: 0.01"}));
}

TEST_F(JobFileTest, OtherSpellingsMeanTheSame) {
  const std::string meaning = Meaning(kJob);
  const std::string spellings[] = {
      absl::StrCat("\xef\xbb\xbf", kJob),
      Edited("\n", "\r\n"),
      Edited("\n", "\r"),
      Utf16(Edited("\n", "\r\n"), false),
      Utf16(kJob, true),
      absl::StrCat("%YAML 1.2\n---\n", kJob, "---\n# nothing\n"),
      Edited("0.001", "1e-3"),
      Edited("0.001", "'1E-3'"),
      Edited("0.001", ".001"),
      Edited("0.001", "\"0.001\""),
      Edited("0.001", "0.000_1e1"),
      Edited("steps: 5", "\"steps\":\t'5'\t# caf\xe9"),
      Edited("batch: 8", "batch: 8.0\n  shuffle: ON\n  drop_last: 'True'"),
      absl::StrCat("$schema: job.schema.json\n", kJob),
      std::string(kJob.substr(0, kJob.size() - 1)),
      Edited("[4, 3]}", "[4, 3,],}"),
      Edited("cpu", "CPU"),
      Edited("cpu", "' Cpu '"),
      Edited("steps: 5", "steps: 5.0\nepochs: null"),
      Edited("batch: 8", "batch: +8\n  shuffle: Yes\n  eval:\n  augment: None"),
      Edited("{lr: 0.001}", "{<<: [{lr: 0.001, momentum: 1}, {lr: 7}], momentum: &zero 0}\nseed: *zero"),
      absl::StrCat(kJob, "precision: F32\nparallel: {tensor: 1, shard: none, recompute: off, auto: false}"),
      absl::StrCat("{\n\t", R"("model": {"mlp": {"widths": [4, 3]}}, "optimizer":{"sgd":{"lr":1e-3}},)",
                   "\n\t",
                   R"("data":{"train":{"tensors":{"path":"train.st"}},"batch":8},"steps":5,"device":"cpu"})"),
  };
  for (const std::string& spelling : spellings) EXPECT_EQ(Meaning(spelling), meaning) << spelling;
}

TEST_F(JobFileTest, RefusalsGiveThePlaceAndTheCause) {
  const std::pair<std::string, std::string_view> cases[] = {
      {Edited("optimizer", "optimzer"), R"(6:1: unknown key "optimzer"; did you mean "optimizer"?)"},
      {Edited("batch", "batch_size"), R"(5:3: unknown key "batch_size" in data; did you mean "batch"?)"},
      {Edited("  batch", "batch"), R"(5:1: unknown key "batch"; did you mean "data.batch"?)"},
      {Edited("sgd: {lr: 0.001}", "lr: 1"), R"(did you mean "optimizer.sgd.lr", "optimizer.adamw.lr")"},
      {Edited("sgd", "lion"), R"(7:3: unknown key "lion" in optimizer; expected sgd, adamw, )"},
      {Edited("lr: ", "lr:"), "7:9: unknown key \"lr:0.001\" in optimizer.sgd; a colon and a space"},
      {Edited("device: cpu", "steps: 6"), R"(9:1: repeated key "steps"; it was first given at 8:1)"},
      {Edited("device: cpu", "epochs: 6"), "9:1: epochs and steps exclude each other"},
      {Edited("8", "many"), R"(5:3: data.batch must be a whole number, not "many")"},
      {Edited("8", "8.5"), R"(5:3: data.batch must be a whole number, not "8.5")"},
      {Edited("8", "[8]"), "5:3: data.batch must be a whole number, not a list"},
      {Edited("8", "0"), "5:3: data.batch must be at least 1, not 0"},
      {Edited("8", "1e10"), "5:3: data.batch must be at most 2147483647, not 1e10"},
      {Edited("0.001", "nan"), R"(7:9: optimizer.sgd.lr must be a number, not "nan")"},
      {Edited("0.001", "-1"), "7:9: optimizer.sgd.lr must be at least 0, not -1"},
      {Edited("0.001", ""), "7:9: optimizer.sgd.lr must be a number, not an empty value"},
      {Edited("cpu", "gpu"), R"(9:1: device must be auto, cpu or cuda, not "gpu")"},
      {Edited("[4, 3]", "4"), "2:9: model.mlp.widths must be a list"},
      {Edited("[4, 3]", "[4]"), "2:9: model.mlp.widths must have at least 2 items, not 1"},
      {Edited("[4, 3]", "[4, 0]"), "2:21: model.mlp.widths[1] must be at least 1, not 0"},
      {Edited("{widths: [4, 3]}", "{}"), R"(2:3: missing key "model.mlp.widths")"},
      {Edited("{lr: 0.001}", "0.1"), "7:3: optimizer.sgd must be a mapping"},
      {Edited("  batch: 8\n", ""), R"(3:1: missing key "data.batch")"},
      {Edited("sgd: {lr: 0.001}", "clip_norm: 1"), "6:1: optimizer needs one of sgd, adamw"},
      {Edited("  batch", "\tbatch"), "not valid YAML"},
      {Edited("data:", "data:\u00a0"), "not valid YAML"},
      {absl::StrCat("```yaml\n", kJob), "not valid YAML"},
      {"{\n\t// A job.\n\t\"model\": {\"a\": 1}}", "2:2: not valid YAML"},
      {Edited("[4, 3]}", "[4, 3}"), "2:22: not valid YAML"},
      {Edited("cpu", "!env DEVICE"), "9:9: the tag !env is not supported"},
      {Edited("device: cpu", "---\nseed: 1"), "10:1: a second YAML document"},
      {Edited("data:", "  freeze: [*.bias]\ndata:"), "3:12: not valid YAML"},
      {Edited("sgd", "SGD"), R"(7:3: unknown key "SGD" in optimizer; keys are in lower case)"},
      {Edited("batch: 8", "batch: 8\n  drop-last: no"), R"(with _ between words: did you mean "drop_last"?)"},
      {Edited("{lr: 0.001}", "\n    lr: 0,001"), R"(not "0,001"; write numbers without commas)"},
      {Edited("0.001", "0,001"), R"(7:15: unknown key "001" in optimizer.sgd; a comma ends a value)"},
      {Edited("[4, 3]", "[4, 1,024, 3]"),
       "2:23: model.mlp.widths[2] must have no leading zero, but is 024; a comma"},
      {Edited("steps: 5", "steps: 10.000"), "8:1: steps must be written as 10 or as 10000"},
      {Edited("0.001", "1e\u22123"), R"("1e\xe2\x88\x92)"},
      {Edited("cpu", "\u201ccpu\u201d"), R"("\xe2\x80\x9c)"},
      {Edited("cpu", "cpu\u00a0"), R"(\xc2\xa0)"},
      {Edited("  batch", "\u00a0\u00a0batch"), R"(\xc2\xa0)"},
      {Edited("cpu", "cpu\xa0"), R"("cpu\xa0")"},
      {Edited("device: ", "device\uff1a"), R"(\xef\xbc\x9a)"},
      {Edited("cpu", "\uff43\uff50\uff55"), R"("\xef\xbd\x83)"},
      {Utf16(Edited("\n", "\r"), false), "not valid YAML"},
      {std::string(kJob) + std::string(4, '\0'), "not valid YAML"},
      {Edited("steps", "\ufeffsteps"), R"("\xef\xbb\xbfsteps")"},
      {Edited("8", "8 // Over all ranks."), R"("8 // Over all ranks.")"},
      {"{\n/* A job. */\n\"model\": {\"a\": 1}}", "2:1: not valid YAML"},
      {Utf16(Edited("  batch", "\tbatch"), false), "not valid YAML"},
      {Edited("  batch", "   batch"), "5:4: not valid YAML"},
      {Edited("train.st", R"("C:\Users\me")"), "not valid YAML"},
      {Edited("train.st", "a-{0..3}.st"), "not valid YAML"},
      {"model:\n  mlp: {widths: [4, 3]}\n  weights: 'a.st\nseed: 1\n", "not valid YAML"},
      {"{\\rtf1\\ansi{\\fonttbl}\nmodel:\\\n}", "not valid YAML"},
      {"&a {model: *a}", "1:12: an alias cannot be inside its own anchor"},
      {"# nothing\n", "1:1: a job is a mapping"},
      {",", "1:1: not valid YAML"},
      {std::string(5000, '['), "nested too deeply"},
  };
  for (const auto& [text, message] : cases) EXPECT_TRUE(Refuses(Read(text).status(), {"job.yaml:", message}));
  EXPECT_TRUE(Refuses(Read(std::string(2 << 20, ' ')).status(), {"job.yaml", "at most"}));
}

TEST_F(JobFileTest, ATildeIsTheHomeFolder) {
  const std::string home = std::getenv("HOME") == nullptr ? "" : std::getenv("HOME");
  setenv("HOME", (here() + "/home").c_str(), /*replace=*/1);
  EXPECT_EQ(Meaning(Edited("train.st", "~/train.st")), Meaning(Edited("train.st", "home/train.st")));
  setenv("HOME", home.c_str(), /*replace=*/1);
}

TEST_F(JobFileTest, LinesAreCountedAlikeInEveryEncoding) {
  const std::string wrong = absl::StrReplaceAll(Edited("cpu", "gpu"), {{"\n", "\r\n"}});
  for (const std::string& text : {"\xef\xbb\xbf" + wrong, Utf16(wrong, false)}) {
    EXPECT_TRUE(Refuses(Read(text).status(), {"job.yaml:9:1: "}));
  }
}

TEST_F(JobFileTest, AcceptsTransformersImagesPrecisionsAndParallelism) {
  for (const std::string change :
       {"model.vit={}", "model.gpt2.layers=2", "data.train.tokens={path: a, format: uint32}",
        "precision=bf16", "parallel.tensor=2", "parallel.pipeline=2", "parallel.micro_batches=2",
        "parallel.shard=optimizer", "parallel.recompute=true", "parallel.auto=true",
        "data.train.image_folder.path=a", "data.eval.webdataset.shards=a", "data.augment=swin",
        "data.threads=2", "data.image.size=32", "label_smoothing=0.1"}) {
    EXPECT_EQ(Read(kJob, {change}).status(), absl::OkStatus());
    EXPECT_NE(Meaning(kJob, {change}), Meaning(kJob));
  }
}

TEST_F(JobFileTest, OverridesReplaceValuesAndRivals) {
  EXPECT_EQ(Meaning(kJob, {"data.batch=3", "data.batch=16"}), Meaning(Edited("8", "16")));
  EXPECT_EQ(Meaning(kJob, {"model.mlp.widths=[5, 2]"}), Meaning(Edited("[4, 3]", "[5, 2]")));
  EXPECT_EQ(Meaning(kJob, {"epochs=2"}), Meaning(Edited("steps: 5", "epochs: 2")));
  EXPECT_EQ(Meaning(kJob, {"optimizer.adamw.lr=0.001"}), Meaning(Edited("sgd", "adamw")));
  EXPECT_EQ(Meaning(kJob, {"optimizer.sgd.momentum=1", "optimizer.sgd={lr: 2}"}),
            Meaning(Edited("0.001", "2")));
  EXPECT_EQ(Meaning(kJob, {"model.weights=a", "model.weights=null"}), Meaning(kJob));
  EXPECT_EQ(Meaning(kJob, {"data.batch=x"}),
            R"(--set data.batch=x: data.batch must be a whole number, not "x")");
  EXPECT_TRUE(Refuses(Read(kJob, {"data.bacth=1"}).status(), {"--set data.bacth=1: ", "mean \"batch\""}));
  EXPECT_TRUE(Refuses(Read(kJob, {"steps"}).status(), {"KEY=VALUE"}));
  EXPECT_TRUE(Refuses(Read(kJob, {"steps.a=1"}).status(), {"steps has no keys"}));
}

TEST_F(JobFileTest, LaterErrorsQuoteTheKeysPlace) {
  const absl::StatusOr<JobFile> file = Read(kJob, {"data={train: {synthetic: {shape: [4]}}, batch: 1}"});
  ASSERT_TRUE(file.ok()) << file.status();
  EXPECT_EQ(file->places.Blame("optimizer.sgd.lr", absl::InvalidArgumentError("no")).message(),
            "job.yaml:7:9: optimizer.sgd.lr: no");
  EXPECT_EQ(file->places.Of("model.freeze[3]"), "job.yaml:1:1");
  EXPECT_TRUE(file->places.Of("data.train.tensors.path").starts_with("--set data="));
}

TEST_F(JobFileTest, TheFilledInJobReadsBackFromAnotherFolder) {
  const absl::StatusOr<JobFile> file =
      JobFile::Read(WriteBytes("my \"jobs\" é/job.yaml", kJob),
                    {"model.weights=w.st", "model.freeze=['*.bias', 'null', 'a: #b']",
                     "optimizer.sgd.lr=1.2345678901234e-7",
                     "optimizer.schedule.cosine=", "parallel.memory_limit=8GiB", "seed=9007199254740993"});
  ASSERT_TRUE(file.ok()) << file.status();
  EXPECT_EQ(file->job.data().train().tensors().path(), here() + "/my \"jobs\" é/train.st");
  EXPECT_EQ(file->job.model().weights(), here() + "/w.st");

  const absl::StatusOr<JobFile> again = JobFile::Read(WriteBytes("out/job.yaml", ToYaml(file->job)));
  ASSERT_TRUE(again.ok()) << again.status();
  EXPECT_EQ(ToYaml(again->job), ToYaml(file->job));
  EXPECT_EQ(again->job.data().train().tensors().path(), file->job.data().train().tensors().path());
  EXPECT_EQ(again->job.model().freeze(2), "a: #b");
  EXPECT_EQ(again->job.optimizer().sgd().lr(), 1.2345678901234e-7);
  EXPECT_EQ(again->job.parallel().memory_limit(), int64_t{8} << 30);
  EXPECT_EQ(again->job.seed(), 9007199254740993);
}

TEST_F(JobFileTest, DamagedJobsAreReadOrRefused) {
  constexpr std::string_view kLetters = "{}[]:,&*!?-|>'\"#% \t\n\xff";
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int round = 0; round < 2000; ++round) {
    std::string text(kJob);
    for (int change = 0; change <= round % 4; ++change) {
      const size_t at = random() % text.size();
      text[at] = kLetters[random() % kLetters.size()];
    }
    const absl::Status status = Read(text).status();
    EXPECT_TRUE(status.ok() || Refuses(status, {"job.yaml:"})) << text;
  }
}

TEST(ScalarsTest, ByteCountsTakeDecimalAndBinaryUnits) {
  EXPECT_EQ(ParseByteCount("8GiB"), 8589934592);
  EXPECT_EQ(ParseByteCount("1.5 gb"), 1500000000);
  EXPECT_EQ(ParseByteCount("512Mi"), 536870912);
  EXPECT_EQ(ParseByteCount("100 B"), 100);
  EXPECT_EQ(ParseByteCount("1_000"), 1000);
  for (const char* text : {"8G", "GiB", "8 bits", "1e30GB", ""})
    EXPECT_EQ(ParseByteCount(text), std::nullopt);
}

}  // namespace
}  // namespace sluice
