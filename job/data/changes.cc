#include "job/data/changes.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "absl/crc/crc32c.h"
#include "core/base/status.h"

namespace sluice {

absl::StatusOr<uint32_t> DigestOfFile(const InputFile& file, int64_t most_bytes) {
  const int64_t piece_bytes = std::min(most_bytes, int64_t{1} << 20);
  const int64_t pieces = (file.size() + piece_bytes - 1) / piece_bytes;
  const int64_t taken = std::min(pieces, most_bytes / piece_bytes);
  absl::crc32c_t crc{0};
  std::string piece;
  for (int64_t i = 0; i < taken; ++i) {
    const int64_t offset = i * (pieces - 1) / std::max<int64_t>(taken - 1, 1) * piece_bytes;
    piece.resize(std::min(piece_bytes, file.size() - offset));
    RETURN_IF_ERROR(file.Read(offset, std::ssize(piece), piece.data()));
    crc = absl::ExtendCrc32c(crc, piece);
  }
  return static_cast<uint32_t>(crc);
}

absl::StatusOr<WatchedFile> WatchedFile::Open(const std::string& path) {
  WatchedFile watched;
  ASSIGN_OR_RETURN(watched.file_, InputFile::Open(path));
  watched.stamp_ = watched.file_->stamp();
  return watched;
}

absl::Status WatchedFile::Load() {
  ASSIGN_OR_RETURN(digest_, DigestOfFile(*file_));
  // The header was read earlier, and may no longer be that of these bytes.
  return file_->CheckUnmodified();
}

absl::Status WatchedFile::CheckUnchanged() {
  ASSIGN_OR_RETURN(const FileStamp now, file_->Stamp());
  if (now == stamp_) return absl::OkStatus();
  // A touch, a new mode or a new name is harmless, as far as the digest can show that.
  if (now.size != stamp_.size || (now.modified != stamp_.modified && !digest_is_whole()))
    return ChangedInUse(file_->path());
  // A write stamps the file before its bytes arrive, and the next ones may leave the same stamp.
  for (const int seconds : {0, 1}) {
    std::this_thread::sleep_for(std::chrono::seconds(seconds));
    const absl::StatusOr<uint32_t> digest = DigestOfFile(*file_);
    if (!digest.ok() || *digest != digest_) return ChangedInUse(file_->path());
  }
  stamp_ = now;
  return absl::OkStatus();
}

SampleLedger::SampleLedger()
    : opened_(std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count()) {}

bool SampleLedger::Accepts(int64_t sample, std::string_view bytes, const InputFile& file) const {
  const uint32_t checksum = std::max<uint32_t>(static_cast<uint32_t>(absl::ComputeCrc32c(bytes)), 1);
  if (const uint32_t known = checksums_[sample]; known != 0) return known == checksum;
  const absl::StatusOr<FileStamp> stamp = file.Stamp();
  if (!stamp.ok() || stamp->changed > opened_) return false;
  checksums_[sample] = checksum;
  return true;
}

}  // namespace sluice
