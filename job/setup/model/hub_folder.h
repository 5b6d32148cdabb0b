// Makes a run's folder one that transformers and PEFT, or timm, load.
#pragma once

#include "job/setup/model/job_model.h"
#include "job/train/training_job.h"

namespace sluice {

// Adds the form of the weights, config.json and the files that came with the model.
absl::Status DescribeHubFolder(const config::Model& keys, const JobModel& model,
                               TrainingJob::Description& about);

}  // namespace sluice
