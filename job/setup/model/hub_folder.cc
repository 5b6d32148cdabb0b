#include "job/setup/model/hub_folder.h"

#include <filesystem>

#include "core/base/status.h"
#include "job/data/text/corpus/encoder.h"
#include "job/setup/model/architecture.h"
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
  if (IsTimm(config)) {
    config.erase("label_descriptions");
    config["num_classes"] = count;
    config["label_names"] = std::ssize(names) == count ? nlohmann::json(names) : nullptr;
    return;
  }
  for (const char* field : {"id2label", "label2id", "problem_type"}) config.erase(field);
  config["num_labels"] = count;
  if (std::ssize(names) != count) return;
  for (int label = 0; label < count; ++label) {
    config["id2label"][absl::StrCat(label)] = names[label];
    config["label2id"][names[label]] = label;
  }
}

// Where generation stops. Without it, transformers would take its own usual id.
absl::Status WriteEndOfText(const std::filesystem::path& folder, nlohmann::json& config) {
  config["eos_token_id"] = nullptr;
  if (std::error_code error; folder.empty() || !exists(folder / "tokenizer.json", error))
    return absl::OkStatus();
  ASSIGN_OR_RETURN(const Tokenizer tokenizer, Tokenizer::Load(folder / "tokenizer.json"));
  ASSIGN_OR_RETURN(const std::optional<int32_t> id, corpus::SpecialId(folder, tokenizer, "eos_token"));
  if (id) config["eos_token_id"] = *id;
  return absl::OkStatus();
}

}  // namespace

absl::Status DescribeHubFolder(const config::Model& keys, const JobModel& model,
                               TrainingJob::Description& about) {
  if (keys.has_dtype()) about.form.floats = model.stored_type();
  if (const std::optional<LoraOptions>& lora = model.lora()) {
    about.form.adapters = {*lora, model.traits().inputs_first, model.traits().head, keys.weights()};
    about.added = {{Adapters::kWeightsFile, std::nullopt}, {Adapters::kConfigFile, std::nullopt}};
  }
  const Pretrained* source = model.pretrained();
  const bool has_config =
      source != nullptr && (source->config.contains("model_type") || IsTimm(source->config));
  nlohmann::json config = has_config ? source->config : nlohmann::json::object();
  model.family().WriteConfig(config);
  if (config.empty()) return absl::OkStatus();
  if (!model.traits().head.empty()) WriteClasses(keys, model, config);
  if (model.traits().language && !config.contains("eos_token_id"))
    RETURN_IF_ERROR(WriteEndOfText(model.tokenizer_folder(), config));
  if (IsTimm(config)) {
    about.added[kConfigFile] = config.dump(2) + "\n";
    return absl::OkStatus();
  }
  constexpr const char* kTypeNames[config::Model::FloatType_ARRAYSIZE] = {"float32", "bfloat16", "float16"};
  config["dtype"] = config["torch_dtype"] = kTypeNames[keys.dtype()];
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
