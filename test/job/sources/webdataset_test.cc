#include <sys/resource.h>
#include <sys/stat.h>

#include <filesystem>
#include <fstream>
#include <random>
#include <thread>

#include "test/job/files/scratch.h"
#include "test/job/sources/contents.h"
#include "test/job/sources/tar_bytes.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;
using WebDataset = ScratchTest;

absl::StatusOr<std::unique_ptr<ImageSet>> Shard(const std::string& entries) {
  return OpenWebDataset(WriteBytes("s.tar", entries + TarEnd()));
}

absl::Status Raw(std::string_view bytes) { return OpenWebDataset(WriteBytes("s.tar", bytes)).status(); }

TEST_F(WebDataset, GivesEverySampleOnceFromUnevenShards) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  Lines expected;
  for (int shard = 0; shard < 12; ++shard) {
    const std::string path = absl::StrCat("my{data/s-", absl::Dec(shard, absl::kZeroPad3), ".tar");
    std::string entries;
    for (int i = 0; i < shard % 4 * 17; ++i) {
      const std::string image(random() % (1U << random() % 16), static_cast<char>('a' + i % 26));
      entries += TarSample(absl::StrCat(i), shard + i, image);
      expected.push_back(absl::StrCat(path, ": ", i, ".jpg ", shard + i, " ", image));
    }
    WriteBytes(path, entries + TarEnd());
  }
  const auto set = OpenWebDataset("my{data/s-{000..011}.tar");
  EXPECT_TRUE(Contents(set) == expected) << set.status();
  EXPECT_EQ(set.value()->classes(), Lines{});
}

TEST_F(WebDataset, KeysEndAtTheFirstDotOfTheBaseName) {
  const auto set =
      Shard(TarEntry("./v1.0/", "", '5') + TarEntry("./v1.0/a.seg.png", "mask") +
            TarEntry("./v1.0/a.JPEG", "A") + TarEntry("./v1.0/._a.JPEG", "fork") +
            TarEntry("./v1.0/a.json", "{}") + TarEntry("./v1.0/a.CLS", " 7\r\n") + TarEntry("LICENSE", "") +
            TarSample("__meta__/x", 0, "") + TarSample("b.v2", 1, "B"));
  EXPECT_EQ(Contents(set), Lines{"s.tar: ./v1.0/a.JPEG 7 A"});
  EXPECT_EQ(set.value()->DescribeIgnored(), "ignored keys with neither an image nor a .cls: s.tar: b.v2.cls");
}

TEST_F(WebDataset, MembersNeedNotBeNeighboursAndKeysMayComeAgain) {
  const auto set =
      Shard(TarEntry("a.png", "A") + TarEntry("b.cls", "2") + TarEntry("a.cls", "1") +
            TarEntry("b.webp", "B") + TarEntry("a.txt", "") + TarEntry("b.txt", "") + TarSample("a", 3, "C"));
  EXPECT_EQ(Contents(set), (Lines{"s.tar: a.png 1 A", "s.tar: b.webp 2 B", "s.tar: a.jpg 3 C"}));
  EXPECT_EQ(set.value()->DescribeIgnored(), "");
}

TEST_F(WebDataset, ReadsEachFormatsLongNames) {
  const std::string key(120, 'k');
  const std::string label = TarEntry("././@LongLink", key + "/a.cls" + '\0', 'L') + TarEntry("cut", "5");
  const std::string pax = TarEntry("global", PaxRecord("comment", "x"), 'g') +
                          TarEntry("pax", PaxRecord("mtime", "1.5") + PaxRecord("path", key + "/a.jpg"), 'x');
  const Lines expected = {"s.tar: " + key + "/a.jpg 5 A", "s.tar: b.jpg 6 B"};
  const std::string next = TarSample("b", 6, "B");
  EXPECT_EQ(Contents(Shard(label + pax + TarEntry("cut", "A") + next)), expected);
  EXPECT_EQ(Contents(Shard(label + Patched(TarEntry("a.jpg", "A"), 345, key) + next)), expected);
  // Where ustar has the prefix, GNU has times.
  const std::string gnu = Patched(Patched(TarEntry("a.jpg", "A", '\0'), 257, "ustar  "), 345, "14500000000");
  EXPECT_EQ(Contents(Shard(TarEntry("a.cls", "5") + gnu)), Lines{"s.tar: a.jpg 5 A"});
}

