// Files as the engine reads and writes them. Every error names its path.
#pragma once

#include <cstdint>
#include <memory>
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
  // Makes the next Append write at this offset, which may be past the end.
  virtual absl::Status Seek(int64_t offset) = 0;
  virtual absl::Status Sync() = 0;
};

// Checkpoints and saved files are written through this, so that tests can make any of them fail.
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

// A file that takes the place of `path` whole or not at all. Unless it is committed, it is removed.
class Replacement {
 public:
  // Refuses a pipe or a device, which would become a plain file.
  static absl::StatusOr<std::unique_ptr<Replacement>> Begin(const std::string& path,
                                                            FileSystem& files = FileSystem::Local());
  Replacement(const Replacement&) = delete;
  Replacement& operator=(const Replacement&) = delete;
  ~Replacement();

  absl::Status Append(std::string_view bytes) { return Blame(file_->Append(bytes)); }
  absl::Status Seek(int64_t offset) { return Blame(file_->Seek(offset)); }
  absl::Status Commit();

 private:
  Replacement(std::string path, FileSystem& files);
  absl::Status Blame(const absl::Status& status) const;

  std::string path_;
  std::string draft_;
  FileSystem& files_;
  std::unique_ptr<OutputFile> file_;
  bool committed_ = false;
};

// Afterwards `path` holds all of `text`, or, after an error or a crash, what it held before.
absl::Status ReplaceFile(const std::string& path, std::string_view text,
                         FileSystem& files = FileSystem::Local());

// Also a link whose target has gone, so that reading it says so.
bool IsListed(const std::string& path);

// What the file system says of a file's content. Times are in nanoseconds since 1970.
struct FileStamp {
  int64_t size = 0;
  int64_t modified = 0;
  int64_t changed = 0;  // Also by a new name or mode. Unlike `modified`, no program can set it back.

  bool operator==(const FileStamp&) const = default;
};

// A regular file that the user named, so its faults are Invalid. Any thread may read.
class InputFile {
 public:
  static absl::StatusOr<std::unique_ptr<InputFile>> Open(const std::string& path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  const std::string& path() const { return path_; }
  int64_t size() const { return stamp_.size; }
  // When it was opened, and now.
  const FileStamp& stamp() const { return stamp_; }
  absl::StatusOr<FileStamp> Stamp() const;
  // Fails if it has been written since it was opened.
  absl::Status CheckUnmodified() const;
  int descriptor() const { return descriptor_; }

  // Fills all `bytes`, or fails.
  absl::Status Read(int64_t offset, int64_t bytes, void* destination) const;
  absl::StatusOr<std::string> ReadRange(int64_t begin, int64_t end) const;
  // For a kind of file that may have at most `limit` bytes.
  absl::StatusOr<std::string> ReadAll(int64_t limit) const;
  // All its bytes, for reading only. They take no memory but the kernel's cache of those that are read.
  absl::StatusOr<std::shared_ptr<void>> Map() const;

 private:
  InputFile(std::string path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}

  std::string path_;
  int descriptor_;
  FileStamp stamp_;
};

// The error for an input that no longer holds what was read of it.
absl::Status ChangedInUse(const std::string& name);

// While it lives, InputFile refuses to open the file at `path`, by whatever name, so that a command cannot
// replace what it reads. One at a time.
class ReservedForOutput {
 public:
  // `name` is what errors call it, such as "--output".
  ReservedForOutput(const std::string& path, std::string name);
  ReservedForOutput(const ReservedForOutput&) = delete;
  ReservedForOutput& operator=(const ReservedForOutput&) = delete;
  ~ReservedForOutput();

  absl::Status CheckIsNot(const std::string& input) const;

 private:
  std::string path_;
  std::string name_;
};

// The whole of a file that may have at most `limit` bytes.
absl::StatusOr<std::string> ReadFile(const std::string& path, int64_t limit);

// `path` as seen from the folder of `file`, made absolute.
std::string PathBeside(const std::string& file, const std::string& path);

}  // namespace sluice
