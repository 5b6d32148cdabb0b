#include "test/job/finetuning/fixture.h"

#include <filesystem>

#include "absl/strings/str_cat.h"

namespace sluice::test {

void WriteBmp(const std::string& path, std::array<uint8_t, 3> rgb) {
  constexpr int kWidth = 12;
  constexpr int kHeight = 10;
  constexpr int kHeader = 54;
  std::string bytes = "BM";
  for (const int32_t word :
       {kHeader + 3 * kWidth * kHeight, 0, kHeader, 40, kWidth, kHeight, 1 | 24 << 16, 0, 0, 0, 0, 0, 0})
    bytes.append(reinterpret_cast<const char*>(&word), sizeof word);
  for (int pixel = 0; pixel < kWidth * kHeight; ++pixel) bytes.append(rgb.rbegin(), rgb.rend());
  WriteBytes(path, bytes);
}

void FineTuning::SetUp() {
  ScratchTest::SetUp();
  WriteBytes("job.yaml", R"(
model: {resnet: {depth: 18, blocks: [1, 1], width: 4, stem: small}}
data: {train: {image_folder: {path: photos}}, batch: 6, image: {size: 8}}
optimizer: {adamw: {lr: 0.02}}
steps: 0
device: cpu
threads: 1
)");
  WriteBytes("model.yaml",
             "{model: {resnet: {depth: 18, blocks: [1, 1], width: 4, stem: small}}, threads: 1}");
  for (const uint8_t level : {180, 250}) {
    WriteBmp(absl::StrCat("photos/red/", int{level}, ".bmp"), {level, 0, 0});
    WriteBmp(absl::StrCat("photos/green/", int{level}, ".bmp"), {0, level, 0});
    WriteBmp(absl::StrCat("photos/blue/", int{level}, ".bmp"), {0, 0, level});
  }
}

absl::Status FineTuning::Train(const Overrides& overrides, const RunOptions& flags) {
  testing::internal::CaptureStdout();
  absl::Status status = RunJob({"job.yaml", overrides}, flags, {});
  out_ = testing::internal::GetCapturedStdout();
  return status;
}

absl::Status FineTuning::Infer(const std::string& input, const Overrides& overrides, const std::string& job,
                               const std::string& output) {
  testing::internal::CaptureStdout();
  testing::internal::CaptureStderr();
  absl::Status status = InferJob({job, overrides}, input, output);
  err_ = testing::internal::GetCapturedStderr();
  out_ = testing::internal::GetCapturedStdout();
  return status;
}

Tensors FineTuning::Publish(int classes, Overrides overrides) {
  const char* kind = overrides.empty() ? "resnet" : "vit";
  overrides.insert(overrides.end(), {"seed=99", absl::StrCat("model.", kind, ".classes=", classes)});
  Must(Train(overrides));
  Tensors weights = Saved();
  std::filesystem::create_directory("hub");
  Must(SaveSafetensors("hub/model.safetensors", weights));
  return weights;
}

}  // namespace sluice::test
