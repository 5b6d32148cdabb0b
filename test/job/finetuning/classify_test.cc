// `sluice infer` on photographs.
#include <cmath>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "test/job/finetuning/fixture.h"

namespace sluice::test {
namespace {

constexpr char kPhoto[] = "photos/red/250.bmp";

TEST_F(FineTuning, ATrainedModelNamesEachPhotographWithoutItsTrainingFolder) {
  Must(Train({"steps=60"}));
  std::filesystem::rename("photos", "moved");
  for (const std::string job : {"job.yaml", "out/job.yaml", "model.yaml"}) {
    Must(Infer("moved", {kTrained}, job, /*output=*/""));
    const std::vector<std::string> lines = absl::StrSplit(out_, '\n', absl::SkipEmpty());
    ASSERT_EQ(lines.size(), 6 * 4) << out_;
    for (size_t i = 0; i < lines.size(); i += 4) {
      const std::string name = std::filesystem::path(lines[i]).parent_path().filename();
      EXPECT_TRUE(lines[i + 1].ends_with("  " + name)) << out_;
    }
    EXPECT_EQ(err_, "");
  }
}

TEST_F(FineTuning, PrintsTheFiveLikeliestClassesByWhateverNamesThem) {
  Tensors weights = Publish(6);
  weights["fc.weight"] = Tensor(DType::kF32, {6, 8});
  std::vector<float> bias;
  for (const float odds : {2.0F, 1.0F, 8.0F, 2.0F, 4.0F, 3.0F}) bias.push_back(std::log(odds));
  weights["fc.bias"] = Tensor::Of({6}, bias);
  Must(SaveSafetensors("hub/model.safetensors", weights));
  const auto listing = [](std::string_view names) {
    return absl::StrCat(kPhoto, "\n  0.4000  ", names.substr(2, 1), "\n  0.2000  ", names.substr(4, 1),
                        "\n  0.1500  ", names.substr(5, 1), "\n  0.1000  ", names.substr(0, 1),
                        "\n  0.1000  ", names.substr(3, 1), "\n");
  };
  Overrides job{kHub, "data.image.size=8"};
  Must(Infer(kPhoto, job, "model.yaml"));
  EXPECT_EQ(out_, listing("012345"));
  WriteBytes("hub/config.json",
             R"({"id2label": {"5": "f", "0": "a", "1": "b", "2": "c", "3": "d", "4": "e"}})");
  Must(Infer(kPhoto, job, "model.yaml"));
  EXPECT_EQ(out_, listing("abcdef"));
  WriteBytes("hub/config.json", R"({"label_names": ["g", "h", "i", "j", "k", "l"]})");
  Must(Infer(kPhoto, job, "model.yaml"));
  EXPECT_EQ(out_, listing("ghijkl"));
  job.push_back("model.class_names=" + WriteBytes("names.txt", "u\r\nv\r\nw\r\nx\r\ny\r\nz\r\n"));
  Must(Infer(kPhoto, job, "model.yaml"));
  EXPECT_EQ(out_, listing("uvwxyz"));

  WriteBytes("names.txt", "u\n\nv");
  EXPECT_TRUE(Refused(Infer(kPhoto, job, "model.yaml"), {"names.txt:2", "empty"}));
  WriteBytes("names.txt", std::string("\xFF\xFEu\0\n\0v\0", 8));
  EXPECT_TRUE(Refused(Infer(kPhoto, job, "model.yaml"), {"names.txt", "UTF-16"}));
  WriteBytes("names.txt", "u\nv");
  job.emplace_back("model.resnet.classes=6");
  EXPECT_TRUE(Refused(Infer(kPhoto, job, "model.yaml"), {"model.class_names", "2 names", "6 outputs"}));
}

TEST_F(FineTuning, AFolderGivesTheLogitsOfItsNormalisedPixelsInOrder) {
  Must(Train({"data.image={size: 6, mean: [0.25, 0.5, 0.75], std: [0.5]}"}));
  constexpr int kImages = 19;  // A whole batch and a short one.
  std::vector<float> pixels;
  for (int i = 0; i < kImages; ++i) {
    const std::array rgb{static_cast<uint8_t>(13 * i), static_cast<uint8_t>(255 - 7 * i), uint8_t{40}};
    WriteBmp(absl::StrCat("many/", 100 + i, ".bmp"), rgb);
    for (int channel = 0; channel < 3; ++channel)
      pixels.insert(pixels.end(), 36, (rgb[channel] / 255.0F - 0.25F * (channel + 1)) / 0.5F);
  }
  Must(SaveSafetensors("tensors.jpg", {{"input", Tensor::Of({kImages, 3, 6, 6}, pixels)}}));
  Must(Infer("tensors.jpg", {kTrained}, "model.yaml"));
  const Tensors expected = Logits();
  Must(Infer("many", {kTrained}, "model.yaml"));
  EXPECT_TRUE(Near(Logits(), expected, 1e-5));
  EXPECT_TRUE(Refused(Infer("tensors.jpg", {kTrained}, "model.yaml", ""), {"--output"}));
}

TEST_F(FineTuning, AnImageIsKnownByItsContent) {
  Must(Train());
  Must(Infer(WriteBytes("photo.safetensors", ReadBytes(kPhoto))));
  EXPECT_EQ(Logits().at("output").shape(), (Shape{1, 3}));
  EXPECT_TRUE(Refused(Infer(WriteBytes("note.jpg", "neither one nor the other")),
                      {"note.jpg", "not a safetensors file", "as an image"}));
}

TEST_F(FineTuning, AnUnreadablePhotographIsNamedAndMayBeSkipped) {
  Must(Train());
  WriteBytes("photos/green/half.bmp", ReadBytes(kPhoto).substr(0, 200));
  EXPECT_TRUE(Refused(Infer("photos"), {"photos/green/half.bmp"}));
  EXPECT_FALSE(std::filesystem::exists("logits.st"));
  Must(Infer("photos", {kTrained, "data.image.skip_unreadable=true"}));
  EXPECT_TRUE(Mentions(err_, {"skipped photos/green/half.bmp"}));
  EXPECT_EQ(Logits().at("output").shape(), (Shape{6, 3}));
}

TEST_F(FineTuning, InferenceWithTheTrainingJobSaysHowToPassItsResult) {
  constexpr char kAdvice[] = "--set model.weights=runs/job/model.safetensors";
  Must(Infer(kPhoto, {}));
  EXPECT_TRUE(Mentions(err_, {"untrained", kAdvice}));
  Publish(7);
  EXPECT_TRUE(Refused(Infer(kPhoto, {kHub}), {"model.weights", "7 classes", "has 3", kAdvice}));
  Publish(3);
  Must(Train({kHub}));
  Must(Infer(kPhoto, {}, "out/job.yaml"));
  EXPECT_TRUE(Mentions(err_, {"starts from", "--set model.weights=out/model.safetensors"}));
}

}  // namespace
}  // namespace sluice::test
