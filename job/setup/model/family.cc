#include "job/setup/model/family.h"

#include "absl/strings/str_cat.h"
#include "core/base/status.h"
#include "job/config/schema.h"
#include "job/setup/model/architecture.h"
#include "job/setup/model/json_member.h"

namespace sluice {

std::map<std::string, std::unique_ptr<Family> (*)()>& Family::Makers() {
  static std::map<std::string, std::unique_ptr<Family> (*)()> makers;
  return makers;
}

std::unique_ptr<Family> Family::Of(const config::Model& model) {
  std::unique_ptr<Family> family = Makers().at(std::string(config::KindOf(model).name()))();
  family->model_ = &model;
  return family;
}

absl::Status Family::Choose(const nlohmann::json& config, config::Model& model) {
  for (const auto& [key, make] : Makers()) {
    if (!make()->Recognises(config)) continue;
    config::Model::GetReflection()->MutableMessage(&model, config::Model::descriptor()->FindFieldByName(key));
    return absl::OkStatus();
  }
  const char* field = IsTimm(config) ? "architecture" : "model_type";
  return Invalid(field, " is ", TextOf(Member(config, field)),
                 ", which is no built-in model; export the model to ONNX instead");
}

std::string FamilyKey(const config::Model& model) {
  return absl::StrCat("model.", config::KindOf(model).name());
}

}  // namespace sluice
