// Reads, decodes and transforms a batch's images on several threads, straight into the batch.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "core/tensor.h"
#include "job/data/image/recipe.h"
#include "job/data/image_set.h"
#include "job/data/sources/stock_source.h"
#include "job/data/thread_team.h"

namespace sluice {

// The edges of each sample's erased box, for pixels that are read as bytes. As four inputs, they need no
// kernel to part them.
inline constexpr const char* kErasedEdges[] = {"erased_left", "erased_top", "erased_right", "erased_bottom"};

class PhotoLoader {
 public:
  struct Options {
    image::Recipe recipe;
    uint64_t seed = 0;
    int threads = 1;
    // An image that cannot be read is no error. It gets an ignored target, and another image's pixels.
    bool skip_unreadable = false;
    ColumnUse masks;  // What their pixels may be.
  };

  // `images` must outlive the loader.
  static absl::StatusOr<std::unique_ptr<PhotoLoader>> Start(const ImageSet& images, const Options& options);
  PhotoLoader(const PhotoLoader&) = delete;
  PhotoLoader& operator=(const PhotoLoader&) = delete;
  ~PhotoLoader();

  int threads() const { return options_.threads; }
  ThreadTeam& team() { return *team_; }

  // Fills those of PixelInput's tensors and the targets that `rows` has. For one caller at a time. An error
  // names the first image that is at fault.
  absl::Status Read(std::span<const int64_t> samples, int64_t epoch, const Tensors& rows);
  // The error that Read meets for this sample, if any. Any thread may ask.
  absl::Status Check(int64_t sample, int64_t epoch) const;

 private:
  class Worker;

  PhotoLoader(const ImageSet& images, const Options& options);

  const ImageSet& images_;
  Options options_;
  std::vector<std::unique_ptr<Worker>> workers_;  // One for each thread.
  std::unique_ptr<ThreadTeam> team_;
};

}  // namespace sluice
