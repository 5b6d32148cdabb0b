#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <string>
#include <vector>

#include "job/data/image/decoder.h"
#include "test/job/decoding/samples.h"

namespace sluice::image {
namespace {

using std::string_literals::operator""s;
using test::SampleImages;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using Bytes = std::vector<uint8_t>;

const std::string& File(const char* name) { return SampleImages().at(name).file; }

Size SizeOf(const Tensor& image) {
  return {static_cast<int>(image.shape()[1]), static_cast<int>(image.shape()[0])};
}
Box Whole(Size size) { return {0, 0, size.width, size.height}; }

Bytes Cut(const View& view, Box box) {
  Bytes bytes;
  for (int y = box.top; y < box.top + box.height; ++y) {
    bytes.insert(bytes.end(), view.row(y) + box.left * kChannels,
                 view.row(y) + (box.left + box.width) * kChannels);
  }
  return bytes;
}

Bytes Cut(const Tensor& image, Box box) {
  return Cut(View{image.values<uint8_t>().data(), SizeOf(image), image.shape()[1] * kChannels}, box);
}

Bytes PixelsOf(const Decoded& decoded) { return Cut(decoded.pixels, Whole(decoded.pixels.size)); }

Bytes DecodeWhole(std::string_view file) {
  Decoder decoder({});
  return PixelsOf(decoder.Decode(Whole(decoder.Open(file).value())).value());
}

// The error in decoding the first pixel, or "accepted".
std::string Refusal(std::string_view file, DecodeOptions options = {}) {
  const std::vector<char> exact(file.begin(), file.end());  // So that ASan sees a read past the end.
  Decoder decoder(options);
  absl::Status status = decoder.Open({exact.data(), exact.size()}).status();
  if (status.ok()) status = decoder.Decode({0, 0, 1, 1}).status();
  EXPECT_TRUE(status.ok() || absl::IsInvalidArgument(status)) << status;
  return status.ok() ? "accepted" : std::string(status.message());
}

// The whole, every column, every row, and some at random.
std::vector<Box> Boxes(Size size) {
  std::vector<Box> boxes = {Whole(size)};
  for (int x = 0; x < size.width; ++x) boxes.push_back({x, 0, 1, size.height});
  for (int y = 0; y < size.height; ++y) boxes.push_back({0, y, size.width, 1});
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int i = 0; i < 40; ++i) {
    const int left = below(size.width);
    const int top = below(size.height);
    boxes.push_back({left, top, 1 + below(size.width - left), 1 + below(size.height - top)});
  }
  return boxes;
}

// Checks every sample that has `result`, through one decoder, and returns how many there were.
int CompareWithPillow(const std::string& result, DecodeOptions options, int reduction = 1) {
  Decoder decoder(options);
  int compared = 0;
  for (const auto& [name, sample] : SampleImages()) {
    if (!sample.expected.contains(result)) continue;
    ++compared;
    SCOPED_TRACE(name);
    const Tensor& expected = sample.expected.at(result);
    const Size size = decoder.Open(sample.file).value();
    EXPECT_EQ(size, SizeOf(reduction == 1 ? expected : sample.expected.at("pixels")));
    for (const Box& box : Boxes(size)) {
      const Decoded got = decoder.Decode(box, reduction).value();
      const Box place{box.left / reduction, box.top / reduction, got.pixels.size.width,
                      got.pixels.size.height};
      const bool right = (place.left + got.left) * reduction == box.left &&
                         (place.top + got.top) * reduction == box.top && got.width * reduction == box.width &&
                         got.height * reduction == box.height && got.left + got.width <= place.width &&
                         got.top + got.height <= place.height && PixelsOf(got) == Cut(expected, place);
      EXPECT_TRUE(right) << box.width << "x" << box.height << " at " << box.left << "," << box.top;
      if (!right) break;
    }
  }
  return compared;
}

TEST(Decoding, EveryBoxOfEveryKindIsPillows) { EXPECT_GT(CompareWithPillow("pixels", {}), 80); }

TEST(Decoding, TurnsUprightAsPillowDoes) {
  EXPECT_GT(CompareWithPillow("upright", {.exif_orientation = true}), 12);
}

TEST(Decoding, ReducedJpegIsPillowsDraft) {
  for (const int reduction : {2, 4, 8})
    EXPECT_GT(CompareWithPillow(std::to_string(reduction), {}, reduction), 8);
}

TEST(Decoding, ReducesNoMoreThanAllowed) {
  Decoder decoder({});
  const auto width = [&](const char* name, int max_reduction) {
    EXPECT_TRUE(decoder.Open(File(name)).ok());
    return decoder.Decode({0, 0, 32, 32}, max_reduction).value().width;
  };
  EXPECT_EQ(width("jpeg_420", 0), 32);
  EXPECT_EQ(width("jpeg_420", 3), 16);
  EXPECT_EQ(width("jpeg_420", 7), 8);
  EXPECT_EQ(width("jpeg_420", 100), 4);
  EXPECT_EQ(width("webp_lossy", 8), 32);
}

TEST(Decoding, TurnsTheFractionsOfAReducedBox) {
  const test::SampleImage& sample = SampleImages().at("jpeg_40x20_turned");
  Decoder decoder({.exif_orientation = true});
  ASSERT_TRUE(decoder.Open(sample.file).ok());
  const Decoded got = decoder.Decode({5, 10, 6, 3}, 4).value();
  EXPECT_THAT((std::vector{got.left, got.top, got.width, got.height}), ElementsAre(0.25, 0.5, 1.5, 0.75));
  // Turned clockwise, pixel (1, 2) of the 5x10 image was (2, 3) of the 10x5.
  EXPECT_EQ(Cut(got.pixels, {0, 0, 1, 1}), Cut(sample.expected.at("4"), {2, 3, 1, 1}));
}

TEST(Decoding, TurnsOnlyWhenAsked) {
  EXPECT_EQ(Decoder({}).Open(File("jpeg_40x20_turned")).value(), (Size{40, 20}));
  EXPECT_EQ(Decoder({.exif_orientation = true}).Open(File("jpeg_40x20_turned")).value(), (Size{20, 40}));
}

TEST(Decoding, KnownColours) {
  for (const char* name : {"jpeg_red_cmyk", "jpeg_red_ycck"}) {
    const Bytes red = DecodeWhole(File(name));
    EXPECT_GE(red[0], 253) << name;
    EXPECT_LE(std::max(red[1], red[2]), 2) << name;
  }
  EXPECT_EQ(DecodeWhole(File("jpeg_grey_128")), Bytes(4 * 4 * kChannels, 128));
  EXPECT_THAT(DecodeWhole(File("png_16_bit_levels")), ElementsAre(0, 0, 0, 128, 128, 128, 255, 255, 255));
}

TEST(Decoding, LeavesSlackRoundThePixels) {
  for (const char* name : {"jpeg_one_pixel", "jpeg_exif_6", "png_rgb_8"}) {
    Decoder decoder({.exif_orientation = true});
    const View pixels = decoder.Decode(Whole(decoder.Open(File(name)).value())).value().pixels;
    const Bytes before = Cut(pixels, Whole(pixels.size));
    // ASan objects if this memory is not the decoder's.
    std::fill_n(pixels.data - Decoded::kSlack, Decoded::kSlack, 0);
    std::fill_n(pixels.row(pixels.size.height - 1) + pixels.size.width * kChannels, Decoded::kSlack, 0);
    EXPECT_EQ(Cut(pixels, Whole(pixels.size)), before);
  }
}

TEST(Refusing, AFileCutAnywhereEvenForItsFirstPixel) {
  // With the bytes at the end that the pixels can do without.
  const std::pair<const char*, size_t> cases[] = {
      {"jpeg_420", 0},      {"jpeg_progressive", 0},      {"jpeg_thumbnail", 0},  {"jpeg_restarts", 0},
      {"png_rgb_8", 12},    {"png_rgb_8_interlaced", 12}, {"webp_lossy", 0},      {"webp_animation", 0},
      {"bmp_4", 3},         {"bmp_16_fields", 2},         {"bmp_24_top_down", 1}, {"gif_plain", 1},
      {"gif_interlaced", 1}};
  for (const auto& [name, spare] : cases) {
    const std::string_view file = File(name);
    for (size_t size = 12; size < file.size() - spare; ++size) {
      ASSERT_THAT(Refusal(file.substr(0, size)),
                  HasSubstr("cut short: it ends after " + std::to_string(size)))
          << name;
    }
    EXPECT_EQ(Refusal(file.substr(0, file.size() - spare)), "accepted") << name;
  }
}

TEST(Refusing, HalfAJpegWhateverFollowsIt) {
  const std::string& file = File("jpeg_420");
  const std::string half = file.substr(0, file.size() / 2);
  EXPECT_THAT(Refusal(half + std::string(1000, '\0')), HasSubstr("JPEG: the file is cut short"));
  EXPECT_THAT(Refusal(half + file), HasSubstr("marker 0xd8 at byte " + std::to_string(half.size())));
  EXPECT_THAT(Refusal(half + "\xFF\x37 \xFF\xD9"), HasSubstr("marker 0x37"));
}

TEST(Refusing, OtherFormatsByTheirStart) {
  const std::pair<std::string, const char*> cases[] = {
      {File("tiff"), "starts with \"II*"},
      {"\0\0\0\030ftypheic\0\0\0\0"s, "typheic"},
      {"\n<!DOCTYPE HTML><title>404</title>", "<!DOCTYPE HTML>"},
      {"", "is empty"},
      {"Not found\n", "starts with \"Not found\\n\""}};
  for (const auto& [file, kind] : cases) {
    EXPECT_THAT(Refusal(file),
                AllOf(HasSubstr(kind), HasSubstr("JPEG, PNG, WebP, GIF and uncompressed BMP")));
  }
  EXPECT_EQ(Refusal(File("bmp_rle")),
            "BMP: the image is compressed (RLE); only uncompressed BMP is supported");
  EXPECT_EQ(Refusal(File("jpeg_12_bits")), "JPEG: the image has 12 bits per sample; only 8 are supported");
  EXPECT_THAT(Refusal(File("jpeg_lossless")), HasSubstr("is lossless; baseline and progressive"));
  EXPECT_THAT(Refusal(File("bmp_split_field")), HasSubstr("mask 0xf801"));
}

TEST(Refusing, TooManyPixels) {
  for (const char* name : {"jpeg_rgb", "png_filtered", "webp_lossless", "gif_plain"}) {
    EXPECT_EQ(Refusal(File(name), {.max_pixels = 117}), "accepted");
    EXPECT_THAT(Refusal(File(name), {.max_pixels = 116}),
                HasSubstr("13x9, which is 117 pixels; the limit is 116 (data.image.max_pixels)"));
  }
  std::string jpeg = File("jpeg_progressive");
  jpeg.replace(jpeg.find("\xFF\xC2") + 5, 4, "\xEA\x60\xEA\x60");
  EXPECT_THAT(Refusal(jpeg), HasSubstr("60000x60000, which is 3600000000 pixels"));
  EXPECT_THAT(Refusal(std::string(File("png_rgb_8")).replace(16, 8, 8, '\xFF')),
              HasSubstr("4294967295x4294967295"));
  EXPECT_THAT(Refusal(std::string(File("bmp_24")).replace(18, 4, 4, '\xFF')), HasSubstr("-1x5; each side"));
}

TEST(Refusing, EndlessScans) {
  std::string file = File("jpeg_progressive");
  const size_t last = file.rfind("\xFF\xDA");
  const std::string scan = file.substr(last, file.size() - 2 - last);
  for (int scans = 10; scans < 100; ++scans) file.insert(last, scan);
  EXPECT_EQ(Refusal(file), "accepted");
  EXPECT_EQ(Refusal(file.insert(last, scan)), "JPEG: the image has 101 scans; the limit is 100");
}

TEST(Refusing, ABoxOutsideTheImageOrWithoutOne) {
  Decoder decoder({});
  ASSERT_TRUE(decoder.Open(File("bmp_24")).ok());
  for (const Box& box : {Box{-1, 0, 1, 1}, Box{0, 0, 0, 1}, Box{1, 0, 9, 5}, Box{0, 5, 1, 1}}) {
    EXPECT_THAT(decoder.Decode(box).status().message(), HasSubstr("not inside the image of 9x5"));
  }
  ASSERT_FALSE(decoder.Open("").ok());
  EXPECT_EQ(decoder.Decode({0, 0, 1, 1}).status().message(), "no image is open");
}

TEST(Refusing, DamageIsSilentAndLeavesTheDecoderSound) {
  Decoder decoder({.exif_orientation = true, .max_pixels = 10'000});
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed)
  int refused = 0;
  testing::internal::CaptureStderr();
  for (const auto& [name, sample] : SampleImages()) {
    for (int i = 0; i < 60; ++i) {
      std::vector<char> file(sample.file.begin(), sample.file.end());
      const size_t at = random() % file.size();
      file[at] = static_cast<char>(random());
      const absl::StatusOr<Size> size = decoder.Open({file.data(), file.size()});
      const absl::Status status = size.ok() ? decoder.Decode(Whole(*size), i % 3).status() : size.status();
      EXPECT_TRUE(status.ok() || absl::IsInvalidArgument(status)) << name << ": " << status;
      refused += status.ok() ? 0 : 1;
    }
  }
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
  EXPECT_GT(refused, 1000);
  const test::SampleImage& sample = SampleImages().at("jpeg_video_frame");
  const Box whole = Whole(decoder.Open(sample.file).value());
  EXPECT_EQ(PixelsOf(decoder.Decode(whole).value()), Cut(sample.expected.at("pixels"), whole));
}

}  // namespace
}  // namespace sluice::image
