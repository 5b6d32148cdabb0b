// Files as the engine reads and writes them. Every error names its path.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace sluice {

// Closes when destroyed.
class OutputFile {
 public:
  virtual ~OutputFile() = default;

  // Unbuffered: other processes see the bytes at once.
  virtual absl::Status Append(std::string_view bytes) = 0;
  virtual absl::Status Sync() = 0;
};

// All writes go through this, so that tests can make any of them fail.
class FileSystem {
 public:
  static FileSystem& Local();

  virtual ~FileSystem() = default;

  // Makes missing parents too. The folder may exist.
  virtual absl::Status CreateFolder(const std::string& path) = 0;
  // Fails if the file exists.
  virtual absl::StatusOr<std::unique_ptr<OutputFile>> CreateFile(const std::string& path) = 0;
  // Replaces `to` atomically and durably.
  virtual absl::Status Rename(const std::string& from, const std::string& to) = 0;
  // A file, or a folder with all that it holds. It need not exist.
  virtual absl::Status Remove(const std::string& path) = 0;
};

// Afterwards `path` holds all of `pieces`, or, after an error or a crash, what it held before.
absl::Status ReplaceFile(const std::string& path, std::span<const std::string_view> pieces,
                         FileSystem& files = FileSystem::Local());

// A regular file that the user named, so its faults are Invalid. Any thread may read.
class InputFile {
 public:
  static absl::StatusOr<std::unique_ptr<InputFile>> Open(const std::string& path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  const std::string& path() const { return path_; }
  int64_t size() const { return size_; }
  int descriptor() const { return descriptor_; }

  // Fills all `bytes`, or fails.
  absl::Status Read(int64_t offset, int64_t bytes, void* destination) const;

 private:
  InputFile(std::string path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}

  std::string path_;
  int descriptor_;
  int64_t size_ = 0;
};

// The whole of a file that may have at most `limit` bytes.
absl::StatusOr<std::string> ReadFile(const std::string& path, int64_t limit);

// `path` as seen from the folder of `file`, made absolute.
std::string PathBeside(const std::string& file, const std::string& path);

}  // namespace sluice
