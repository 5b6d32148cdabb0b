// What a job file and its pretrained weights say about images.
#pragma once

#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "job/config/job_file.h"
#include "job/data/image/recipe.h"
#include "job/program.h"
#include "job/setup/model/job_model.h"

namespace sluice {

// For photographs: from `data.augment` and `data.image`, and where those are silent, from the model.
absl::StatusOr<image::Recipe> RecipeOf(const JobFile& file, const JobModel& model, Mode mode);

// `data.image.mean` or `data.image.std`, with a value for each channel: `otherwise`, if it is not given.
absl::StatusOr<std::vector<float>> PerChannel(const JobFile& file, std::string_view name,
                                              std::vector<float> otherwise);

// Refuses `data.image.padding` without the augmentation that pads.
absl::Status CheckPaddingIsUsed(const JobFile& file);

}  // namespace sluice
