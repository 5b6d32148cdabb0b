#include "test/job/files/scratch.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

namespace sluice {

namespace fs = std::filesystem;

void ScratchTest::SetUp() {
  start_ = fs::current_path();
  std::string pattern = testing::TempDir() + "scratch-XXXXXX";
  ASSERT_NE(mkdtemp(pattern.data()), nullptr);
  here_ = fs::canonical(pattern);
  fs::current_path(here_);
}

void ScratchTest::TearDown() {
  fs::current_path(start_);
  fs::remove_all(here_);
}

std::string WriteBytes(const std::string& path, std::string_view bytes) {
  fs::create_directories(fs::absolute(path).parent_path());
  EXPECT_TRUE(std::ofstream(path, std::ios::binary) << bytes) << path;
  return path;
}

std::string ReadBytes(const std::string& path) {
  const std::ifstream file(path, std::ios::binary);
  EXPECT_TRUE(file) << "cannot read " << path;
  std::ostringstream bytes;
  bytes << file.rdbuf();
  return bytes.str();
}

std::vector<std::string> ListFolder(const std::string& path) {
  std::vector<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(path)) {
    names.push_back(entry.path().filename());
  }
  std::ranges::sort(names);
  return names;
}

std::string IdxBytes(const std::vector<int>& shape, std::string_view elements, char type) {
  std::string bytes = {0, 0, type, static_cast<char>(shape.size())};
  for (const int size : shape) {
    for (const int shift : {24, 16, 8, 0}) bytes += static_cast<char>(size >> shift);
  }
  return bytes.append(elements);
}

testing::AssertionResult Mentions(std::string_view text, std::initializer_list<std::string_view> parts) {
  for (const std::string_view part : parts) {
    if (text.find(part) == std::string_view::npos) {
      return testing::AssertionFailure() << "no <" << part << "> in: " << text;
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult Refuses(const absl::Status& status, std::initializer_list<std::string_view> parts) {
  if (!absl::IsInvalidArgument(status)) return testing::AssertionFailure() << "the status is " << status;
  return Mentions(status.message(), parts);
}

}  // namespace sluice
