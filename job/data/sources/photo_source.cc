#include "job/data/sources/photo_source.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_join.h"
#include "core/base/hash.h"
#include "core/base/status.h"
#include "job/cuda/loader.h"
#include "job/data/batches.h"
#include "job/data/changes.h"
#include "job/setup/image_settings.h"
#include "job/setup/objective.h"
#include "kernels/cpu/device.h"

namespace sluice {
namespace {

bool RunsOnGpu(const config::Job& job) {
  return job.device() == config::Job::CUDA || (job.device() == config::Job::AUTO && VisibleGpus() > 0);
}

int ThreadsOf(const config::Job& job, int local_ranks) {
  if (job.data().has_threads()) return job.data().threads();
  // Compute threads all wait for one that has lost its core, so on a CPU a short burst on every core costs
  // least. A GPU needs one core that is free to launch its kernels, if that can be spared.
  const int share = AvailableCores() / local_ranks;
  return std::clamp(RunsOnGpu(job) && share > 2 ? share - 1 : share, 1, job.data().batch());
}

absl::StatusOr<std::unique_ptr<ImageSet>> OpenImages(const JobFile& file, Mode mode) {
  const config::Source& keys = SourceKeys(file, mode);
  if (keys.has_webdataset()) return OpenWebDataset(keys.webdataset().shards());
  const config::Source& train = file.job.data().train();
  std::vector<std::string> classes;
  if (mode == Mode::kEvaluate && train.has_image_folder()) {
    ASSIGN_OR_RETURN(classes, ListClasses(train.image_folder().path()));
  }
  return OpenImageFolder(keys.image_folder().path(), classes);
}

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

const bool kImageFolderIsKnown =
    RegisterSource({"image_folder", SourceKind::Content::kPhotos, PhotoSource::Open});
const bool kWebDatasetIsKnown =
    RegisterSource({"webdataset", SourceKind::Content::kPhotos, PhotoSource::Open});

}  // namespace

absl::StatusOr<std::unique_ptr<SampleSource>> PhotoSource::Open(const JobFile& file, const JobModel& model,
                                                                Mode mode) {
  if (!ObjectiveOf(file.job).classifies)
    return file.places.Blame("loss", Invalid("photographs have classes, so it must be cross_entropy"));
  ASSIGN_OR_RETURN(const image::Recipe recipe, RecipeOf(file, model, mode));
  std::unique_ptr<PhotoSource> source(new PhotoSource(file, mode, recipe));
  const config::Source& keys = SourceKeys(file, mode);
  const std::string key = SourceKey(mode, keys.has_webdataset() ? "webdataset.shards" : "image_folder.path");
  const std::string& path = keys.has_webdataset() ? keys.webdataset().shards() : keys.image_folder().path();
  ASSIGN_OR_RETURN(source->images_, file.places.Blame(key, OpenImages(file, mode)));
  source->Describe({key, path, DType::kF32, {image::kChannels, recipe.size.height, recipe.size.width}},
                   {key, path, DType::kI64, {}});
  return source;
}

absl::Status PhotoSource::CheckLabels(int64_t classes) const {
  const int64_t named = std::ssize(images_->classes());
  // With a class missing, the folder's own order would give wrong numbers to those after it.
  if (named != 0 && named != classes && file().job.data().train().has_webdataset()) {
    return Invalid(
        targets().path, " has ", named, " classes and the model has ", classes,
        "; the training shards name none, so it needs a folder for each, sorted as their labels are");
  }
  for (int64_t sample = 0; sample < samples(); ++sample) {
    if (const int64_t label = images_->Label(sample); label >= classes) {
      return Invalid(images_->Name(sample), " has the label ", label, ", but the model has ", classes,
                     " classes, so labels go from 0 to ", classes - 1);
    }
  }
  return absl::OkStatus();
}

absl::Status PhotoSource::Load(const Needs& needs) {
  RETURN_IF_ERROR(file().places.Blame(targets().key, CheckLabels(*needs.classes)));
  identity_ = IdentityOf(*images_, recipe_);
  const config::Job& job = file().job;
  const PhotoLoader::Options options{.recipe = recipe_,
                                     .seed = static_cast<uint64_t>(job.seed()),
                                     .threads = ThreadsOf(job, needs.local_ranks),
                                     .skip_unreadable = job.data().image().skip_unreadable()};
  ASSIGN_OR_RETURN(loader_, file().places.Blame("data.threads", PhotoLoader::Start(*images_, options)));
  return absl::OkStatus();
}

absl::Status PhotoSource::Read(std::span<const int64_t> samples, int64_t epoch, const Tensors& rows) const {
  return file().places.Blame(inputs().key, loader_->Read(samples, epoch, rows));
}

PixelInput PhotoSource::pixel_input() const { return {recipe_, /*as_bytes=*/RunsOnGpu(file().job)}; }

}  // namespace sluice
