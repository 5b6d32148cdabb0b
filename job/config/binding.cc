#include "job/config/binding.h"

#include <glog/logging.h>

#include "absl/strings/str_cat.h"

namespace sluice::config {

using google::protobuf::Reflection;

Item Item::Named(const Section& section, std::string_view name) {
  const SectionType& type = *section.GetDescriptor();
  if (const Field* field = type.FindFieldByName(std::string(name))) return {&section, field};
  const Field* list = type.FindFieldByName(absl::StrCat(name.substr(0, name.size() - 1), "s"));
  CHECK(list != nullptr) << type.name() << " has no key for " << name;
  return {&section, list, name.back() - '1'};
}

double Item::Number() const {
  if (field->cpp_type() != Field::CPPTYPE_DOUBLE) return static_cast<double>(WholeNumber());
  return Load(*section, *field, index, &Reflection::GetDouble, &Reflection::GetRepeatedDouble);
}

int64_t Item::WholeNumber() const {
  switch (field->cpp_type()) {
    case Field::CPPTYPE_INT32:
      return Load(*section, *field, index, &Reflection::GetInt32, &Reflection::GetRepeatedInt32);
    case Field::CPPTYPE_BOOL:
      return Load(*section, *field, index, &Reflection::GetBool, &Reflection::GetRepeatedBool) ? 1 : 0;
    case Field::CPPTYPE_ENUM:
      return Load(*section, *field, index, &Reflection::GetEnumValue, &Reflection::GetRepeatedEnumValue);
    default:
      return Load(*section, *field, index, &Reflection::GetInt64, &Reflection::GetRepeatedInt64);
  }
}

}  // namespace sluice::config
