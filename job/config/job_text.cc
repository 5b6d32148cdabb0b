// A job as text: whole, or key by key.
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "job/config/job_file.h"
#include "job/config/schema.h"
#include "yaml-cpp/emitter.h"

namespace sluice {
namespace {

using config::Field;
using config::FieldsOf;
using config::JoinKey;
using config::RuleOf;
using config::Section;
using config::ValueCount;

void EmitScalar(const Section& section, const Field& field, int index, YAML::Emitter& out) {
  if (field.cpp_type() == Field::CPPTYPE_STRING) out << YAML::DoubleQuoted;
  out << config::ScalarText(section, field, index);
}

// Whether leaving the key out means the same as giving it its default.
bool HasDefault(const Field& field) {
  if (field.message_type() == nullptr) return field.has_default_value();
  const std::vector<const Field*> fields = FieldsOf(*field.message_type());
  return !field.is_repeated() && !RuleOf(field).off_if_unset() && field.containing_oneof() == nullptr &&
         !fields.empty() && fields.front()->has_default_value();
}

// Under `auto`, leaving one of these keys out leaves it to the planner.
bool PlannerChooses(const Section& section, const Field& field) {
  using config::Parallel;
  if (section.GetDescriptor() != Parallel::descriptor() || !static_cast<const Parallel&>(section).auto_())
    return false;
  return field.number() != Parallel::kSyncBatchNormFieldNumber &&
         field.number() != Parallel::kGradientTrafficFieldNumber;
}

bool IsShown(const Section& section, const Field& field) {
  return ValueCount(section, field) > 0 || (HasDefault(field) && !PlannerChooses(section, field));
}

void EmitSection(const Section& section, YAML::Emitter& out, bool with_defaults = true);

// Their items leave out what is not given, since not every key suits each of them.
void EmitSections(const Section& section, const Field& list, YAML::Emitter& out) {
  const auto item = [&](int i) -> const Section& {
    return section.GetReflection()->GetRepeatedMessage(section, &list, i);
  };
  std::vector<const Field*> given;
  item(0).GetReflection()->ListFields(item(0), &given);
  if (RuleOf(list).has_short_for() && ValueCount(section, list) == 1 && given.size() == 1)
    return EmitScalar(item(0), *given[0], -1, out);
  out << YAML::BeginSeq;
  for (int i = 0; i < ValueCount(section, list); ++i)
    EmitSection(item(i), out << YAML::Flow, /*with_defaults=*/false);
  out << YAML::EndSeq;
}

void EmitSection(const Section& section, YAML::Emitter& out, bool with_defaults) {
  const google::protobuf::Reflection& reflection = *section.GetReflection();
  out << YAML::BeginMap;
  for (const Field* field : FieldsOf(*section.GetDescriptor())) {
    if (with_defaults ? !IsShown(section, *field) : ValueCount(section, *field) == 0) continue;
    out << YAML::Key << std::string(field->name()) << YAML::Value;
    if (field->is_repeated() && field->message_type() != nullptr) {
      EmitSections(section, *field, out);
    } else if (RuleOf(*field).bare_item() && ValueCount(section, *field) == 1) {
      EmitScalar(section, *field, 0, out);
    } else if (field->is_repeated()) {
      out << YAML::Flow << YAML::BeginSeq;
      for (int i = 0; i < ValueCount(section, *field); ++i) EmitScalar(section, *field, i, out);
      out << YAML::EndSeq;
    } else if (field->message_type() != nullptr) {
      EmitSection(reflection.GetMessage(section, field), out);
    } else {
      EmitScalar(section, *field, -1, out);
    }
  }
  out << YAML::EndMap;
}

void AddValues(const Section& section, const std::string& key, std::map<std::string, std::string>& values) {
  for (const Field* field : FieldsOf(*section.GetDescriptor())) {
    if (!IsShown(section, *field) || RuleOf(*field).path()) continue;
    const std::string child = JoinKey(key, field->name());
    if (field->is_repeated() && field->message_type() != nullptr) {
      YAML::Emitter line;
      line.SetSeqFormat(YAML::Flow);
      EmitSections(section, *field, line);
      values[child] = line.c_str();
    } else if (field->is_repeated()) {
      std::vector<std::string> items(ValueCount(section, *field));
      for (int i = 0; i < std::ssize(items); ++i) items[i] = config::ScalarText(section, *field, i);
      values[child] = absl::StrCat("[", absl::StrJoin(items, ", "), "]");
    } else if (field->message_type() != nullptr) {
      if (field->containing_oneof() != nullptr) values[key] = field->name();
      AddValues(section.GetReflection()->GetMessage(section, field), child, values);
    } else {
      values[child] = config::ScalarText(section, *field);
    }
  }
}

void AddPaths(const Section& section, const std::string& key,
              std::multimap<std::string, std::string>& paths) {
  const google::protobuf::Reflection& reflection = *section.GetReflection();
  for (const Field* field : FieldsOf(*section.GetDescriptor())) {
    if (ValueCount(section, *field) == 0) continue;
    const std::string child = JoinKey(key, field->name());
    for (int i = 0; RuleOf(*field).path() && i < ValueCount(section, *field); ++i)
      paths.emplace(child, config::Load(section, *field, i, &google::protobuf::Reflection::GetString,
                                        &google::protobuf::Reflection::GetRepeatedString));
    if (field->message_type() != nullptr && !field->is_repeated())
      AddPaths(reflection.GetMessage(section, field), child, paths);
  }
}

// These tell a key that was left out from one that its release did not have.
void AddUnsetKeys(const google::protobuf::Message& section, const std::string& prefix,
                  std::map<std::string, std::string>& values) {
  const google::protobuf::Reflection& reflection = *section.GetReflection();
  for (int i = 0; i < section.GetDescriptor()->field_count(); ++i) {
    const google::protobuf::FieldDescriptor* field = section.GetDescriptor()->field(i);
    const std::string key = absl::StrCat(prefix, field->name());
    if (field->message_type() == nullptr || field->is_repeated()) {
      if (!field->options().GetExtension(config::rule).path()) values.try_emplace(key, kUnset);
    } else if (field->containing_oneof() == nullptr || reflection.HasField(section, field)) {
      if (field->message_type()->oneof_decl_count() > 0) values.try_emplace(key, kUnset);
      AddUnsetKeys(reflection.GetMessage(section, field), key + ".", values);
    }
  }
}

}  // namespace

std::map<std::string, std::string> ValuesOfAllKeys(config::Job job) {
  // Giving one key of `data.image` must not seem to change the others from unset to their defaults.
  job.mutable_data()->mutable_image();
  std::map<std::string, std::string> values = ValuesByKey(job);
  AddUnsetKeys(job, "", values);
  return values;
}

std::map<std::string, std::string> ValuesByKey(const config::Job& job) {
  std::map<std::string, std::string> values;
  AddValues(job, "", values);
  return values;
}

std::multimap<std::string, std::string> PathsByKey(const config::Job& job) {
  std::multimap<std::string, std::string> paths;
  AddPaths(job, "", paths);
  return paths;
}

std::string ToYaml(const config::Job& job) {
  YAML::Emitter out;
  EmitSection(job, out);
  return absl::StrCat(out.c_str(), "\n");
}

}  // namespace sluice
