#include "job/checkpoint/manifest.h"

#include "test/job/api/support.h"

namespace sluice::checkpoint {
namespace {

using test::Must;
using test::Refused;

absl::StatusOr<Manifest> Parse(const std::string& lines) {
  return ParseManifest(SealManifest("sluice checkpoint 1\nstep\t7\nfile\t0\t9\t0\nfile\t1\t9\t0\n" + lines));
}

TEST(Manifest, ItsChecksumIsTheStandardCrc32c) {
  // The check value that the catalogues of CRCs give.
  EXPECT_EQ(SealManifest("123456789"), "123456789crc32c\te3069283\n");
}

TEST(Manifest, PartsMustHoldEachElementOnce) {
  const std::string start = "variable\tw\tf32\t6\t2\npart\t0\t0:1,3:4\t0:2\n";
  const Manifest manifest = Must(Parse(start + "part\t1\t1:3,4:6\t0:2\n"));
  EXPECT_EQ(ShapeOf(manifest.variables.at("w").parts[1].region), (Shape{4, 2}));
  const std::pair<std::string, std::string> cases[] = {
      {start, "each index of axis 0 once"},
      {start + "part\t1\t0:3,4:6\t0:2\n", "each index of axis 0 once"},
      {start + "part\t1\t1:3,4:7\t0:2\n", "each index of axis 0 once"},
      {start + "part\t1\t4:6,1:3\t0:2\n", "do not rise"},
      {start + "part\t0\t1:3,4:6\t0:2\n", "file 0 has two"},
      {start + "part\t2\t1:3,4:6\t0:2\n", "file 2 is not listed"},
      {start + "part\t1\t1:3,4:6\n", "line 7"},
      {"variable\tw\tf32\t2\t2\npart\t0\t0:1\t0:1\npart\t1\t1:2\t1:2\n", "missing"},
      {"variable\ts\ti64\n", "missing"},
      {"variable\tw\tf32\t-1\n", "not a whole number"},
      {"variable\tw\tf32\t4611686018427387904\n", "too large"},
      {"variable\tw\tf8\n", "not a type"},
      {"note\ta\tb\nnote\ta\tc\n", "listed twice"},
      {"part\t0\n", "no meaning"}};
  for (const auto& [lines, reason] : cases) EXPECT_TRUE(Refused(Parse(lines).status(), {reason})) << lines;
}

TEST(Manifest, ItHasRoomFor8000MatricesSplitOver4096Ranks) {
  constexpr int64_t kRanks = 4096;
  constexpr int64_t kSize = 4 * kRanks;
  Manifest manifest;
  Manifest::Variable& matrix = manifest.variables["optimizer/exp_avg_sq/transformer.h.99.mlp.c_proj.weight"];
  matrix.type = {DType::kF32, {kSize, kSize}};
  for (int64_t rank = 0; rank < kRanks; ++rank)
    matrix.parts.push_back({rank, {{{4 * rank, 4 * rank + 4}}, {{0, kSize}}}});
  const int64_t bytes_of_one = std::ssize(FormatManifest(manifest));
  for (int64_t rank = 0; rank < kRanks; ++rank) manifest.files[rank] = {.bytes = int64_t{1} << 32};
  const std::string text = FormatManifest(manifest);
  EXPECT_EQ(Must(ParseManifest(text)).variables.begin()->second.parts.size(), kRanks);
  EXPECT_LE(std::ssize(text) + 7999 * bytes_of_one, kMaxManifestBytes);
}

TEST(Region, SharedElementsAreCopiedAsNumPyWouldIndexThem) {
  // Of a 3x6 tensor whose elements are 10 * row + column.
  const Tensor source = Tensor::Of<int32_t>({2, 4}, {10, 11, 13, 14, 20, 21, 23, 24});
  const Tensor destination(DType::kI32, {2, 3});
  CopyOverlap({{{1, 3}}, {{0, 2}, {3, 5}}}, source, {{{0, 2}}, {{1, 4}}}, destination);
  EXPECT_EQ(test::ValuesOf(destination), (std::vector<double>{0, 0, 0, 11, 0, 13}));
}

}  // namespace
}  // namespace sluice::checkpoint
