// Images with masks, and sluice preview.
#include <png.h>

#include <filesystem>

#include "job/data/image/decoder.h"
#include "job/setup/job_setup.h"
#include "test/job/recipes/recipe.h"
#include "tools/cli/commands/commands.h"

namespace sluice::test {
namespace {

constexpr int kSourceWidth = 90;
constexpr int kSourceHeight = 60;

// Four regions, with no symmetry.
int LabelAt(int x, int y) { return (x < 35 ? 0 : 1) + (y < 22 ? 0 : 2); }

// `value` gives each channel of each pixel, or its place in a palette.
void WritePng(const std::string& path, uint32_t format, const std::function<int(int x, int y)>& value,
              int width = kSourceWidth) {
  png_image png{.version = PNG_IMAGE_VERSION,
                .width = static_cast<uint32_t>(width),
                .height = kSourceHeight,
                .format = format};
  const std::vector<uint8_t> palette{9, 9, 9, 200, 0, 0, 0, 200, 0, 0, 0, 200};
  if ((format & PNG_FORMAT_FLAG_COLORMAP) != 0) png.colormap_entries = 4;
  std::string pixels;
  for (int i = 0; i < width * kSourceHeight; ++i) {
    const int level = value(i % width, i / width);
    for (uint32_t channel = 0; channel < PNG_IMAGE_PIXEL_CHANNELS(format); ++channel)
      pixels.append(reinterpret_cast<const char*>(&level), PNG_IMAGE_PIXEL_COMPONENT_SIZE(format));
  }
  WriteBytes(path, "");
  ASSERT_NE(png_image_write_to_file(&png, path.c_str(), 0, pixels.data(), 0, palette.data()), 0);
}

class Masks : public Recipe {
 protected:
  void SetUp() override {
    Recipe::SetUp();
    // Palette indices of 2 bits, and grey levels of 8 and of 16.
    for (int i = 0; const uint32_t format :
                    std::vector<uint32_t>{PNG_FORMAT_RGB_COLORMAP, PNG_FORMAT_GRAY, PNG_FORMAT_LINEAR_Y}) {
      const std::string name = "/a/" + std::to_string(i++) + ".png";
      WritePng("images" + name, PNG_FORMAT_RGB, [](int x, int y) { return 80 * LabelAt(x, y); });
      WritePng("masks" + name, format, LabelAt);
    }
    // The model has 3 classes, and is told to ignore the fourth.
    WriteBytes("masks.yaml", R"(
model: {onnx: {path: files/unet.onnx}}
data:
  train: &all {image_folder: {path: images, masks: masks/}}
  eval: *all
  batch: 3
  image: {mean: [0], std: [1]}
loss: [{kind: cross_entropy, ignore: 3}, {kind: dice, ignore: 3}]
optimizer: {adam: {lr: 0.03}}
steps: 2
device: cpu
threads: 1
)");
  }
};

TEST_F(Masks, FollowTheirImagesThroughEveryAugmentation) {
  using enum sources::ImageOptions::Augment;
  for (sources::ImageOptions options :
       {sources::ImageOptions(), {.augment = kCropFlip}, {.augment = kCropFlip, .padding = 9}}) {
    options.size = 40;
    options.width = 48;
    options.mean = {0};
    options.std = {1};
    const std::shared_ptr<StockSource> source =
        StockSource::Of(Must(sources::ImagesWithMasks("images", "masks", options)));
    Must(source->Load({}));
    std::set<std::vector<double>> seen;
    int64_t padded = 0;
    for (int epoch = 0; epoch < 8; ++epoch) {
      const Tensors rows{{"input", Tensor(DType::kF32, {3, 40, 48, 3})},
                         {"target", Tensor(DType::kI64, {3, 40, 48})}};
      Must(source->Read(std::vector<int64_t>{0, 1, 2}, epoch, rows));
      const std::vector<double> labels = *seen.insert(ValuesOf(rows.at("target"))).first;
      int64_t blurred = 0;
      for (size_t i = 0; i < labels.size(); ++i) {
        padded += labels[i] == kIgnoredTarget ? 1 : 0;
        // Only at a region's edge is a pixel a blend of two levels, and then mostly of its own.
        blurred += std::abs(rows.at("input").At(3 * static_cast<int64_t>(i)) * 255 / 80 -
                            std::max(labels[i], 0.0)) > 0.6
                       ? 1
                       : 0;
      }
      EXPECT_LT(blurred, std::ssize(labels) / 40);
    }
    EXPECT_EQ(seen.size(), options.augment == kNone ? 1 : 8);
    EXPECT_EQ(padded > 0, options.padding.has_value());
  }
}

TEST_F(Masks, OfTwoClassesMayBeBlackAndWhite) {
  const auto labels = [](const ColumnUse& use) -> absl::StatusOr<std::set<double>> {
    const std::shared_ptr<StockSource> source =
        StockSource::Of(Must(sources::ImagesWithMasks("images", "masks", {.size = 40})));
    Must(source->Load({.uses = {{kTarget, use}}}));
    const Tensor masks(DType::kI64, {1, 40, 40});
    if (absl::Status status = source->Read(std::vector<int64_t>{1}, 0, {{kTarget, masks}}); !status.ok())
      return status;
    const std::vector<double> values = ValuesOf(masks);
    return std::set(values.begin(), values.end());
  };
  WritePng("masks/a/1.png", PNG_FORMAT_GRAY, [](int x, int y) { return LabelAt(x, y) % 2 * 255; });
  EXPECT_EQ(Must(labels({.classes = 2})), (std::set<double>{0, 1}));
  EXPECT_EQ(Must(labels({.classes = 2, .ignore = 255})), (std::set<double>{0, 255}));
  EXPECT_TRUE(Refused(labels({.classes = 3}).status(), {"the label 255"}));
  WritePng("masks/a/1.png", PNG_FORMAT_GRAY,
           [](int x, int y) { return LabelAt(x, y) > 1 ? 255 : LabelAt(x, y); });
  EXPECT_TRUE(Refused(labels({.classes = 2}).status(), {"the label 255", "ignore: 255"}));
}

TEST_F(Masks, TrainASegmenter) {
  Must(Run("masks", {"steps=150"}, 2));
  EXPECT_GT(RowsWith("out", "miou").at(0)["miou"], 0.9);
}

TEST_F(Masks, AreRefusedByNameIfTheyDoNotFit) {
  EXPECT_TRUE(Refused(Run("masks", {"loss=dice"}), {"masks/a/", "the label 3", "ignore: 3"}));
  EXPECT_TRUE(Refused(Run("masks", {"data.augment=swin"}), {"data.augment", "masks"}));
  WritePng("masks/a/1.png", PNG_FORMAT_RGB, LabelAt);
  EXPECT_TRUE(Refused(Run("masks"), {"masks/a/1.png", "RGB"}));
  WritePng("masks/a/1.png", PNG_FORMAT_GRAY, LabelAt, 80);
  EXPECT_TRUE(Refused(Run("masks"), {"masks/a/1.png", "80x60", "90x60"}));
  std::filesystem::remove("masks/a/1.png");
  EXPECT_TRUE(Refused(Run("masks"), {"images/a/1.png has no mask", "masks/a/1.png"}));
}

TEST_F(Masks, StandBesideTheirImagesInAPreview) {
  testing::internal::CaptureStdout();
  Must(PreviewJob({"masks.yaml"}, /*evaluation=*/true, "sheet.png"));
  EXPECT_TRUE(Mentions(testing::internal::GetCapturedStdout(),
                       {"target: i64[3,6,8]", "input and target of 3 samples"}));
  const std::string file = ReadBytes("sheet.png");
  image::Decoder decoder({});
  ASSERT_EQ(Must(decoder.Open(file)), (image::Size{6 * 8 + 5 * 2, 6}));
  const uint8_t* last_row = Must(decoder.Decode({0, 0, 58, 6})).pixels.row(5);
  EXPECT_EQ(std::vector(last_row, last_row + 3), (std::vector<uint8_t>{160, 160, 160}));
  EXPECT_EQ(std::vector(last_row + 30, last_row + 33), (std::vector<uint8_t>{0, 128, 0}));
  EXPECT_TRUE(Refused(PreviewJob({"masks.yaml"}, false, "images/a/0.png"), {"--output"}));
}

TEST_F(Recipe, PreviewMarksTheTokensThatAreTrained) {
  Must(SaveSafetensors("text.safetensors",
                       {{"input", Tensor::Of<int64_t>({1, 4}, {'a', 'b', 'c', '\n'})},
                        {"target", Tensor::Of<int64_t>({1, 4}, {-100, 'c', '\n', -100})}}));
  testing::internal::CaptureStdout();
  Must(PreviewJob({"gpt2.yaml",
                   {"model={gpt2: {vocab: 256, width: 12}}",
                    "data={train: {tensors: {path: text.safetensors}}, batch: 1}", "optimizer={sgd: {}}"}},
                  false, "sheet.png"));
  EXPECT_TRUE(Mentions(testing::internal::GetCapturedStdout(), {"0: ab[[c\\n]]\n"}));
  EXPECT_FALSE(std::filesystem::exists("sheet.png"));
}

}  // namespace
}  // namespace sluice::test
