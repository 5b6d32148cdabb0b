// Whole recipes, from a file to the caller's buffer.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>

#include "core/base/hash.h"
#include "job/data/image/transforms/crops.h"
#include "test/job/transforms/support.h"

namespace sluice::image::test {
namespace {

Recipe Small(Recipe::Kind kind, Size size = {37, 29}, Filter filter = Filter::kBicubic) {
  return {.kind = kind, .size = size, .resize = 33, .padding = 5, .filter = filter};
}

// Sets SLUICE_CPU_ISA while it lives.
class IsaCap {
 public:
  explicit IsaCap(const char* isa) {
    if (const char* before = std::getenv(kName)) before_ = before;
    setenv(kName, isa, 1);
  }
  ~IsaCap() { setenv(kName, before_.c_str(), 1); }

 private:
  static constexpr const char* kName = "SLUICE_CPU_ISA";
  std::string before_;
};

uint64_t HashOfFloats(const Recipe& recipe, std::string_view file, int keys) {
  Preparer preparer(recipe);
  std::vector<float> values(recipe.size.pixels() * kChannels);
  uint64_t hash = StableHash("");
  for (int key = 0; key < keys; ++key) {
    EXPECT_EQ(preparer.Prepare(file, key, values.data()), absl::OkStatus());
    hash = StableHash({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)}, hash);
  }
  return hash;
}

// These are our own results. If they change, a run that is resumed by the new version sees other pixels.
TEST(Recipes, GiveThePinnedBitsWithEveryInstructionSet) {
  constexpr uint64_t kHashes[] = {0xa649461a402a7205, 0xacf20fa07ade5661, 0x5fbee84c6a4e48df,
                                  0xf2d51a33c6f95813};
  const std::string file = Bmp(Picture(Expected("image wide")));
  for (const char* isa : {"baseline", "avx2"}) {
    const IsaCap cap(isa);
    for (size_t i = 0; i < kKinds.size(); ++i) {
      EXPECT_EQ(HashOfFloats(Small(kKinds[i]), file, 200), kHashes[i]) << isa << ", recipe " << i;
    }
  }
}

TEST(Recipes, InstructionSetsAgreeAtAwkwardSizes) {
  for (const Size source : {Size{1, 1}, {2, 3}, {1, 3000}, {3000, 1}, {131, 97}}) {
    const std::string file = Bmp(NoisePicture(source));
    for (const Size size : {Size{1, 1}, {2, 5}, {11, 3}, {32, 33}}) {
      const Recipe recipe =
          Small(Recipe::Kind::kSwin, size, size.width % 2 == 0 ? Filter::kBicubic : Filter::kBilinear);
      const uint64_t widest = HashOfFloats(recipe, file, 40);
      const IsaCap cap("baseline");
      EXPECT_EQ(HashOfFloats(recipe, file, 40), widest) << source.width << " to " << size.width;
    }
  }
}

TEST(Recipes, WriteExactlyTheOutputWhateverCameBefore) {
  constexpr int kGuard = 64;
  const std::string files[] = {Bmp(NoisePicture({90, 70})), Bmp(NoisePicture({3, 40})), Jpeg()};
  for (const Recipe::Kind kind : kKinds) {
    const Recipe recipe = Small(kind);
    Preparer used(recipe);
    for (int key = 0; key < 90; ++key) {
      std::vector<uint8_t> expected = Prepared(recipe, files[key % 3], key).bytes;
      expected.insert(expected.begin(), kGuard, 7);
      expected.insert(expected.end(), kGuard, 7);
      std::vector<uint8_t> guarded(expected.size(), 7);
      ASSERT_TRUE(used.Prepare(files[key % 3], key, guarded.data() + kGuard).ok());
      ASSERT_EQ(guarded, expected) << key;
    }
  }
}

TEST(Recipes, FloatsAreTheBytesNormalisedOrTheirNoise) {
  const Recipe recipe = Small(Recipe::Kind::kSwin);
  const std::string file = Bmp(NoisePicture({50, 40}));
  Preparer preparer(recipe);
  Picture picture(recipe.size);
  constexpr float kGuard = 99;
  int erasures = 0;
  for (int key = 0; key < 20; ++key) {
    const Box box = preparer.Prepare(file, key, picture.bytes.data()).value();
    erasures += box.width > 0;
    std::vector<float> values(picture.bytes.size() + 2, kGuard);
    ASSERT_TRUE(preparer.Prepare(file, key, &values[1]).ok());
    EXPECT_EQ(values.front(), kGuard);
    EXPECT_EQ(values.back(), kGuard);
    for (int i = 0; i < std::ssize(picture.bytes); ++i) {
      const int x = i / kChannels % recipe.size.width - box.left;
      const int y = i / kChannels / recipe.size.width - box.top;
      const double byte = picture.bytes[i];
      const bool erased = x >= 0 && x < box.width && y >= 0 && y < box.height;
      ASSERT_NEAR(values[i + 1],
                  erased ? (byte - kNoiseZero) * kNoiseStep
                         : (byte / 255 - recipe.mean[i % kChannels]) / recipe.std[i % kChannels],
                  1e-6);
    }
  }
  EXPECT_GT(erasures, 0);
}

Picture Shifted(Picture input, Shift shift) {
  const auto [width, height] = input.size;
  Picture output(input.size);
  for (int y = 0; y < height; ++y) {
    for (int x = 0; x < width; ++x) {
      const int from_x = (shift.flip ? width - 1 - x : x) + shift.dx;
      const int from_y = y + shift.dy;
      if (from_x < 0 || from_x >= width || from_y < 0 || from_y >= height) continue;
      std::copy_n(input.view().row(from_y) + from_x * kChannels, kChannels,
                  output.view().row(y) + x * kChannels);
    }
  }
  return output;
}

TEST(Recipes, PadFlipShiftsTheCentreCrop) {
  const std::string file = Bmp(NoisePicture({70, 50}));
  // The second is taller than the resized image, and the third is often shifted out of sight.
  for (const Size size : {Size{24, 20}, {30, 40}, {3, 4}}) {
    const Picture centre = Prepared(Small(Recipe::Kind::kCentreCrop, size), file, 0);
    const Recipe recipe = Small(Recipe::Kind::kPadFlip, size);
    for (int key = 0; key < 40; ++key) {
      ASSERT_EQ(Prepared(recipe, file, key).bytes, Shifted(centre, DrawShift(key, recipe.padding)).bytes)
          << key;
    }
  }
}

// The largest difference, over many keys, from cropping the whole picture, then resizing, then flipping.
Difference CompareCropFlip(const Picture& whole, std::string_view file, Size size) {
  Difference worst;
  for (int key = 0; key < 30; ++key) {
    Random random(key);
    const Box crop = DrawCrop(whole.size, random);
    const Picture resized = CropAndResize(baseline::kPixelLoops, Filter::kBicubic, whole, crop, size, false);
    const Difference difference = Compare(Prepared(Small(Recipe::Kind::kCropFlip, size), file, key),
                                          Shifted(resized, {.flip = random.Chance(0.5)}));
    worst = {std::max(worst.largest, difference.largest), std::max(worst.mean, difference.mean)};
  }
  return worst;
}

TEST(Recipes, CropFlipSeesNothingOutsideItsCrop) {
  const Picture picture = NoisePicture({70, 50});
  EXPECT_EQ(CompareCropFlip(picture, Bmp(picture), {33, 21}).largest, 0);
}

TEST(Recipes, OnlyALargeCropIsDecodedAtAReducedScale) {
  const Picture whole = Prepared({.size = {203, 157}, .resize = 157}, Jpeg(), 0);
  EXPECT_EQ(CompareCropFlip(whole, Jpeg(), {40, 40}).largest, 0);
  const Difference reduced = CompareCropFlip(whole, Jpeg(), {12, 12});
  EXPECT_GT(reduced.largest, 0);
  EXPECT_LT(reduced.mean, 3);
}

TEST(Recipes, AFlatColourSurvivesAnyScale) {
  for (const Size source : {Size{1, 1}, {30000, 1}, {700, 600}}) {
    Picture picture(source);
    std::ranges::fill(picture.bytes, 255);
    for (const int side : {1, 50}) {
      const Recipe recipe{.size = {side, side}, .resize = side, .filter = Filter::kBicubic};
      EXPECT_EQ(std::ranges::min(Prepared(recipe, Bmp(picture), 0).bytes), 255)
          << source.width << " to " << side;
    }
  }
}

TEST(Recipes, PassOnErrorsAndStayUsable) {
  const std::string file = Jpeg();
  for (const Recipe::Kind kind : kKinds) {
    const Recipe recipe = Small(kind, {2, 2});
    Preparer preparer(recipe);
    Picture picture(recipe.size);
    for (int key = 0; key < 5; ++key) {
      for (const std::string& bad : {std::string("text"), file.substr(0, file.size() / 2)}) {
        EXPECT_TRUE(absl::IsInvalidArgument(preparer.Prepare(bad, key, picture.bytes.data()).status()));
      }
      ASSERT_TRUE(preparer.Prepare(file, key, picture.bytes.data()).ok());
      EXPECT_EQ(picture.bytes, Prepared(recipe, file, key).bytes);
    }
  }
}

TEST(Recipes, RefuseAnUnknownInstructionSet) {
  const IsaCap cap("sse9");
  uint8_t pixel[kChannels];
  EXPECT_TRUE(
      Preparer({.size = {1, 1}}).Prepare(Jpeg(), 0, pixel).status().message().starts_with("SLUICE_CPU_ISA"));
}

}  // namespace
}  // namespace sluice::image::test
