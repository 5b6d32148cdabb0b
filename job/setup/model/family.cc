#include "job/setup/model/family.h"

#include "absl/strings/str_cat.h"
#include "job/config/schema.h"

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

std::string FamilyKey(const config::Model& model) {
  return absl::StrCat("model.", config::KindOf(model).name());
}

}  // namespace sluice
