// Resuming, unreadable images, and what a run reports.
#include <cstdlib>
#include <filesystem>
#include <latch>
#include <numeric>
#include <thread>

#include "absl/strings/str_split.h"
#include "job/data/thread_team.h"
#include "job/train/data_wait.h"
#include "nlohmann/json.hpp"
#include "test/job/photos/photo_job.h"

namespace sluice::test {
namespace {

constexpr char kSkip[] = "data.image.skip_unreadable=true";

// From the rows that have the key `kind`.
std::vector<double> Metric(const char* kind, const char* name) {
  std::vector<double> values;
  const std::string text = ReadBytes("out/metrics.jsonl");
  for (const std::string_view line : absl::StrSplit(text, '\n', absl::SkipEmpty())) {
    const nlohmann::json row = nlohmann::json::parse(line);
    if (row.contains(kind)) values.push_back(row.at(name));
  }
  return values;
}

TEST_F(PhotoJob, AResumedRunHasTheSameBits) {
  const auto job = [](const char* steps, const char* threads) {
    return Overrides{kResNet, "data.augment=swin", "checkpoint.keep=1", steps, threads};
  };
  const Tensors expected = Trained(job("steps=20", "data.threads=2"));
  Must(Train(job("steps=7", "data.threads=1")));
  EXPECT_TRUE(Near(Trained(job("steps=20", "data.threads=3"), 1, /*resume=*/true), expected, 0));
  EXPECT_TRUE(Mentions(printed(), {"resuming from", "trained 13 steps"}));
}

TEST_F(PhotoJob, ResumingNoticesOtherImagesClassesAndAugmentation) {
  Must(Train({"checkpoint.keep=1", "steps=2"}));
  const auto resume = [&](const std::string& change) {
    return Train({"checkpoint.keep=1", change}, 1, true);
  };
  EXPECT_TRUE(Refused(resume("data.augment=swin"), {"data.augment is swin here, but none"}));
  EXPECT_TRUE(Refused(resume("data.image.resize=12"), {"data.image.resize"}));
  std::filesystem::rename("photos/c/3.bmp", "photos/c/4.bmp");
  EXPECT_TRUE(Refused(resume("steps=3"), {"data.train.images"}));
  std::filesystem::rename("photos/c/4.bmp", "photos/c/3.bmp");
  std::filesystem::rename("photos/c", "photos/d");
  EXPECT_TRUE(Refused(resume("steps=3"), {"data.train.classes"}));
  std::filesystem::rename("photos/d", "photos/c");

  WriteBytes("photos/a/0.bmp", GreyBmp(0));
  std::filesystem::rename("photos", "moved");
  Must(resume("data.train.image_folder.path=moved"));
  EXPECT_TRUE(Mentions(printed(), {"data.train.values has changed"}));
}

TEST_F(PhotoJob, SkippingMayBeTurnedOnToResume) {
  const Overrides plain{kResNet, "data.image=null", "data.batch=1", "checkpoint.keep=1", "steps=1"};
  Must(Train(plain));
  Overrides skipping = plain;
  skipping.emplace_back(kSkip);
  Must(Train(skipping, 1, /*resume=*/true));
  EXPECT_TRUE(Mentions(printed(), {"skip_unreadable has changed from false to true"}));
}

TEST_F(PhotoJob, RanksMustHaveTheSameImagesButNotTheSameThreads) {
  WritePhotos("copy", {"a", "b", "c"}, 4);
  const auto compare = [](const std::function<void(const absl::Status&)>& check) {
    OnRanks(2, [&](const Cluster& cluster) {
      const Overrides other{"data.train.image_folder.path=copy", "data.threads=3"};
      check(JobSetup::Load({"job.yaml", cluster.rank() == 0 ? Overrides() : other}, cluster).status());
    });
  };
  compare([](const absl::Status& status) { EXPECT_TRUE(status.ok()) << status; });
  std::filesystem::rename("copy/c/3.bmp", "copy/c/4.bmp");
  compare([](const absl::Status& status) { EXPECT_TRUE(Refused(status, {"data.train.images", "rank 1"})); });
}

TEST_F(PhotoJob, ABadImageStopsEveryRankWithItsPath) {
  EXPECT_TRUE(Refused(Train({"data.image.max_pixels=479", "data.shuffle=false"}), {"photos/a/0.bmp", "479"}));
  WriteBytes("photos/b/2.bmp", NoisyBmp(0).substr(0, 700));
  EXPECT_TRUE(Refused(Train({"data.shuffle=false"}, 2), {"photos/b/2.bmp"}));
  EXPECT_FALSE(std::filesystem::exists("out/model.safetensors"));
  for (const char* later : {"photos/b/3.bmp", "photos/c/0.bmp"}) WriteBytes(later, "");
  EXPECT_TRUE(Refused(Train({"data.shuffle=false", "data.batch=12", "data.threads=8"}), {"photos/b/2.bmp"}));
}

TEST_F(PhotoJob, ABadImageCostsNoStepOnAnyLayout) {
  const std::string good = ReadBytes("photos/c/3.bmp");
  for (const char* layout : {"parallel={}", "parallel={shard: parameters}", "parallel={pipeline: 2}"}) {
    const Overrides job{kResNet, "model.resnet.blocks=[1, 1]", "data.shuffle=false", "data.augment=crop_flip",
                        layout};
    const Tensors expected = Trained(job, 2);
    WriteBytes("photos/c/3.bmp", "");
    EXPECT_TRUE(Refused(Train(job, 2), {"photos/c/3.bmp", "newest checkpoint: out/checkpoints/step-2"}));
    WriteBytes("photos/c/3.bmp", good);
    EXPECT_TRUE(Near(Trained(job, 2, /*resume=*/true), expected, 0)) << layout;
    EXPECT_TRUE(Mentions(printed(), {"data.train.contents has changed", "trained 4 steps"}));
  }
}

TEST_F(PhotoJob, BadEvaluationImagesCostNoStep) {
  WritePhotos("val", {"a"}, 1);
  WriteBytes("val/a/0.bmp", "");
  for (const char* skips : {"data.image.skip_unreadable=false", kSkip}) {
    EXPECT_TRUE(Refused(Train({"data.eval={image_folder: {path: val}}", "eval_every=4", skips}, 2),
                        {"val", "newest checkpoint: out/checkpoints/step-4"}));
  }
}

TEST_F(PhotoJob, AnImageThatChangesDuringARunIsNamedAndNeverSkipped) {
  const JobSetup setup = Load({kSkip, "data.batch=12"});
  const std::string bytes = ReadBytes("photos/c/3.bmp");
  WriteBytes("photos/c/3.bmp", bytes);
  Batch(setup.train(), 0);
  WriteBytes("photos/c/3.bmp", ReadBytes("photos/a/0.bmp"));
  EXPECT_TRUE(Refused(setup.train().Read(1, 0, setup.train().NewRows(12)), {"photos/c/3.bmp changed while"}));
}

// With all images alike, batch norm must find the statistics that it finds without the bad one.
TEST_F(PhotoJob, ASkippedImageLeavesBatchNormsStatisticsAlone) {
  for (const auto& file : std::filesystem::recursive_directory_iterator("photos")) {
    if (file.is_regular_file()) WriteBytes(file.path(), NoisyBmp(0));
  }
  const Overrides job{kResNet, kSkip, "optimizer.sgd.lr=0"};
  const Tensors expected = Trained(job);
  WriteBytes("photos/b/2.bmp", "");
  EXPECT_TRUE(Near(Trained(job), expected, 1e-6));
}

TEST(ThreadTeam, GivesTheFirstItemsErrorAlthoughItCameLast) {
  const std::unique_ptr<ThreadTeam> team = Must(ThreadTeam::Start(2));
  std::latch second_began(1);
  const absl::Status status = team->Run(2, [&](int /*member*/, int64_t item) {
    if (item == 1) {
      second_began.count_down();
    } else {
      second_began.wait();
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
    return absl::InvalidArgumentError(absl::StrCat(item));
  });
  EXPECT_EQ(status.message(), "0");
  std::vector<int> runs(100);
  Must(team->Run(100, [&](int /*member*/, int64_t item) {
    ++runs[item];
    return absl::OkStatus();
  }));
  EXPECT_EQ(runs, std::vector<int>(100, 1));
}

TEST_F(PhotoJob, SkippedImagesAreCountedOverRanksAndWarnedOfOnce) {
  WriteBytes("photos/b/2.bmp", NoisyBmp(0).substr(0, 700));
  WriteBytes("photos/c/0.bmp", "");
  const Tensors expected = Trained({kSkip, kEvaluated});
  EXPECT_TRUE(Near(Trained({kSkip, kEvaluated}, 4), expected, 1e-5));
  for (const char* name : {"photos/b/2.bmp", "photos/c/0.bmp"}) EXPECT_EQ(Occurrences(printed(), name), 1);
  EXPECT_TRUE(Mentions(printed(), {" of 10)", "skipped 6 samples of 2 unreadable images"}));
  const std::vector<double> skipped = Metric("loss", "skipped");
  EXPECT_EQ(std::reduce(skipped.begin(), skipped.end()), 4);
  EXPECT_EQ(Metric("eval_loss", "skipped"), std::vector<double>{2});
  EXPECT_EQ(Metric("eval_loss", "count"), std::vector<double>{10});
}

TEST_F(PhotoJob, ASkippedImageTeachesNothing) {
  const Overrides whole{kSkip, "data.batch=12", "data.drop_last=false"};
  WriteBytes("photos/b/2.bmp", "");
  const Tensors skipping = Trained(whole);
  std::filesystem::remove("photos/b/2.bmp");
  EXPECT_TRUE(Near(skipping, Trained(whole), 1e-5));
}

TEST_F(PhotoJob, SkippingEverythingIsNoSuccess) {
  const std::string tiny = "data.image.max_pixels=1";
  EXPECT_TRUE(Refused(Train({kSkip, tiny}, 2), {"photos", "every image of an epoch"}));
  EXPECT_TRUE(Refused(Train({kSkip, tiny, "steps=2"}, 2), {"every image of the run"}));
  EXPECT_FALSE(std::filesystem::exists("out/model.safetensors"));
  EXPECT_TRUE(Refused(Train({kSkip, tiny, kEvaluated, "steps=0"}, 2),
                      {"data.eval", "every image of the evaluation"}));
  for (const bool data_only : {false, true})
    EXPECT_TRUE(Refused(BenchJob({"job.yaml", {kSkip, tiny}}, data_only, {}), {"every image"}));
}

TEST_F(PhotoJob, AMisspeltInstructionSetIsNoFaultOfTheImages) {
  setenv("SLUICE_CPU_ISA", "avx", 1);
  const absl::Status status = BenchJob({"job.yaml", {kSkip}}, /*data_only=*/true, {});
  unsetenv("SLUICE_CPU_ISA");
  EXPECT_TRUE(status.message().starts_with("SLUICE_CPU_ISA is \"avx\"")) << status;
}

TEST(DataWait, CountsOnlyTheLoadingSinceTheLastStep) {
  constexpr std::chrono::milliseconds kPause(5);
  StepRequest request{.load = [&](int64_t /*first_row*/, const Tensors& /*rows*/) {
    std::this_thread::sleep_for(kPause);
    return absl::OkStatus();
  }};
  const DataWait wait(request);
  for (const int64_t first_row : {0, 1}) Must(request.load(first_row, {}));
  std::this_thread::sleep_for(kPause);
  EXPECT_GE(wait.WithinLast(1e9), 9.9);
  EXPECT_EQ(wait.WithinLast(4), 0);
}

TEST(Progress, SaysWhenTrainingWaitsAndSuggestsOnce) {
  const auto lines = [](double waiting_ms) {
    testing::internal::CaptureStdout();
    Progress progress(0, 30, 0, "more threads");
    for (int step = 1; step <= 30; ++step) progress.Step(step, 1, 0, 0, 100, step == 1 ? 100 : waiting_ms);
    return testing::internal::GetCapturedStdout();
  };
  EXPECT_EQ(Occurrences(lines(5), "waiting"), 0);
  EXPECT_TRUE(Mentions(lines(40), {"left  waiting for data 40%"}));
  EXPECT_EQ(Occurrences(lines(40), "more threads"), 1);
}

TEST_F(PhotoJob, SmoothingChangesOnlyTheTrainingLoss) {
  const auto losses = [&](const char* smoothing) {
    Must(Train({kEvaluated, "optimizer.sgd.lr=0", smoothing}));
    return std::pair(Metric("loss", "loss"), Metric("eval_loss", "eval_loss"));
  };
  const auto plain = losses("label_smoothing=0");
  const auto smooth = losses("label_smoothing=0.5");
  EXPECT_NE(smooth.first, plain.first);
  EXPECT_EQ(smooth.second, plain.second);
}

}  // namespace
}  // namespace sluice::test
