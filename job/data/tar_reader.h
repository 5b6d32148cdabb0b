// Lists a tar file by its headers alone: v7, ustar, pax and GNU.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "job/io/file_system.h"

namespace sluice {

struct TarMember {
  std::string name;
  bool regular = false;  // Otherwise a link, a device or the like.
  // Where its bytes lie, which is within the file.
  int64_t offset = 0;
  int64_t size = 0;
};

// Archives that were joined end to end are read as one. Errors are Invalid, and name the file.
class TarReader {
 public:
  // `file` must outlive it.
  explicit TarReader(const InputFile& file) : file_(file) {}

  // Passes over folders. Nothing at the end.
  absl::StatusOr<std::optional<TarMember>> Next();
  // A few bytes that lie within the file, which stay until the next call.
  absl::StatusOr<std::string_view> Peek(int64_t offset, int64_t size);

 private:
  // Moves on to it. Empty at the end.
  absl::StatusOr<std::string_view> NextHeader();
  // That the header at `next_` is wrong.
  absl::Status Damaged(std::string_view problem) const;

  const InputFile& file_;
  int64_t next_ = 0;
  std::string window_;
  int64_t window_start_ = 0;
};

}  // namespace sluice