TEST_F(WebDataset, ReadsPastAMemberOfEightGibibytes) {
  constexpr int64_t kSize = int64_t{1} << 33;
  const auto after = [](const std::string& headers) {
    fs::resize_file(WriteBytes("s.tar", headers), headers.size() + kSize);
    std::ofstream("s.tar", std::ios::app) << TarSample("a", 1, "A") << TarEnd();
    return OpenWebDataset("s.tar");
  };
  EXPECT_EQ(Contents(after(TarHeader("a.mp4", kSize))), Lines{"s.tar: a.jpg 1 A"});
  EXPECT_EQ(
      Contents(after(TarEntry("pax", PaxRecord("size", absl::StrCat(kSize)), 'x') + TarHeader("a.mp4", 0))),
      Lines{"s.tar: a.jpg 1 A"});
  EXPECT_TRUE(Refuses(after(TarHeader("b.jpg", kSize)).status(), {"s.tar: b.jpg", "at most 1073741824"}));
  EXPECT_TRUE(Refuses(after(TarHeader("pax", kSize, 'x')).status(), {"s.tar", "over 1048576 bytes"}));
}

TEST_F(WebDataset, LosesNothingOfArchivesThatWereJoined) {
  EXPECT_EQ(Contents(Shard(TarSample("a", 1, "A") + TarEnd() + TarSample("b", 2, "B"))),
            (Lines{"s.tar: a.jpg 1 A", "s.tar: b.jpg 2 B"}));
}

TEST_F(WebDataset, RefusesAShardThatIsCutAnywhere) {
  const std::string entries = TarSample("a", 1, std::string(600, 'A')) + TarSample("b", 2, "B");
  for (size_t size = kTarBlock; size < entries.size() + kTarBlock; size += 128) {
    EXPECT_TRUE(Refuses(Raw((entries + TarEnd()).substr(0, size)), {"s.tar is cut short"})) << size;
  }
  fs::resize_file(WriteBytes("s.tar", entries), 1 << 30);
  EXPECT_TRUE(Refuses(OpenWebDataset("s.tar").status(), {"s.tar", "unfinished download"}));
}

TEST_F(WebDataset, NamesADamagedOrPackedShard) {
  EXPECT_TRUE(Refuses(Raw(""), {"s.tar is empty"}));
  EXPECT_TRUE(Refuses(Raw("\x1f\x8b\x08"), {"s.tar is not a tar file", "not be compressed"}));
  EXPECT_TRUE(Refuses(Raw("\x28\xb5\x2f\xfd" + TarEnd()), {"s.tar is not a tar file"}));
  EXPECT_TRUE(Refuses(Raw("<html>" + std::string(600, ' ')), {"s.tar is not a tar file"}));
  std::string entries = TarSample("BZh", 1, "A");
  EXPECT_EQ(Shard(entries).status(), absl::OkStatus());
  for (const char* size : {"9", "-1", "\xff", "\x80\x01"}) {
    EXPECT_TRUE(Refuses(Shard(Patched(entries, 1024 + 124, size)).status(), {"byte 1024 has no valid size"}));
  }
  for (const char* records : {"9 path=a", "99 path=a\n", "0 a=\n", "7 path\n", "11 size=-1\n", "x"}) {
    EXPECT_TRUE(Refuses(Shard(TarEntry("pax", records, 'x') + entries).status(), {"malformed pax"}))
        << records;
  }
  entries[1024] = 'b';
  EXPECT_TRUE(Refuses(Shard(entries).status(), {"s.tar is damaged", "byte 1024 has a wrong checksum"}));
}

TEST_F(WebDataset, NamesASampleThatIsNotOneImageAndOneClass) {
  const std::string a = TarSample("a", 1, "A");
  const std::pair<std::string, std::string_view> cases[] = {
      {TarEntry("b.jpg", "B"), "s.tar: b.jpg has no class: the shard lacks b.cls"},
      {TarEntry("b.cls", "1") + TarEntry("b.tiff", "B"), "s.tar: b.cls has no image"},
      {TarEntry("a.png", "B"), "s.tar: the sample a has two images, a.jpg and a.png"},
      {TarEntry("a.cls", "1"), "s.tar: the sample a has two .cls"},
      {TarSample("b", 1, "B") + TarEntry("a.png", "A"),
       "s.tar: the sample a has a second image or .cls, a.png"},
      {TarEntry("b.jpg", "", '1'), "s.tar: b.jpg is a link"},
      {TarEntry("b.jpg", "", 'S'), "s.tar: b.jpg is stored with holes"},
      {TarEntry("pax", PaxRecord("GNU.sparse.major", "1"), 'x') + TarEntry("b.jpg", ""), "with holes"}};
  for (const auto& [entries, message] : cases) EXPECT_TRUE(Refuses(Shard(a + entries).status(), {message}));
  for (const char* label :
       {"", "cat", "1.5", "-1", "1 2", "2147483648", "1                                2"}) {
    EXPECT_TRUE(Refuses(Shard(TarEntry("a.cls", label)).status(), {"s.tar: a.cls holds \"", "whole number"}));
  }
  EXPECT_TRUE(Refuses(Shard("").status(), {"s.tar has no samples"}));
  EXPECT_TRUE(Refuses(Shard(TarSample("a.b", 1, "A")).status(), {"no samples", "first dot", "a.b.cls"}));
}

