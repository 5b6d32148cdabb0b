// What weights say of their model's arithmetic, where their tensors' shapes would not show it.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "job/config/job.pb.h"
#include "job/io/safetensors_file.h"
#include "nlohmann/json_fwd.hpp"

namespace sluice {

// ---- For a family that reads a config.json

// Gives the family's `key` the value that the weights call `field`, unless that is null. Refuses another
// value than the job has.
absl::Status Follow(std::string_view field, const nlohmann::json& value, const std::string& key,
                    config::Model& model);
// Likewise from transformers' config.json, where a field that is missing has that library's `usual` value.
absl::Status FollowField(const nlohmann::json& config, std::string_view field, const nlohmann::json& usual,
                         const std::string& key, config::Model& model);

struct Followed {
  const char* key;    // Ours.
  const char* field;  // Of config.json.
};
// Follows each of them. One that is missing has its key's default, which is transformers'.
absl::Status FollowFields(const nlohmann::json& config, std::span<const Followed> fields,
                          config::Model& model);
// For one that the weights do not depend on, so that the job's own value wins.
absl::Status FollowUnlessGiven(const nlohmann::json& config, const Followed& field,
                               const nlohmann::json& usual, config::Model& model);
// The reverse, for the fields that `config` lacks.
void WriteFields(const config::Model& model, std::span<const Followed> fields, nlohmann::json& config);
std::vector<std::string> KeysOf(std::span<const Followed> fields);
// For a family whose one `dropout` stands for all these fields, each `usual` if it is missing.
absl::Status FollowDropout(const nlohmann::json& config, std::span<const std::string_view> fields,
                           double usual, config::Model& model);
// Gives `model.dropout`, if that is set, to each of the family's rates.
absl::Status OverrideDropout(config::Model& model);
// For messages.
std::string TextOf(const nlohmann::json& value);

// A field that changes the arithmetic, with the values that we implement, as JSON, between spaces.
struct Fixed {
  std::string_view field;
  std::string_view values;
};
absl::Status CheckImplemented(const nlohmann::json& json, std::span<const Fixed> fields);
// These two add what holds for all models of their library.
absl::Status CheckTransformers(const nlohmann::json& config, std::span<const Fixed> fields);
// `known` says whether the family is its architecture. Others have the same weights and other arithmetic, as
// resnetblur50 does.
absl::Status CheckTimm(const nlohmann::json& config, bool known, std::span<const Fixed> fields,
                       const config::Model& model);

// For sizes that only the weights show: the shape of one, and how many are named `before` a number `after`.
absl::StatusOr<Shape> ShapeIn(const std::map<std::string, Shape>& shapes, const std::string& name,
                              size_t axes);
int CountNumbered(const std::map<std::string, Shape>& shapes, std::string_view before,
                  std::string_view after);

bool IsTimm(const nlohmann::json& config);
// `names` are between spaces.
bool HasTimmArchitecture(const nlohmann::json& config, std::string_view names);

// ---- A family's recorded keys, in the files that we save

void RecordArchitecture(const config::Model& model, Metadata& metadata);
absl::Status FollowMetadata(const Metadata& metadata, config::Model& model);
// Those that the job leaves out, as "model.vit.heads". With `all`, also keys that are not recorded.
std::vector<std::string> OpenArchitectureKeys(const config::Model& model, bool all);

}  // namespace sluice
