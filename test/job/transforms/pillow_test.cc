// Pixels against Pillow's, through timm and torchvision.
#include <gtest/gtest.h>

#include <set>

#include "job/data/image/transforms/rand_augment.h"
#include "test/job/transforms/support.h"

namespace sluice::image::test {
namespace {

constexpr Colour kFill = {124, 116, 104};

// Fixed-point weights now and then round the other way.
void ExpectClose(const Picture& actual, const Case& test, double mean) {
  const Difference difference = Compare(actual, test.expected);
  EXPECT_LE(difference.largest, 1) << test.name;
  if (actual.size.pixels() > 100) {
    EXPECT_LE(difference.mean, mean) << test.name;
  }
}

TEST(Pillow, EveryOperationAgrees) {
  std::set<int> seen;
  for (Case& test : Cases("augment")) {
    std::string image;
    int filter = 0;
    int index = 0;
    Augmentation augmentation{};
    ASSERT_TRUE(test.arguments >> image >> filter >> index >> augmentation.magnitude >>
                augmentation.negative);
    augmentation.operation = static_cast<Operation>(index);
    seen.insert(index);
    for (const PixelLoops* loops : AllLoops()) {
      Picture picture(Expected("image " + image));
      Augmenter(*loops, static_cast<Filter>(filter), kFill).Apply(augmentation, picture.view());
      if (augmentation.operation == Operation::kRotate || augmentation.operation >= Operation::kShearX) {
        ExpectClose(picture, test, 0.1);
      } else {
        EXPECT_EQ(picture.bytes, test.expected.bytes) << test.name;
      }
    }
  }
  EXPECT_EQ(seen.size(), kOperations);
}

TEST(Pillow, ResizedCropsAgree) {
  for (Case& test : Cases("resize")) {
    std::string image;
    int filter = 0;
    int left = 0;
    int top = 0;
    int right = 0;
    int bottom = 0;
    ASSERT_TRUE(test.arguments >> image >> filter >> left >> top >> right >> bottom);
    for (const PixelLoops* loops : AllLoops()) {
      ExpectClose(CropAndResize(*loops, static_cast<Filter>(filter), Picture(Expected("image " + image)),
                                {left, top, right - left, bottom - top}, test.expected.size, false),
                  test, 0.03);
    }
  }
}

std::string FileOf(const std::string& image) {
  if (image == "jpeg") return Jpeg();
  if (image != "thread") return Bmp(Picture(Expected("image " + image)));
  Picture thread(Size{1, 30000});
  for (size_t i = 0; i < thread.bytes.size(); ++i) thread.bytes[i] = i * 37 % 251;
  return Bmp(thread);
}

// The JPEG is ten times the output's size, so it would differ if it were decoded at a reduced scale.
TEST(Pillow, CentreCropsAgree) {
  for (Case& test : Cases("centre")) {
    std::string image;
    int filter = 0;
    Recipe recipe{.size = test.expected.size};
    ASSERT_TRUE(test.arguments >> image >> filter >> recipe.resize);
    recipe.filter = static_cast<Filter>(filter);
    ExpectClose(Prepared(recipe, FileOf(image), 0), test, 0.03);
  }
}

}  // namespace
}  // namespace sluice::image::test