TEST_F(WebDataset, NamesWhatIsWrongWithItsPattern) {
  WriteBytes("s0.tar", TarSample("a", 1, "A") + TarEnd());
  ASSERT_EQ(mkfifo("fifo.tar", 0600), 0);
  constexpr std::pair<const char*, std::string_view> kCases[] = {
      {"s{0..99}.tar", "cannot read s1.tar: No such file"},
      {"{s0,./s0}.tar", "names the shard ./s0.tar twice"},
      {"s{0..999999}.tar", "s{0..999999}.tar: a pattern may stand for at most"},
      {"s*.tar", "only patterns like {000..127}"},
      {"fifo.tar", "fifo.tar is a pipe"},
      {"s3://bucket/s{0..1}.tar", "not URLs"},
      {"jobs/https:/host/s0.tar", "not URLs"},
      {"jobs/pipe:cat s0.tar", "pipe: commands"}};
  for (const auto& [pattern, message] : kCases)
    EXPECT_TRUE(Refuses(OpenWebDataset(pattern).status(), {message}));
}

TEST_F(WebDataset, BracesInTheNameOfAFolderAreNoPattern) {
  for (const char* path : {"v{1,2}/a/s.tar", "v{1,2}/b/s.tar"})
    WriteBytes(path, TarSample("k", 1, "A") + TarEnd());
  EXPECT_EQ(Contents(OpenWebDataset("v{1,2}/{a,b}/s.tar")),
            (Lines{"v{1,2}/a/s.tar: k.jpg 1 A", "v{1,2}/b/s.tar: k.jpg 1 A"}));
}

TEST_F(WebDataset, TakesMoreShardsThanDescriptors) {
  for (int i = 0; i < 300; ++i) WriteBytes(absl::StrCat(i, ".tar"), TarSample("a", i, "A") + TarEnd());
  rlimit limit{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &limit), 0);
  const rlimit low{.rlim_cur = 64, .rlim_max = limit.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &low), 0);
  const Lines lines = Contents(OpenWebDataset("{0..299}.tar"));
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
  EXPECT_EQ(lines.size(), 300);
  EXPECT_EQ(lines.back(), "299.tar: a.jpg 299 A");
}

TEST_F(WebDataset, NoticesAShardThatChanges) {
  const auto set = Shard(TarSample("a", 1, "A"));
  const auto unread = OpenWebDataset("s.tar");
  ASSERT_FALSE(Mentions(Contents(set)[0], {"changed"}));
  const std::string bytes = ReadBytes("s.tar");
  std::this_thread::sleep_for(std::chrono::milliseconds(20));  // For the file system's coarse clock.
  WriteBytes("s.tar", TarSample("a", 1, "B") + bytes.substr(TarSample("a", 1, "B").size()));
  for (const auto* each : {&set, &unread})
    EXPECT_TRUE(Mentions(Contents(*each)[0], {"s.tar changed while in use"}));
  WriteBytes("s.tar", bytes);
  EXPECT_FALSE(Mentions(Contents(set)[0], {"changed"}));
  fs::resize_file("s.tar", 1 << 14);
  EXPECT_TRUE(Mentions(Contents(set)[0], {"s.tar changed while in use"}));
}

TEST_F(WebDataset, FingerprintFollowsNamesAndLabelsButNotThePlace) {
  const uint64_t original = Shard(TarSample("a", 1, "A")).value()->Fingerprint();
  EXPECT_EQ(OpenWebDataset(WriteBytes("moved/s.tar", ReadBytes("s.tar"))).value()->Fingerprint(), original);
  EXPECT_NE(Shard(TarSample("a", 2, "A")).value()->Fingerprint(), original);
  EXPECT_NE(Shard(TarSample("b", 1, "A")).value()->Fingerprint(), original);
}

}  // namespace
}  // namespace sluice
