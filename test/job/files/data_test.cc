#include <zlib.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "core/base/status.h"
#include "job/data/batches.h"
#include "job/data/column.h"
#include "job/files/safetensors.h"
#include "test/job/files/scratch.h"

namespace sluice {
namespace {

using namespace std::string_literals;
using ColumnTest = ScratchTest;
using Samples = std::vector<int64_t>;

std::string Gzipped(const std::string& bytes) {
  gzFile file = gzopen("packed.gz", "wb");
  gzwrite(file, bytes.data(), bytes.size());
  gzclose(file);
  return ReadBytes("packed.gz");
}

absl::StatusOr<std::vector<float>> ReadRows(absl::StatusOr<std::unique_ptr<Column>> opened,
                                            const Samples& samples) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Column> column, std::move(opened));
  RETURN_IF_ERROR(column->Load());
  Shape shape = column->shape();
  shape[0] = std::ssize(samples);
  const Tensor rows(DType::kF32, shape);
  RETURN_IF_ERROR(column->Read(samples, rows));
  return std::vector(rows.values<float>().begin(), rows.values<float>().end());
}

absl::Status ReadImages(const std::string& bytes) {
  return ReadRows(OpenIdxImages(WriteBytes("images", bytes)), {}).status();
}

TEST_F(ColumnTest, IdxImagesAreScaledLikeToTensorWhetherGzippedOrNot) {
  const std::string plain = IdxBytes({3, 1, 2}, "\x00\xff\x33\x66\x99\xcc"s);
  for (const std::string& bytes : {plain, Gzipped(plain)}) {
    WriteBytes("images", bytes);
    EXPECT_EQ(OpenIdxImages("images").value()->shape(), (Shape{3, 1, 1, 2}));
    EXPECT_EQ(ReadRows(OpenIdxImages("images"), {2, 0, 1}).value(),
              (std::vector<float>{0.6F, 0.8F, 0, 1, 0.2F, 0.4F}));
  }
}

TEST_F(ColumnTest, IdxLabelsAreNotScaledAndWideTypesAreBigEndian) {
  EXPECT_EQ(ReadRows(OpenIdxLabels(WriteBytes("u8", IdxBytes({2}, "\x09\xff"))), {1, 0}).value(),
            (std::vector<float>{255, 9}));
  EXPECT_EQ(ReadRows(OpenIdxLabels(WriteBytes("i32", IdxBytes({1}, "\0\0\1\2"s, 0x0c))), {0}).value()[0],
            258);
  EXPECT_EQ(
      ReadRows(OpenIdxImages(WriteBytes("f32", IdxBytes({1, 1}, "\x3f\xc0\0\0"s, 0x0d))), {0}).value()[0],
      1.5);
}

TEST_F(ColumnTest, RefusesBrokenIdxFiles) {
  const std::string plain = IdxBytes({2, 2, 2}, "12345678");
  const std::string packed = Gzipped(plain);
  for (const std::string& whole : {plain, packed}) {
    for (size_t size = 0; size < whole.size(); ++size) {
      EXPECT_TRUE(Refuses(ReadImages(whole.substr(0, size)), {"images is cut short"})) << size;
    }
  }
  std::string flipped = packed;
  flipped[flipped.size() - 6] ^= 1;
  EXPECT_TRUE(Refuses(ReadImages(flipped), {"damaged"}));
  EXPECT_TRUE(Refuses(ReadImages(plain + "9"), {"too long"}));
  EXPECT_TRUE(Refuses(ReadImages("<html>"), {"not an IDX file"}));
  EXPECT_TRUE(Refuses(ReadImages(IdxBytes({1, 1}, "ab", 0x0b)), {"0x0b"}));
  EXPECT_TRUE(Refuses(ReadImages(IdxBytes({1 << 30, 1 << 10, 1 << 10}, "")), {"cut short", "holds 0"}));
  EXPECT_TRUE(Refuses(ReadImages(IdxBytes({-1, -1, -1}, "")), {"too large"}));
  EXPECT_TRUE(Refuses(ReadImages(IdxBytes({1}, "a")), {"suits labels"}));
  EXPECT_TRUE(Refuses(OpenIdxLabels(WriteBytes("labels", plain)).status(), {"suits images"}));
}

