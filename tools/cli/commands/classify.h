// `sluice infer` on photographs.
#pragma once

#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "job/config/job_file.h"
#include "job/predictor.h"
#include "job/setup/model/job_model.h"

namespace sluice {

// Whether `path` is an image or a folder, and not a file of tensors. Its content decides.
absl::StatusOr<bool> HoldsImages(const std::string& path);

// Prints the likeliest classes of an image, or of each image in a folder, in the order of their paths. With
// `keep`, returns the model's outputs, and then takes a model that is no classifier too. `compile` is called
// once, with a batch.
absl::StatusOr<Tensor> Classify(const JobFile& file, const JobModel& model, const std::string& path,
                                bool keep,
                                const std::function<absl::StatusOr<Predictor>(const Tensors&)>& compile);

}  // namespace sluice
