// A run's metrics.jsonl. It is open for as long as the run lasts, so its lock is also the folder's.
#pragma once

#include <cstdint>
#include <cstdio>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace sluice {

class MetricsFile {
 public:
  // Fails if another process has it open, or if it exists and `must_be_new`.
  static absl::StatusOr<MetricsFile> Open(const std::string& path, bool must_be_new);

  // Whether its rows reach this step, and end with an evaluation if `evaluated`.
  absl::StatusOr<bool> EndsAt(int64_t step, bool evaluated);
  // Drops all that follows this step's own row, or else its evaluation's.
  absl::Status KeepUpTo(int64_t step, bool keep_evaluation);

  absl::Status Append(std::string_view line);
  absl::Status Sync();
  // Gives a check that its path still leads to this file. It may outlive this, and any thread may call it.
  std::function<absl::Status()> Ownership() const;

 private:
  struct Closer {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };
  struct Extent {
    int64_t step = 0;              // The last one, not above the one asked for, that has a whole row.
    int64_t bytes = 0;             // To the end of that row.
    int64_t evaluation_bytes = 0;  // Of the evaluation that follows it, if one does.
  };

  MetricsFile(std::string path, std::FILE* file) : path_(std::move(path)), file_(file) {}
  absl::Status Lock();
  absl::StatusOr<Extent> Measure(int64_t step);
  absl::Status Cannot(std::string_view action) const;

  std::string path_;
  std::unique_ptr<std::FILE, Closer> file_;
};

}  // namespace sluice
