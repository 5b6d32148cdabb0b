// Pairs the images of one folder with the masks of another.
#include <filesystem>
#include <map>
#include <numeric>
#include <utility>

#include "core/base/status.h"
#include "job/data/image_set.h"

namespace sluice {
namespace {

// Some of a set's images, in an order of its own.
class Selection final : public ImageSet {
 public:
  Selection(std::unique_ptr<ImageSet> all, std::vector<int64_t> chosen,
            std::unique_ptr<ImageSet> masks = nullptr, std::string ignored = "")
      : all_(std::move(all)),
        chosen_(std::move(chosen)),
        masks_(std::move(masks)),
        ignored_(std::move(ignored)) {}

  int64_t size() const override { return std::ssize(chosen_); }
  int64_t Label(int64_t /*sample*/) const override { return 0; }
  const std::vector<std::string>& classes() const override { return all_->classes(); }
  std::string Name(int64_t sample) const override { return all_->Name(chosen_[sample]); }
  absl::Status Read(int64_t sample, std::string& file) const override {
    return all_->Read(chosen_[sample], file);
  }
  uint64_t Fingerprint() const override { return all_->Fingerprint(); }
  const ImageSet* masks() const override { return masks_.get(); }
  std::string DescribeIgnored() const override { return ignored_; }

 private:
  std::unique_ptr<ImageSet> all_;
  std::vector<int64_t> chosen_;
  std::unique_ptr<ImageSet> masks_;
  std::string ignored_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ImageSet>> OpenMaskedImages(const std::string& path,
                                                           const std::string& masks) {
  using Path = std::filesystem::path;
  ASSIGN_OR_RETURN(std::unique_ptr<ImageSet> images, OpenLooseImages(path));
  ASSIGN_OR_RETURN(std::unique_ptr<ImageSet> files, OpenLooseImages(masks));
  const auto stem = [](const std::string& name, const std::string& root) {
    return Path(name).lexically_relative(root).replace_extension();
  };
  std::map<Path, int64_t> by_stem;
  for (int64_t i = 0; i < files->size(); ++i) {
    const auto [entry, is_new] = by_stem.try_emplace(stem(files->Name(i), masks), i);
    if (!is_new)
      return Invalid(files->Name(entry->second), " and ", files->Name(i),
                     " could each be the mask of one image; keep one");
  }
  std::vector<int64_t> partners;
  for (int64_t i = 0; i < images->size(); ++i) {
    const Path name = stem(images->Name(i), path);
    const auto found = by_stem.find(name);
    if (found == by_stem.end())
      return Invalid(images->Name(i), " has no mask, which would be ", (masks / name).string(), ".png");
    partners.push_back(found->second);
  }
  std::string ignored = images->DescribeIgnored();
  if (const int64_t spare = files->size() - images->size(); spare > 0)
    absl::StrAppend(&ignored, ignored.empty() ? "" : "; ", "masks in ", masks,
                    " that have no image, and are not used: ", spare);
  std::vector<int64_t> all(images->size());
  std::iota(all.begin(), all.end(), 0);
  return std::make_unique<Selection>(std::move(images), std::move(all),
                                     std::make_unique<Selection>(std::move(files), std::move(partners)),
                                     std::move(ignored));
}

}  // namespace sluice
