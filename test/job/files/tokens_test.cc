#include <filesystem>
#include <fstream>
#include <numeric>

#include "core/base/status.h"
#include "job/data/column.h"
#include "test/job/files/scratch.h"

namespace sluice {
namespace {

using namespace std::string_literals;
using TokensTest = ScratchTest;
using Ids = std::vector<int64_t>;

std::string Packed(const Ids& ids, int width) {
  std::string bytes;
  for (const int64_t id : ids) {
    for (int byte = 0; byte < width; ++byte) bytes.push_back(static_cast<char>(id >> 8 * byte));
  }
  return bytes;
}

std::string LlmcHeader(int64_t magic, int64_t version, int64_t count) {
  std::string header = Packed({magic, version, count}, 4);
  header.resize(1024);
  return header;
}

absl::StatusOr<Ids> Read(const Column& column, const Ids& samples) {
  const Tensor rows(DType::kI64, {std::ssize(samples), column.shape()[1]});
  RETURN_IF_ERROR(column.Read(samples, rows));
  return Ids(rows.values<int64_t>().begin(), rows.values<int64_t>().end());
}

absl::StatusOr<std::unique_ptr<Column>> Open(const std::string& name, const std::string& bytes,
                                             std::optional<int64_t> width = std::nullopt) {
  return OpenTokenColumn(WriteBytes(name, bytes), width, /*length=*/3, /*targets=*/false);
}

TEST_F(TokensTest, TargetsAreTheInputsShiftedByOne) {
  WriteBytes("a.txt", "abcdefghi");
  const auto inputs = OpenTokenColumn("a.txt", std::nullopt, 3, /*targets=*/false).value();
  const auto targets = OpenTokenColumn("a.txt", std::nullopt, 3, /*targets=*/true).value();
  EXPECT_EQ(inputs->shape(), (Shape{2, 3})) << "the last three have no last target";
  EXPECT_EQ(Read(*inputs, {1, 0, 1}).value(), (Ids{'d', 'e', 'f', 'a', 'b', 'c', 'd', 'e', 'f'}));
  EXPECT_EQ(Read(*targets, {0, 1}).value(), (Ids{'b', 'c', 'd', 'e', 'f', 'g'}));
  EXPECT_EQ(Open("a.txt", "abcdefghij").value()->samples(), 3);
}

TEST_F(TokensTest, ReadsEachFormat) {
  const auto first = [](const std::string& name, const std::string& bytes,
                        std::optional<int64_t> width = {}) {
    return Read(*Open(name, bytes, width).value(), {0}).value();
  };
  const std::string narrow = Packed({50256, 0, 65535, 7}, 2);
  const std::string wide = Packed({128255, 0, 70000, 7}, 4);
  EXPECT_EQ(first("train.bin", narrow), (Ids{50256, 0, 65535}));
  EXPECT_EQ(first("ids", narrow, 2), (Ids{50256, 0, 65535}));
  EXPECT_EQ(first("ids", LlmcHeader(20240520, 1, 4) + narrow), (Ids{50256, 0, 65535}));
  EXPECT_EQ(first("train.bin", LlmcHeader(20240520, 1, 4) + narrow, 2), (Ids{50256, 0, 65535}));
  EXPECT_EQ(first("train.bin", LlmcHeader(20240801, 7, 4) + wide), (Ids{128255, 0, 70000}));
  EXPECT_EQ(first("train.bin", wide, 4), (Ids{128255, 0, 70000}));
  EXPECT_EQ(first("README", "\xc3\xa9\r\n\t"), (Ids{0xc3, 0xa9, '\r'}));
  EXPECT_EQ(first("any.TXT", "\0\1\xff\2"s), (Ids{0, 1, 255}));
  EXPECT_EQ(first("text.bin", "abcd", 1), (Ids{'a', 'b', 'c'}));
}

TEST_F(TokensTest, RefusesWhatIsDamaged) {
  const std::string ids = Packed({1, 2, 3, 4}, 2);
  const std::pair<std::string, std::string_view> cases[] = {
      {"", "is empty"},
      {ids + "\1", "9 bytes are no whole number of uint16"},
      {ids.substr(2), "has 3 tokens, but one sequence of 3 and its targets take 4"},
      {LlmcHeader(20240520, 1, 0), "has 0 tokens"},
      {LlmcHeader(20240520, 1, 4).substr(0, 6), "ends inside its llm.c header"},
      {LlmcHeader(20240520, 2, 4) + ids, "version 2"},
      {LlmcHeader(20240520, 1, 5) + ids, "cut short: its llm.c header promises 5 tokens"},
      {LlmcHeader(20240520, 1, 3) + ids, "too long"},
      {LlmcHeader(20240801, 7, 4) + ids, "16 bytes, but it holds 8"},
  };
  for (const auto& [bytes, fault] : cases)
    EXPECT_TRUE(Refuses(Open("a.bin", bytes).status(), {"a.bin", fault}));
  EXPECT_TRUE(Refuses(Open("a.bin", LlmcHeader(20240520, 1, 4) + ids, 4).status(), {"uint16", "uint32"}));
}

TEST_F(TokensTest, AsksForTheFormatWhereNameAndContentDisagree) {
  Ids ids(40);
  std::iota(ids.begin(), ids.end(), 1000);
  EXPECT_TRUE(Refuses(Open("a.bin", "only a text.\n\n").status(), {"reads as text", "format"}));
  EXPECT_TRUE(Refuses(Open("a.bin", Packed(ids, 4)).status(), {"wider", "format"}));
  EXPECT_TRUE(Refuses(Open("a.bin", Packed(ids, 8)).status(), {"wider", "format"}));
  EXPECT_TRUE(Refuses(Open("a.dat", Packed(ids, 2)).status(), {"not text", "format"}));
  EXPECT_TRUE(Refuses(Open("a.bin", "\x93NUMPY" + Packed(ids, 2)).status(), {"NumPy"}));
  EXPECT_TRUE(Refuses(Open("a.txt", "\x1f\x8b\x08 packed").status(), {"gzip"}));
  for (const int64_t magic : {20240326, 20240328, 20240522})
    EXPECT_TRUE(Refuses(Open("a.bin", LlmcHeader(magic, 1, 0)).status(), {"begins like an llm.c"}));
}

TEST_F(TokensTest, ATokenBeyondTheVocabularyIsNamedByItsPlaceInTheFile) {
  const auto column = Open("a.bin", LlmcHeader(20240520, 1, 6) + Packed({1, 2, 3, 4, 0, 300}, 2)).value();
  EXPECT_TRUE(Refuses(column->CheckTokens(300), {"a.bin", "token 5 (at byte 1034", "is 300", "0 to 299"}));
  EXPECT_EQ(column->CheckTokens(301), absl::OkStatus());
}

TEST_F(TokensTest, AHugeFileIsCheckedAsItIsRead) {
  constexpr int64_t kTokens = int64_t{3} << 31;
  std::filesystem::resize_file(WriteBytes("a.bin", ""), 2 * kTokens);
  std::ofstream("a.bin", std::ios::app) << Packed({1, 9, 1, 1}, 2);
  const auto column = OpenTokenColumn("a.bin", std::nullopt, 3, /*targets=*/false).value();
  ASSERT_EQ(column->CheckTokens(9), absl::OkStatus());
  EXPECT_EQ(Read(*column, {kTokens / 3 - 1}).value(), (Ids{0, 0, 0}));
  EXPECT_TRUE(Refuses(Read(*column, {kTokens / 3}).status(), {"token 6442450945 ", "is 9"}));
}

}  // namespace
}  // namespace sluice
