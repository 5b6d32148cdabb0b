#include "job/config/job_file.h"

#include <algorithm>
#include <cstdlib>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/status.h"
#include "job/config/schema.h"
#include "job/config/yaml_tree.h"
#include "job/io/file_system.h"
#include "yaml-cpp/emitter.h"

namespace sluice {
namespace {

using config::Field;
using config::FieldsOf;
using config::JoinKey;
using config::RuleOf;
using config::Section;
using Kind = YamlNode::Kind;

constexpr int64_t kMaxJobFileBytes = 1 << 20;

std::string ExpandHome(const std::string& path) {
  const char* home = std::getenv("HOME");
  return home != nullptr && path.starts_with("~/") ? home + path.substr(1) : path;
}

absl::Status CheckItemCount(const config::Rule& rule, int64_t count) {
  const bool few = count < rule.min_items();
  if (!few && (!rule.has_max_items() || count <= rule.max_items())) return absl::OkStatus();
  const std::string_view relation = rule.min_items() == rule.max_items() ? ""
                                    : few                                ? "at least "
                                                                         : "at most ";
  const int bound = few ? rule.min_items() : rule.max_items();
  return Invalid("must have ", relation, bound, bound == 1 ? " item" : " items", ", not ", count);
}

// Puts the YAML of the file, or of one override, into the job.
class Reader {
 public:
  // `source` is the file's path, or the text of the override.
  Reader(std::string source, bool is_file, KeyPlaces& places)
      : source_(std::move(source)), is_file_(is_file), places_(places) {}

  absl::Status ReadSection(const YamlNode& map, const std::string& key, Section& section) {
    for (const auto& [name, value] : map.entries) {
      if (key.empty() && name->text == config::kSchemaKey) continue;
      ASSIGN_OR_RETURN(const Field* field, Find(section, key, *name));
      if (const auto* oneof = field->containing_oneof(); oneof != nullptr && !MeansUnset(*field, *value)) {
        if (const Field* rival = section.GetReflection()->GetOneofFieldDescriptor(section, oneof)) {
          return Invalid(PlaceOf(*name), ": ", JoinKey(key, field->name()), " and ",
                         JoinKey(key, rival->name()), " exclude each other; give only one");
        }
      }
      RETURN_IF_ERROR(ReadField(*name, *value, JoinKey(key, field->name()), section, *field));
    }
    return absl::OkStatus();
  }

  absl::Status Override(std::string_view dotted_key, const YamlNode& value, Section& job) {
    Section* section = &job;
    std::string key;
    const std::vector<std::string> names = absl::StrSplit(dotted_key, '.');
    for (size_t i = 0;; ++i) {
      const YamlNode name{.kind = Kind::kScalar, .text = names[i]};
      ASSIGN_OR_RETURN(const Field* field, Find(*section, key, name));
      key = JoinKey(key, names[i]);
      if (i + 1 == names.size()) {
        section->GetReflection()->ClearField(section, field);
        return ReadField(name, value, key, *section, *field);
      }
      if (field->message_type() == nullptr) return Invalid(source_, ": ", key, " has no keys below it");
      if (!section->GetReflection()->HasField(*section, field)) places_.Set(key, source_);
      section = section->GetReflection()->MutableMessage(section, field);
    }
  }

 private:
  static bool MeansUnset(const Field& field, const YamlNode& value) {
    return value.kind == Kind::kNull && config::EmptyMeansUnset(field);
  }

  std::string PlaceOf(const YamlNode& node) const {
    return is_file_ ? absl::StrCat(source_, ":", node.position) : source_;
  }

  absl::StatusOr<const Field*> Find(const Section& section, const std::string& key, const YamlNode& name) {
    const Field* field = section.GetDescriptor()->FindFieldByName(name.text);
    if (field != nullptr) return field;
    return Invalid(PlaceOf(name), ": ", config::UnknownKey(*section.GetDescriptor(), key, name));
  }

  absl::Status ReadField(const YamlNode& name, const YamlNode& value, const std::string& key,
                         Section& section, const Field& field) {
    places_.Set(key, PlaceOf(name));
    if (MeansUnset(field, value)) return absl::OkStatus();
    if (field.is_repeated()) return ReadList(value, key, section, field);
    if (field.message_type() == nullptr) return ReadScalar(value, key, section, field);
    Section& child = *section.GetReflection()->MutableMessage(&section, &field);
    if (value.kind == Kind::kMap || value.kind == Kind::kNull) return ReadSection(value, key, child);
    return Invalid(places_.Of(key), ": ", key, " must be a mapping with keys such as ",
                   config::ListKeys(FieldsOf(*field.message_type())), ", not ", Describe(value));
  }

