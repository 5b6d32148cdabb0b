#include "job/data/sources/photo_source.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_join.h"
#include "core/base/hash.h"
#include "core/base/status.h"
#include "job/data/batches.h"
#include "job/data/changes.h"
#include "job/data/sources/image_options.h"

namespace sluice {
namespace {

// Of all files of a small set. Of a large one, of as many as a start can afford, from all over it.
uint32_t DigestOf(const ImageSet& images) {
  constexpr int64_t kMostFiles = 1 << 14;
  const Batches order{.samples = images.size(), .batch = images.size(), .shuffle_seed = 0};
  absl::crc32c_t crc{0};
  std::string file;
  for (int64_t bytes = 0; const int64_t sample : order.Samples(0, 0, std::min(kMostFiles, images.size()))) {
    if (bytes >= kMostDigestedBytes) break;
    if (!images.Read(sample, file).ok()) file.clear();
    crc = absl::ExtendCrc32c(crc, file);
    bytes += std::ssize(file);
    if (images.masks() != nullptr && images.masks()->Read(sample, file).ok())
      crc = absl::ExtendCrc32c(crc, file);
  }
  return static_cast<uint32_t>(crc);
}

uint64_t HashOfFirstFiles(const ImageSet& images) {
  constexpr int64_t kFiles = 4;
  uint64_t hash = StableHash("");
  std::string file;
  for (int64_t sample = 0; sample < std::min(kFiles, images.size()); ++sample) {
    if (images.Read(sample, file).ok()) hash = StableHash(file, hash);
  }
  return hash;
}

Notes IdentityOf(const ImageSet& images, const image::Recipe& recipe) {
  const uint64_t classes = StableHash(absl::StrJoin(images.classes(), "/"));
  return {{"classes", absl::StrCat(images.classes().size(), " names with the hash ", absl::Hex(classes))},
          {"images", absl::StrCat(images.size(), " files with the hash ", absl::Hex(images.Fingerprint()))},
          {"normalisation",
           absl::StrCat("mean ", absl::StrJoin(recipe.mean, " "), ", std ", absl::StrJoin(recipe.std, " "))},
          {"values", absl::StrCat("hash ", absl::Hex(HashOfFirstFiles(images)))},
          {kContents, absl::StrCat("hash ", absl::Hex(DigestOf(images)))}};
}

OpenedSource OpenFolderOfJob(const SourceKind::Request& request) {
  const config::Source::ImageFolder& keys = request.keys.image_folder();
  const auto list = [&] {
    return keys.has_masks() ? OpenMaskedImages(keys.path(), keys.masks())
                            : OpenImageFolder(keys.path(), request.classes);
  };
  return PhotoSource::Of(keys.path(), "path", list, request.image, request.labels);
}

OpenedSource OpenShardsOfJob(const SourceKind::Request& request) {
  const std::string& shards = request.keys.webdataset().shards();
  return PhotoSource::Of(
      shards, "shards", [&] { return OpenWebDataset(shards); }, request.image, request.labels);
}

const bool kImageFolderIsKnown =
    RegisterSource({"image_folder", SourceKind::Content::kPhotos, OpenFolderOfJob});
const bool kWebDatasetIsKnown = RegisterSource({"webdataset", SourceKind::Content::kPhotos, OpenShardsOfJob});

}  // namespace

OpenedSource sources::ImageFolder(const std::string& path, const ImageOptions& options,
                                  const std::vector<std::string>& classes) {
  return PhotoSource::Of(path, "path", [&] { return OpenImageFolder(path, classes); }, options, PlainLabel);
}

OpenedSource sources::WebDataset(const std::string& shards, const ImageOptions& options) {
  return PhotoSource::Of(shards, "shards", [&] { return OpenWebDataset(shards); }, options, PlainLabel);
}

OpenedSource sources::ImagesWithMasks(const std::string& path, const std::string& masks,
                                      const ImageOptions& options) {
  return PhotoSource::Of(path, "path", [&] { return OpenMaskedImages(path, masks); }, options, PlainLabel);
}

OpenedSource PhotoSource::Of(const std::string& path, std::string_view setting,
                             absl::FunctionRef<absl::StatusOr<std::unique_ptr<ImageSet>>()> list,
                             const sources::ImageOptions& options, const Labels& labels) {
  auto source = std::make_shared<PhotoSource>();
  source->path_ = path;
  source->label_ = labels(setting);
  source->threads_label_ = labels("data.threads");
  source->options_ = options;
  ASSIGN_OR_RETURN(source->recipe_, RecipeOf(options, labels));
  absl::StatusOr<std::unique_ptr<ImageSet>> images = list();
  RETURN_IF_ERROR(Annotate(source->label_, images.status()));
  source->images_ = *std::move(images);
  if (source->images_->masks() == nullptr) return source;
  if (source->recipe_.kind == image::Recipe::Kind::kSwin)
    return Annotate(
        labels("data.augment"),
        Invalid("swin turns and shears images, which their masks would not follow; use crop_flip"));
  if (options.skip_unreadable)
    return Annotate(labels("data.image.skip_unreadable"), Invalid("images with masks cannot be skipped"));
  return source;
}

Columns PhotoSource::columns() const {
  const auto [width, height] = recipe_.size;
  return {{kInput, {DType::kF32, {image::kChannels, height, width}}},
          {kTarget, {DType::kI64, images_->masks() != nullptr ? Shape{height, width} : Shape()}}};
}

absl::Status PhotoSource::CheckLabels(int64_t classes, const Needs& needs) const {
  const int64_t named = std::ssize(images_->classes());
  // With a class missing, the folder's own order would give wrong numbers to those after it.
  if (named != 0 && named != classes && needs.numbers_classes) {
    return Invalid(
        path_, " has ", named, " classes and the model has ", classes,
        "; the training shards name none, so it needs a folder for each, sorted as their labels are");
  }
  for (int64_t sample = 0; sample < samples(); ++sample) {
    if (const int64_t label = images_->Label(sample);
        label >= classes && label != needs.uses.at(kTarget).ignore) {
      return Invalid(images_->Name(sample), " has the label ", label, ", but the model has ", classes,
                     " classes, so labels go from 0 to ", classes - 1);
    }
  }
  return absl::OkStatus();
}

absl::Status PhotoSource::Load(const Needs& needs) {
  const ColumnUse use = needs.uses.contains(kTarget) ? needs.uses.at(kTarget) : ColumnUse();
  if (use.classes) RETURN_IF_ERROR(Annotate(label_, CheckLabels(*use.classes, needs)));
  identity_ = IdentityOf(*images_, recipe_);
  absl::StatusOr<std::unique_ptr<PhotoLoader>> loader =
      PhotoLoader::Start(*images_, {.recipe = recipe_,
                                    .seed = needs.seed,
                                    .threads = options_.threads.value_or(needs.ReadingThreads()),
                                    .skip_unreadable = options_.skip_unreadable,
                                    .masks = use});
  RETURN_IF_ERROR(Annotate(threads_label_, loader.status()));
  loader_ = *std::move(loader);
  return absl::OkStatus();
}

absl::Status PhotoSource::Read(std::span<const int64_t> samples, int64_t epoch, const Tensors& rows) const {
  if (loader_ == nullptr)
    return Invalid("a source of photographs can be read only once Train has started its threads");
  return Annotate(label_, loader_->Read(samples, epoch, rows));
}

void PhotoSource::Share(int64_t items, absl::FunctionRef<void(int64_t item)> work) const {
  const auto never_fails = [&](int /*member*/, int64_t item) {
    work(item);
    return absl::OkStatus();
  };
  loader_->team().Run(items, never_fails).IgnoreError();
}

absl::Status PhotoSource::Blame(const std::string& /*column*/, const absl::Status& status) const {
  return Annotate(label_, Annotate(path_, status));
}

}  // namespace sluice
