#include "job/train/image_settings.h"

namespace sluice {

absl::StatusOr<image::Recipe> RecipeOf(const JobFile&, const JobModel&, Mode) { return image::Recipe(); }

}  // namespace sluice
