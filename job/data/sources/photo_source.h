// The sources `image_folder` and `webdataset`.
#pragma once

#include <memory>
#include <string>

#include "job/data/image_set.h"
#include "job/data/sources/photo_loader.h"
#include "job/data/sources/stock_source.h"

namespace sluice {

class PhotoSource final : public StockSource {
 public:
  // `setting` is the one that names `path`. No image is opened.
  static OpenedSource Of(const std::string& path, std::string_view setting,
                         absl::FunctionRef<absl::StatusOr<std::unique_ptr<ImageSet>>()> list,
                         const sources::ImageOptions& options, const Labels& labels);

  int64_t samples() const override { return images_->size(); }
  Columns columns() const override;
  absl::Status Read(std::span<const int64_t> samples, int64_t epoch, const Tensors& rows) const override;

  absl::Status Load(const Needs& needs) override;
  Notes identity() const override { return identity_; }
  void Share(int64_t items, absl::FunctionRef<void(int64_t item)> work) const override;
  absl::Status Blame(const std::string& column, const absl::Status& status) const override;

  const ImageSet& images() const { return *images_; }
  const image::Recipe& recipe() const { return recipe_; }
  bool skips_unreadable() const { return options_.skip_unreadable; }
  // After Load.
  const PhotoLoader& loader() const { return *loader_; }

 private:
  absl::Status CheckLabels(int64_t classes, const Needs& needs) const;

  std::string path_;
  std::string label_;
  std::string threads_label_;
  sources::ImageOptions options_;
  image::Recipe recipe_;
  std::unique_ptr<ImageSet> images_;
  std::unique_ptr<PhotoLoader> loader_;
  Notes identity_;
};

}  // namespace sluice
