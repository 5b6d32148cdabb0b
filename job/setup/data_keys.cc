#include "job/setup/data_keys.h"

#include "core/base/status.h"
#include "job/data/sources/sample_source.h"
#include "job/setup/image_settings.h"

namespace sluice {

absl::Status CheckDataKeys(const JobFile& file, Mode mode) {
  const config::Source& source = SourceKeys(file, mode);
  const config::Data& data = file.job.data();
  if (HasPhotos(source) != HasPhotos(data.train()))
    return file.places.Blame("data.eval", Invalid("photographs and other data cannot be mixed in one job"));
  if (HasPhotos(source)) return absl::OkStatus();

  struct Key {
    const char* name;
    bool used;  // A value that changes nothing is harmless, and the filled-in job has some.
    bool suits_idx = false;
  };
  const config::Image& image = data.image();
  const bool trains = mode == Mode::kTrain;
  const Key keys[] = {{"data.augment", trains && data.augment() == config::Data::SWIN},
                      {"data.augment", trains && data.augment() == config::Data::CROP_FLIP, true},
                      {"data.threads", data.threads() > 1},
                      {"data.image.size", image.has_size()},
                      {"data.image.resize", image.has_resize()},
                      {"data.image.interpolation", image.has_interpolation()},
                      {"data.image.mean", !image.mean().empty(), true},
                      {"data.image.std", !image.std().empty(), true},
                      {"data.image.exif_orientation", image.exif_orientation()},
                      {"data.image.max_pixels", image.max_pixels() != config::Image().max_pixels()},
                      {"data.image.skip_unreadable", image.skip_unreadable()}};
  for (const Key& key : keys) {
    if (!key.used || (key.suits_idx && SourceKindOf(source).content == SourceKind::Content::kHeldImages))
      continue;
    return file.places.Blame(
        key.name,
        Invalid(
            "this setting is for ", key.suits_idx ? "idx, " : "", "image_folder and webdataset, not for ",
            SourceKey(mode, config::Source::descriptor()->FindFieldByNumber(source.kind_case())->name())));
  }
  return CheckPaddingIsUsed(file);
}

}  // namespace sluice
