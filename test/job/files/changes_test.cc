#include "job/data/changes.h"

#include <filesystem>
#include <fstream>

#include "test/job/files/scratch.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

class WatchedFileTest : public ScratchTest {
 protected:
  // Zeros from long ago.
  static WatchedFile Watch(int64_t bytes) {
    fs::resize_file(WriteBytes("data", ""), bytes);
    fs::last_write_time("data", {});
    WatchedFile file = WatchedFile::Open("data").value();
    EXPECT_EQ(file.Load(), absl::OkStatus());
    return file;
  }

  static void Change(int64_t offset) {
    std::fstream("data", std::ios::in | std::ios::out | std::ios::binary).seekp(offset).put(1);
  }
};

TEST_F(WatchedFileTest, OnlyOtherBytesCountAsAChange) {
  WatchedFile file = Watch(3 << 20);
  fs::last_write_time("data", fs::file_time_type::clock::now());
  fs::rename("data", "moved");
  WriteBytes("data", "another file");
  EXPECT_EQ(file.CheckUnchanged(), absl::OkStatus());

  fs::rename("moved", "data");
  const fs::file_time_type time = fs::last_write_time("data");
  Change(1'234'567);
  fs::last_write_time("data", time);
  EXPECT_TRUE(Refuses(file.CheckUnchanged(), {"data changed while in use"}));
}

TEST_F(WatchedFileTest, InALargeFileTheTimeTellsWhatTheDigestLeavesOut) {
  WatchedFile file = Watch(4 * kMostDigestedBytes);
  EXPECT_FALSE(file.digest_is_whole());
  Change((1 << 20) + 1);
  EXPECT_TRUE(Refuses(file.CheckUnchanged(), {"data changed while in use"}));
}

}  // namespace
}  // namespace sluice
