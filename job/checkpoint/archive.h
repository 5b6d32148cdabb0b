// A folder of checkpoints. Whatever call is cut short, it keeps the newest whole one under a name that List
// gives.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "job/checkpoint/manifest.h"
#include "job/io/file_system.h"

namespace sluice::checkpoint {

// These take the path of one checkpoint.
std::string ManifestPath(const std::string& path);
std::string FilePath(const std::string& path, int64_t file);
// The error is Unimplemented for one that is as it was written, but that this release cannot read.
absl::StatusOr<Manifest> ReadManifest(const std::string& path);
absl::Status WriteManifest(const std::string& path, const Manifest& manifest, FileSystem& files);
absl::Status CheckSizes(const std::string& path, const Manifest& manifest);
// Reads all of the file.
absl::Status CheckContent(const std::string& path, int64_t file, const Manifest::File& expected);

// One rank changes it, from one thread.
class Archive {
 public:
  // What one save leaves for the next, so that a save's work does not grow with the checkpoints that are
  // kept.
  struct Kept {
    std::deque<int64_t> steps;  // Of the whole ones, rising.
    size_t saves_since_scan = 0;
  };

  explicit Archive(std::string folder, FileSystem& files = FileSystem::Local(),
                   std::shared_ptr<Kept> kept = std::make_shared<Kept>());

  std::string PathOf(int64_t step) const;
  std::string DraftOf(int64_t step) const;
  // The checkpoints' names, newest first, whole or not. The folder need not exist.
  absl::StatusOr<std::vector<std::string>> List() const;
  std::string PathOf(const std::string& name) const;

  // Makes an empty draft, and removes what killed saves have left.
  absl::Status Begin(int64_t step) const;
  // Makes a complete draft a checkpoint, in place of any other of its step.
  absl::Status Publish(int64_t step) const;
  // Removes what is older than `keep` whole checkpoints, counting back from the one just published. Those at
  // the paths `damaged` do not count, nor do those whose manifests or sizes are wrong.
  absl::Status Prune(int64_t step, int keep, const std::set<std::string>& damaged) const;

 private:
  // Whether the save of `step` looks at the whole folder again.
  bool Scans(int64_t step) const;
  absl::Status Discard(const std::string& path, int64_t step) const;

  std::string folder_;
  FileSystem& files_;
  std::shared_ptr<Kept> kept_;
};

}  // namespace sluice::checkpoint
