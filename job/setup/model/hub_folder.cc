#include "job/setup/model/hub_folder.h"

#include <filesystem>

#include "core/base/status.h"
#include "job/train/adapters.h"

namespace sluice {
namespace {

constexpr int64_t kUsualShardBytes = 5'000'000'000;

absl::Status CopyFrom(const std::filesystem::path& folder, std::initializer_list<const char*> names,
                      AddedFiles& added) {
  constexpr int64_t kMostBytes = 256 << 20;
  for (const char* name : names) {
    if (std::error_code error; folder.empty() || !exists(folder / name, error)) continue;
    ASSIGN_OR_RETURN(added[name], ReadFile(folder / name, kMostBytes));
  }
  return absl::OkStatus();
}

void WriteClasses(const config::Model& keys, const JobModel& model, nlohmann::json& config) {
  const int count = ClassCount(keys);
  const std::vector<std::string>& names = model.class_names();
  if (names.empty() && model.pretrained() != nullptr && std::ssize(model.pretrained()->class_names) == count)
    return;
  for (const char* field : {"id2label", "label2id", "problem_type"}) config.erase(field);
  config["num_labels"] = count;
  if (std::ssize(names) != count) return;
  for (int label = 0; label < count; ++label) {
    config["id2label"][absl::StrCat(label)] = names[label];
    config["label2id"][names[label]] = label;
  }
}

}  // namespace

absl::Status DescribeHubFolder(const config::Model& keys, const JobModel& model,
                               TrainingJob::Description& about) {
  if (keys.has_dtype()) about.form.floats = model.stored_type();
  if (const std::optional<LoraOptions> lora = model.lora()) {
    about.form.adapters = {*lora, model.traits().inputs_first, model.traits().head, keys.weights()};
    about.added = {{Adapters::kWeightsFile, std::nullopt}, {Adapters::kConfigFile, std::nullopt}};
  }
  const Pretrained* source = model.pretrained();
  nlohmann::json config =
      source != nullptr && source->config.contains("model_type") ? source->config : nlohmann::json::object();
  model.family().WriteConfig(config);
  if (config.empty()) return absl::OkStatus();
  constexpr const char* kTypeNames[config::Model::FloatType_ARRAYSIZE] = {"float32", "bfloat16", "float16"};
  config["dtype"] = config["torch_dtype"] = kTypeNames[keys.dtype()];
  if (!model.traits().head.empty()) WriteClasses(keys, model, config);
  about.form.shard_bytes = keys.has_shard_size() ? keys.shard_size() : kUsualShardBytes;
  about.added[kShardIndex] = std::nullopt;
  about.added[kConfigFile] = config.dump(2) + "\n";
  if (source != nullptr)
    RETURN_IF_ERROR(
        CopyFrom(source->folder, {"generation_config.json", "preprocessor_config.json"}, about.added));
  return CopyFrom(
      model.tokenizer_folder(),
      {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja",
       "added_tokens.json", "vocab.json", "merges.txt", "vocab.txt", "tokenizer.model"},
      about.added);
}

}  // namespace sluice
