#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "gtest/gtest.h"

namespace sluice {

// Each test runs in an empty current folder of its own.
class ScratchTest : public testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  // Where the test began: the root of the runfiles.
  const std::string& start() const { return start_; }
  const std::string& here() const { return here_; }

 private:
  std::string start_;
  std::string here_;
};

// Makes the file's folder too, and returns `path`.
std::string WriteBytes(const std::string& path, std::string_view bytes);
std::string ReadBytes(const std::string& path);
// The names in a folder, sorted.
std::vector<std::string> ListFolder(const std::string& path);

// The bytes of an IDX file.
std::string IdxBytes(const std::vector<int>& shape, std::string_view elements, char type = 0x08);

testing::AssertionResult Mentions(std::string_view text, std::initializer_list<std::string_view> parts);
// Whether the status blames the user, in words that include all of `parts`.
testing::AssertionResult Refuses(const absl::Status& status, std::initializer_list<std::string_view> parts);

}  // namespace sluice
