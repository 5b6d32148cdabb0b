#include "job/train/adapters.h"

#include <filesystem>

#include "absl/strings/strip.h"
#include "core/base/status.h"
#include "nlohmann/json.hpp"

namespace sluice {
namespace {

Tensor Transposed(const Tensor& matrix) {
  const int64_t rows = matrix.shape()[0];
  const int64_t columns = matrix.shape()[1];
  Tensor result(DType::kF32, {columns, rows});
  const std::span<const float> from = matrix.values<float>();
  const std::span<float> to = result.values<float>();
  for (int64_t i = 0; i < matrix.size(); ++i) to[i % columns * rows + i / columns] = from[i];
  return result;
}

// The fixed length lets the compiler use vectors.
void AddMultiple(float factor, const float* __restrict from, int64_t count, float* __restrict to) {
  constexpr int kRun = 16;
  for (; count >= kRun; count -= kRun, from += kRun, to += kRun) {
    for (int i = 0; i < kRun; ++i) to[i] += factor * from[i];
  }
  for (int i = 0; i < count; ++i) to[i] += factor * from[i];
}

}  // namespace

absl::StatusOr<Adapters> Adapters::Gather(Program& program, WeightSet set, const SavedForm::Adapters& form,
                                          bool keeps) {
  Adapters adapters;
  adapters.form_ = form;
  const auto keep = [&](const std::string& name, const Tensor& weight) {
    if (keeps) adapters.weights_[name] = weight.Clone().Cast(DType::kF32);
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(program.VisitWeights(keep, set, kLoraParameters));
  if (!form.head.empty()) RETURN_IF_ERROR(program.VisitWeights(keep, set, form.head + ".*"));
  return adapters;
}

Tensor Adapters::Merged(const std::string& name, const Tensor& weight) const {
  const auto of_layer = [&](const char* part) {
    return weights_.find(absl::StrCat(absl::StripSuffix(name, "weight"), part, ".weight"));
  };
  if (!name.ends_with("weight") || of_layer(kLoraDown) == weights_.end()) return weight;
  const Tensor& down = of_layer(kLoraDown)->second;
  const Tensor& up = of_layer(kLoraUp)->second;
  const Tensor left = form_.inputs_first ? Transposed(down) : up;
  const Tensor right = form_.inputs_first ? Transposed(up) : down;
  Tensor merged = weight.dtype() == DType::kF32 ? weight.Clone() : weight.Cast(DType::kF32);
  const int64_t rank = form_.options.rank;
  const int64_t columns = weight.shape()[1];
  const auto scale = static_cast<float>(form_.options.alpha / static_cast<double>(rank));
  for (int64_t i = 0; i < left.size(); ++i)
    AddMultiple(scale * left.values<float>()[i], &right.values<float>()[i % rank * columns], columns,
                &merged.values<float>()[i / rank * columns]);
  return merged;
}

absl::Status Adapters::SaveForPeft(const std::string& run_folder) const {
  nlohmann::json config{{"peft_type", "LORA"},
                        {"task_type", form_.head.empty() ? "CAUSAL_LM" : "SEQ_CLS"},
                        {"base_model_name_or_path", form_.base},
                        {"r", form_.options.rank},
                        {"lora_alpha", form_.options.alpha},
                        {"lora_dropout", form_.options.dropout},
                        {"fan_in_fan_out", form_.inputs_first}};
  if (!form_.head.empty()) config["modules_to_save"] = {form_.head};
  Tensors named;
  for (const auto& [name, weight] : weights_) {
    named["base_model.model." + name] = weight;
    if (std::string_view layer = name; absl::ConsumeSuffix(&layer, absl::StrCat(".", kLoraDown, ".weight")))
      config["target_modules"].push_back(layer);
  }
  const std::filesystem::path folder = run_folder;
  RETURN_IF_ERROR(FileSystem::Local().CreateFolder((folder / kWeightsFile).parent_path()));
  RETURN_IF_ERROR(SaveSafetensors(folder / kWeightsFile, named, FileSystem::Local()));
  const std::string text = config.dump(2, ' ', false, nlohmann::json::error_handler_t::replace);
  return ReplaceFile(folder / kConfigFile, text + "\n");
}

}  // namespace sluice
