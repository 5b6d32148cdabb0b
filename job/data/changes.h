// Notices that data has changed: during a run, or between a checkpoint and its resumption.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "job/io/file_system.h"

namespace sluice {

// To read more than this would hold up a run's start, so a digest of more is of evenly spread pieces.
inline constexpr int64_t kMostDigestedBytes = int64_t{256} << 20;

// A checksum of all of a file, or of evenly spread pieces of it with about `most_bytes` in all.
absl::StatusOr<uint32_t> DigestOfFile(const InputFile& file, int64_t most_bytes = kMostDigestedBytes);

// A file that stays open while its rows are read. To give its name to another file changes nothing here.
class WatchedFile {
 public:
  static absl::StatusOr<WatchedFile> Open(const std::string& path);
  // Reads the file. Call it once, before the rest.
  absl::Status Load();

  uint32_t digest() const { return digest_; }
  bool digest_is_whole() const { return stamp_.size <= kMostDigestedBytes; }
  int64_t modified() const { return stamp_.modified; }
  // Whether all that has been read so far is as it was at first. One system call, if the file is left alone.
  absl::Status CheckUnchanged();

 private:
  std::unique_ptr<InputFile> file_;
  FileStamp stamp_;
  uint32_t digest_ = 0;
};

// For samples whose files are opened for each read, and are too many to look at in advance. Any thread may
// call it.
class SampleLedger {
 public:
  // Before the files are listed.
  SampleLedger();
  void Resize(int64_t samples) { checksums_ = std::vector<std::atomic<uint32_t>>(samples); }

  // Whether these are the bytes that the sample had before; or, at its first read, whether its file is older
  // than the ledger.
  bool Accepts(int64_t sample, std::string_view bytes, const InputFile& file) const;

 private:
  int64_t opened_;
  mutable std::vector<std::atomic<uint32_t>> checksums_;  // 0 before the first read.
};

}  // namespace sluice
