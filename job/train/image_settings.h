// What a job file and its pretrained weights say about images.
#pragma once

#include "absl/status/statusor.h"
#include "job/files/job_file.h"
#include "job/image/recipe.h"
#include "job/program.h"
#include "job/train/job_model.h"

namespace sluice {

// For photographs: from `data.augment` and `data.image`, and where those are silent, from the model.
absl::StatusOr<image::Recipe> RecipeOf(const JobFile& file, const JobModel& model, Mode mode);

}  // namespace sluice
