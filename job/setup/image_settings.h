// What a job file and its pretrained weights say about images.
#pragma once

#include "absl/status/statusor.h"
#include "job/config/job_file.h"
#include "job/data/image/recipe.h"
#include "job/program.h"
#include "job/setup/model/job_model.h"

namespace sluice {

// From `data.augment` and `data.image`.
sources::ImageOptions ImageOptionsOf(const config::Data& data, Mode mode);
// For photographs, the size may be the model's.
absl::StatusOr<sources::ImageOptions> PhotoOptionsOf(const JobFile& file, const JobModel& model, Mode mode);
absl::StatusOr<image::Recipe> RecipeOf(const JobFile& file, const JobModel& model, Mode mode);

// Refuses `data.image.padding` without the augmentation that pads.
absl::Status CheckPaddingIsUsed(const JobFile& file);

}  // namespace sluice