TEST_F(ColumnTest, TensorsKeepTheirValues) {
  ASSERT_TRUE(SaveSafetensors("data", {{"bytes", Tensor::Of<uint8_t>({2, 1}, {200, 3})},
                                       {"doubles", Tensor::Of<double>({2}, {0.5, -8})},
                                       {"floats", Tensor::Of<float>({3, 2}, {1, 2, 3, 4, 5, 6})},
                                       {"scalar", Tensor::Of<float>({}, {1})}})
                  .ok());
  EXPECT_EQ(ReadRows(std::move(OpenTensorColumns("data")->at("bytes")), {0}).value(),
            std::vector<float>{200});
  EXPECT_EQ(ReadRows(std::move(OpenTensorColumns("data")->at("doubles")), {1, 0}).value(),
            (std::vector<float>{-8, 0.5}));
  EXPECT_EQ(ReadRows(std::move(OpenTensorColumns("data")->at("floats")), {1, 2, 0}).value(),
            (std::vector<float>{3, 4, 5, 6, 1, 2}));
  EXPECT_TRUE(Refuses(std::move(OpenTensorColumns("data")->at("scalar")).status(), {"axis 0"}));

  auto column = std::move(OpenTensorColumns("data")->at("floats"));
  WriteBytes("data", "");
  EXPECT_TRUE(Refuses(ReadRows(std::move(column), {0}).status(), {"cut short while in use"}));
}

TEST_F(ColumnTest, ALabelOutOfRangeIsNamedWithItsSample) {
  const auto check_last = [](int64_t label) {
    const Tensor labels(DType::kI64, {70000});
    labels.values<int64_t>().back() = label;
    EXPECT_TRUE(SaveSafetensors("data", {{"target", labels}}).ok());
    return CheckLabels(*std::move(OpenTensorColumns("data")->at("target")).value(), 10, {-100});
  };
  EXPECT_TRUE(check_last(9).ok());
  EXPECT_TRUE(check_last(-100).ok());
  EXPECT_TRUE(Refuses(check_last(10), {"sample 69999 has the label 10", "10 classes"}));
  EXPECT_TRUE(Refuses(check_last(-1), {"label -1"}));
}

Samples Epoch(const Batches& batches, int64_t epoch) {
  Samples all;
  for (int64_t step = epoch * batches.per_epoch(); step < (epoch + 1) * batches.per_epoch(); ++step) {
    for (int64_t row = 0; row < batches.Size(step); ++row) all.push_back(batches.Samples(step, row, 1)[0]);
  }
  return all;
}

TEST(BatchesTest, OnlyDropLastDropsSamples) {
  EXPECT_EQ(Epoch({.samples = 5, .batch = 2}, 1), (Samples{0, 1, 2, 3, 4}));
  EXPECT_EQ(Epoch({.samples = 5, .batch = 2, .drop_last = true}, 1), (Samples{0, 1, 2, 3}));
  EXPECT_EQ(Epoch({.samples = 2, .batch = 8}, 0), (Samples{0, 1}));
}

TEST(BatchesTest, AShuffledEpochHoldsEachSampleOnceWhateverTheBatch) {
  for (const int64_t samples : {1, 2, 9, 64, 65, 1000, 4097}) {
    Samples order = Epoch({.samples = samples, .batch = 7, .shuffle_seed = 3}, 2);
    EXPECT_EQ(order,
              (Batches{.samples = samples, .batch = samples, .shuffle_seed = 3}.Samples(2, 0, samples)));
    Samples each(samples);
    std::iota(each.begin(), each.end(), 0);
    std::ranges::sort(order);
    EXPECT_EQ(order, each);
  }
}

TEST(BatchesTest, EveryOrderIsEquallyLikelyOverEpochsAndOverSeeds) {
  constexpr int kOrders = 24;
  constexpr int kExpected = 500;
  for (const bool over_seeds : {false, true}) {
    std::map<Samples, int> counts;
    for (int draw = 0; draw < kOrders * kExpected; ++draw) {
      ++counts[Epoch({.samples = 4, .batch = 4, .shuffle_seed = over_seeds ? draw : 0},
                     over_seeds ? 0 : draw)];
    }
    ASSERT_EQ(counts.size(), kOrders);
    double chi_squared = 0;
    for (const auto& [order, count] : counts) {
      chi_squared += static_cast<double>((count - kExpected) * (count - kExpected)) / kExpected;
    }
    EXPECT_LT(chi_squared, 49.7);  // The 99.9th percentile for 23 degrees of freedom.
  }
}

}  // namespace
}  // namespace sluice