  absl::Status ReadList(const YamlNode& list, const std::string& key, Section& section, const Field& field) {
    if (list.kind != Kind::kList) {
      return Invalid(places_.Of(key), ": ", key, " must be a list in [brackets], not ", Describe(list));
    }
    RETURN_IF_ERROR(Explain(key, CheckItemCount(RuleOf(field), std::ssize(list.items))));
    for (size_t i = 0; i < list.items.size(); ++i) {
      const std::string item = absl::StrCat(key, "[", i, "]");
      places_.Set(item, PlaceOf(*list.items[i]));
      RETURN_IF_ERROR(ReadScalar(*list.items[i], item, section, field));
    }
    return absl::OkStatus();
  }

  absl::Status ReadScalar(YamlNode value, const std::string& key, Section& section, const Field& field) {
    if (RuleOf(field).path() && !value.text.empty() && value.text.find('\0') == std::string::npos)
      value.text = PathBeside(is_file_ ? source_ : "", ExpandHome(value.text));
    return Explain(key, config::SetScalar(section, field, value));
  }

  // Makes a sentence of an error that begins "must".
  absl::Status Explain(const std::string& key, const absl::Status& status) const {
    return status.ok() ? status : Invalid(places_.Of(key), ": ", key, " ", status.message());
  }

