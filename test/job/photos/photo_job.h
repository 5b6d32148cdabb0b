#pragma once

#include <initializer_list>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "job/setup/job_setup.h"
#include "test/job/api/support.h"
#include "test/job/files/scratch.h"
#include "test/job/photos/pictures.h"
#include "tools/cli/commands/commands.h"

namespace sluice::test {

using Overrides = std::vector<std::string>;

inline constexpr char kResNet[] = "model={resnet: {depth: 18, blocks: [1], width: 4, stem: cifar}}";
inline constexpr char kEvaluated[] = "data.eval={image_folder: {path: photos}}";

// Twelve images in three classes. The model has no batch norm, so ranks change nothing.
class PhotoJob : public ScratchTest {
 protected:
  void SetUp() override {
    ScratchTest::SetUp();
    WritePhotos("photos", {"a", "b", "c"}, 4);
    WriteBytes("job.yaml", R"(
model: {mlp: {widths: [192, 3]}}
data: {train: {image_folder: {path: photos}}, batch: 4, image: {size: 8}}
optimizer: {sgd: {lr: 0.01, momentum: 0.9}}
steps: 6
device: cpu
threads: 1
)");
  }

  static JobSetup Load(const Overrides& overrides, const Cluster& cluster = {}) {
    return Must(JobSetup::Load({"job.yaml", overrides}, cluster));
  }

  static Tensors Batch(const Dataset& data, int64_t step) {
    Tensors rows = data.NewRows(data.batches().Size(step));
    Must(data.Read(step, 0, rows));
    return rows;
  }

  // Rank 0's status. The others must have the same code.
  absl::Status Train(const Overrides& overrides, int ranks = 1, bool resume = false) {
    std::vector<absl::Status> statuses(ranks);
    testing::internal::CaptureStdout();
    OnRanks(ranks, [&](const Cluster& cluster) {
      statuses[cluster.rank()] =
          RunJob({"job.yaml", overrides}, {.folder = "out", .overwrite = !resume, .resume = resume}, cluster);
    });
    printed_ = testing::internal::GetCapturedStdout();
    for (const absl::Status& status : statuses) EXPECT_EQ(status.code(), statuses[0].code()) << status;
    return statuses[0];
  }

  Tensors Trained(const Overrides& overrides, int ranks = 1, bool resume = false) {
    Must(Train(overrides, ranks, resume));
    return Must(LoadSafetensors("out/model.safetensors"));
  }

  // By the last run.
  const std::string& printed() const { return printed_; }

 private:
  std::string printed_;
};

inline int Occurrences(std::string_view text, std::string_view part) {
  int count = 0;
  for (size_t at = text.find(part); at != std::string_view::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

}  // namespace sluice::test
