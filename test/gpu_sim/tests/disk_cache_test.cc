#include "kernels/cuda/runtime/disk_cache.h"

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "kernels/cuda/runtime/compiler.h"

namespace sluice::cuda {
namespace {

namespace fs = std::filesystem;

class DiskCache : public testing::Test {
 protected:
  void SetUp() override {
    if (const char* before = std::getenv("SLUICE_CACHE")) before_ = before;
    ASSERT_NE(mkdtemp(folder_.data()), nullptr);
    setenv("SLUICE_CACHE", folder_.c_str(), /*replace=*/1);
  }
  void TearDown() override {
    setenv("SLUICE_CACHE", before_.c_str(), /*replace=*/1);
    fs::remove_all(folder_);
  }

  std::vector<fs::path> FilesOf(const std::string& kind) const {
    return {fs::directory_iterator(fs::path(folder_) / kind), fs::directory_iterator()};
  }

  std::string before_;
  std::string folder_ = testing::TempDir() + "cache.XXXXXX";
};

TEST_F(DiskCache, KeepsBytesByKindAndKey) {
  const std::string bytes("a\0b\n", 4);
  EXPECT_EQ(disk_cache::Load("kind", "key"), std::nullopt);
  disk_cache::Store("kind", "key", "older");
  disk_cache::Store("kind", "key", bytes);
  disk_cache::Store("kind", "nothing", "");
  EXPECT_EQ(disk_cache::Load("kind", "key"), bytes);
  EXPECT_EQ(disk_cache::Load("kind", "nothing"), "");
  EXPECT_EQ(disk_cache::Load("kind", "ke"), std::nullopt);
  EXPECT_EQ(disk_cache::Load("other", "key"), std::nullopt);
  EXPECT_EQ(FilesOf("kind").size(), 2);
}

TEST_F(DiskCache, NoticesAnyChangedByteAndAnyCut) {
  disk_cache::Store("kind", "key", "bytes");
  const fs::path file = FilesOf("kind").at(0);
  for (uintmax_t at = 0, size = fs::file_size(file); at < size; ++at) {
    std::fstream(file).seekp(static_cast<std::streamoff>(at)).put('#');
    EXPECT_EQ(disk_cache::Load("kind", "key"), std::nullopt) << at;
    disk_cache::Store("kind", "key", "bytes");
    fs::resize_file(file, at);
    EXPECT_EQ(disk_cache::Load("kind", "key"), std::nullopt) << at;
    disk_cache::Store("kind", "key", "bytes");
    EXPECT_EQ(disk_cache::Load("kind", "key"), "bytes");
  }
}

TEST_F(DiskCache, NeverGivesAnotherKeysBytes) {
  disk_cache::Store("first", "a", "of a");
  disk_cache::Store("second", "b", "of b");
  fs::rename(FilesOf("first").at(0), FilesOf("second").at(0));
  EXPECT_EQ(disk_cache::Load("second", "b"), std::nullopt);
}

TEST_F(DiskCache, ReadersSeeWholeEntriesWhileOthersWrite) {
  constexpr size_t kBytes = 20000;
  std::vector<std::jthread> ranks(4);
  for (char letter = 'a'; std::jthread& rank : ranks) {
    rank = std::jthread([own = letter++] {
      for (int round = 0; round < 30; ++round) {
        disk_cache::Store("kind", "key", std::string(kBytes, own));
        const std::string bytes = disk_cache::Load("kind", "key").value_or("missing");
        EXPECT_TRUE(bytes == std::string(kBytes, bytes[0]));
      }
    });
  }
  ranks.clear();
  EXPECT_EQ(FilesOf("kind").size(), 1);
}

TEST_F(DiskCache, WarnsOnceOfAFolderThatCannotBeWritten) {
  std::ofstream(folder_ + "/kind") << "a file in the folder's place";
  testing::internal::CaptureStderr();
  disk_cache::Store("kind", "a", "bytes");
  disk_cache::Store("kind", "b", "bytes");
  const std::string said = testing::internal::GetCapturedStderr();
  const std::vector<std::string> around = absl::StrSplit(said, absl::StrCat("cannot write in ", folder_));
  EXPECT_EQ(around.size(), 2) << said;
  EXPECT_EQ(disk_cache::Load("kind", "a"), std::nullopt);
}

TEST_F(DiskCache, AKernelIsCompiledOnceForEachSourceAndArchitecture) {
  const std::string source = "__global__ void Clear(int* x) { *x = 0; }";
  const std::string cubin = CubinOf(source, 90).value();
  const fs::path file = FilesOf("kernels").at(0);
  // Compiling replaces the file, which then is no longer this one.
  const fs::path first = fs::path(folder_) / "first";
  fs::create_hard_link(file, first);
  EXPECT_EQ(CubinOf(source, 90).value(), cubin);
  EXPECT_TRUE(fs::equivalent(file, first));

  fs::resize_file(file, fs::file_size(file) - 1);
  EXPECT_EQ(CubinOf(source, 90).value(), cubin);
  EXPECT_EQ(fs::file_size(file), fs::file_size(first) + 1);

  EXPECT_EQ(CubinOf(source, 80).status(), absl::OkStatus());
  EXPECT_NE(CubinOf(source + "__device__ int more;", 90).value(), cubin);
  EXPECT_EQ(FilesOf("kernels").size(), 3);
}

TEST_F(DiskCache, KernelsStayOutOfItWhenItIsSwitchedOff) {
  setenv("SLUICE_CUDA_DISABLE", "kernel_cache", /*replace=*/1);
  EXPECT_EQ(CubinOf("__global__ void Nothing() {}", 90).status(), absl::OkStatus());
  unsetenv("SLUICE_CUDA_DISABLE");
  EXPECT_TRUE(fs::is_empty(folder_));
}

}  // namespace
}  // namespace sluice::cuda