  std::string source_;
  bool is_file_;
  KeyPlaces& places_;
};

absl::Status ApplyOverride(const std::string& text, JobFile& file) {
  const std::string source = "--set " + text;
  const size_t equals = text.find('=');
  if (equals == std::string::npos) return Invalid(source, ": expected KEY=VALUE, as in data.batch=32");
  const absl::StatusOr<YamlNode::Pointer> value = ParseYaml(text.substr(equals + 1));
  if (!value.ok()) return Annotate(source, value.status());
  return Reader(source, /*is_file=*/false, file.places)
      .Override(absl::StripAsciiWhitespace(std::string_view(text).substr(0, equals)), **value, file.job);
}

int ValueCount(const Section& section, const Field& field) {
  if (field.is_repeated()) return section.GetReflection()->FieldSize(section, &field);
  return section.GetReflection()->HasField(section, &field) ? 1 : 0;
}

// What can be judged only once the overrides are in.
absl::Status CheckSection(const Section& section, const std::string& key, const KeyPlaces& places,
                          JobFile::Use use) {
  const google::protobuf::Reflection& reflection = *section.GetReflection();
  std::vector<const Field*> kinds;
  for (const Field* field : FieldsOf(*section.GetDescriptor())) {
    const std::string child = JoinKey(key, field->name());
    if (field->containing_oneof() != nullptr && config::NeedsMember(*field->containing_oneof())) {
      kinds.push_back(field);
    }
    if (ValueCount(section, *field) == 0) {
      const bool excused = use == JobFile::Use::kInference && config::IsOnlyForTraining(child);
      if (!excused && config::IsRequired(*field)) {
        return Invalid(places.Of(child), ": missing key \"", child, "\"");
      }
    } else if (field->message_type() != nullptr) {
      RETURN_IF_ERROR(CheckSection(reflection.GetMessage(section, field), child, places, use));
    }
  }
  if (kinds.empty() || reflection.HasOneof(section, kinds[0]->containing_oneof())) return absl::OkStatus();
  return Invalid(places.Of(key), ": ", key, " needs one of ", config::ListKeys(kinds));
}

void FillLists(Section& section) {
  const google::protobuf::Reflection& reflection = *section.GetReflection();
  for (const Field* field : FieldsOf(*section.GetDescriptor())) {
    if (ValueCount(section, *field) == 0) {
      for (const double item : RuleOf(*field).usual()) reflection.AddDouble(&section, field, item);
    } else if (field->message_type() != nullptr) {
      FillLists(*reflection.MutableMessage(&section, field));
    }
  }
}

void EmitScalar(const Section& section, const Field& field, int index, YAML::Emitter& out) {
  if (field.cpp_type() == Field::CPPTYPE_STRING) out << YAML::DoubleQuoted;
  out << config::ScalarText(section, field, index);
}

// Whether leaving the key out means the same as giving it its default.
bool HasDefault(const Field& field) {
  if (field.message_type() == nullptr) return field.has_default_value();
  const std::vector<const Field*> fields = FieldsOf(*field.message_type());
  return field.containing_oneof() == nullptr && !fields.empty() && fields.front()->has_default_value();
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

void EmitSection(const Section& section, YAML::Emitter& out) {
  const google::protobuf::Reflection& reflection = *section.GetReflection();
  out << YAML::BeginMap;
  for (const Field* field : FieldsOf(*section.GetDescriptor())) {
    if (!IsShown(section, *field)) continue;
    out << YAML::Key << std::string(field->name()) << YAML::Value;
    if (field->is_repeated()) {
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
    if (field->is_repeated()) {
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

void AddPaths(const Section& section, const std::string& key, std::map<std::string, std::string>& paths) {
  const google::protobuf::Reflection& reflection = *section.GetReflection();
  for (const Field* field : FieldsOf(*section.GetDescriptor())) {
    if (ValueCount(section, *field) == 0) continue;
    const std::string child = JoinKey(key, field->name());
    if (RuleOf(*field).path()) paths[child] = reflection.GetString(section, field);
    if (field->message_type() != nullptr) AddPaths(reflection.GetMessage(section, field), child, paths);
  }
}

absl::Status ReadYaml(const std::string& path, const std::string& text, JobFile& file) {
  const absl::StatusOr<YamlNode::Pointer> tree = ParseYaml(text);
  if (!tree.ok()) return Invalid(path, ":", tree.status().message());
  const YamlNode& root = **tree;
  file.places.Set("", absl::StrCat(path, ":", root.position));
  if (root.kind != Kind::kMap) {
    return Invalid(file.places.Of(""), ": a job is a mapping with the keys model, data and optimizer, not ",
                   Describe(root));
  }
  return Reader(path, /*is_file=*/true, file.places).ReadSection(root, "", file.job);
}

}  // namespace

void KeyPlaces::Set(const std::string& key, std::string place) {
  // In the order of strings, "/" follows "." and "\" follows "[".
  places_.erase(places_.lower_bound(key + "."), places_.lower_bound(key + "/"));
  places_.erase(places_.lower_bound(key + "["), places_.lower_bound(key + "\\"));
  places_[key] = std::move(place);
}

std::string KeyPlaces::Of(std::string key) const {
  while (!key.empty() && !places_.contains(key)) {
    const size_t cut = key.find_last_of(".[");
    key.resize(cut == std::string::npos ? 0 : cut);
  }
  return places_.at(key);
}

absl::Status KeyPlaces::Blame(const std::string& key, const absl::Status& status) const {
  if (status.ok()) return status;
  return Annotate(Of(key), Annotate(key, status));
}

absl::StatusOr<JobFile> JobFile::Read(const std::string& path, const std::vector<std::string>& overrides,
                                      Use use) {
  JobFile file{.is_bare_model = absl::EndsWithIgnoreCase(path, ".onnx")};
  if (!file.is_bare_model) {
    ASSIGN_OR_RETURN(const std::string text, ReadFile(path, kMaxJobFileBytes));
    RETURN_IF_ERROR(ReadYaml(path, text, file));
  } else if (use == Use::kInference) {
    file.places.Set("", path);
    file.job.mutable_model()->mutable_onnx()->set_path(path);
  } else {
    return Invalid(path, " is a model, not a job; write a job file with model: {onnx: {path: ", path, "}}");
  }
  for (const std::string& change : overrides) RETURN_IF_ERROR(ApplyOverride(change, file));
  RETURN_IF_ERROR(CheckSection(file.job, "", file.places, use));
  FillLists(file.job);
  return file;
}

absl::StatusOr<JobFile> JobFile::Parse(const std::string& name, const std::string& text) {
  JobFile file;
  RETURN_IF_ERROR(ReadYaml(name, text, file));
  RETURN_IF_ERROR(CheckSection(file.job, "", file.places, Use::kTraining));
  return file;
}

std::map<std::string, std::string> ValuesByKey(const config::Job& job) {
  std::map<std::string, std::string> values;
  AddValues(job, "", values);
  return values;
}

std::map<std::string, std::string> PathsByKey(const config::Job& job) {
  std::map<std::string, std::string> paths;
  AddPaths(job, "", paths);
  return paths;
}

std::string ToYaml(const config::Job& job) {
  YAML::Emitter out;
  EmitSection(job, out);
  return absl::StrCat(out.c_str(), "\n");
}

}  // namespace sluice
