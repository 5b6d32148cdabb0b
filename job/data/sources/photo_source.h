// The sources `image_folder` and `webdataset`.
#pragma once

#include <memory>
#include <string>

#include "job/data/image_set.h"
#include "job/data/sources/photo_loader.h"
#include "job/data/sources/pixel_input.h"
#include "job/data/sources/sample_source.h"

namespace sluice {

class PhotoSource final : public SampleSource {
 public:
  // Lists the images, and opens none.
  static absl::StatusOr<std::unique_ptr<SampleSource>> Open(const JobFile& file, const JobModel& model,
                                                            Mode mode);

  int64_t samples() const override { return images_->size(); }
  absl::Status Load(const Needs& needs) override;
  absl::Status Read(std::span<const int64_t> samples, int64_t epoch, const Tensors& rows) const override;
  Notes identity() const override { return identity_; }

  const ImageSet& images() const { return *images_; }
  PixelInput pixel_input() const;

  // After Load.
  const PhotoLoader& loader() const { return *loader_; }

 private:
  PhotoSource(const JobFile& file, Mode mode, const image::Recipe& recipe)
      : SampleSource(file, mode), recipe_(recipe) {}
  absl::Status CheckLabels(int64_t classes) const;

  image::Recipe recipe_;
  std::unique_ptr<ImageSet> images_;
  std::unique_ptr<PhotoLoader> loader_;
  Notes identity_;
};

}  // namespace sluice
