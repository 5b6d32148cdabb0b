// What weights say of their model's arithmetic, where their tensors' shapes would not show it.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "job/config/job.pb.h"
#include "job/io/safetensors_file.h"
#include "nlohmann/json_fwd.hpp"

namespace sluice {

// Each of these two gives a built-in `model` the heads and the epsilon that it leaves out. It refuses other
// values than the model has, and arithmetic that the model lacks.

// From the config.json of timm or of transformers.
absl::Status FollowConfig(const nlohmann::json& config, config::Model& model);
// From what RecordArchitecture left.
absl::Status FollowMetadata(const Metadata& metadata, config::Model& model);

void RecordArchitecture(const config::Model& model, Metadata& metadata);
// Those of the two that the job leaves out, as "model.vit.heads".
std::vector<std::string> OpenArchitectureKeys(const config::Model& model);

}  // namespace sluice
