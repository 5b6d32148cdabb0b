#include "job/config/job_file.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "core/base/plural.h"
#include "core/base/status.h"
#include "job/config/schema.h"
#include "job/config/yaml_tree.h"
#include "job/io/file_system.h"

namespace sluice {
namespace {

using config::Field;
using config::FieldsOf;
using config::JoinKey;
using config::RuleOf;
using config::Section;
using config::ValueCount;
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
  return Invalid("must have ", relation, Plural(bound, "item"), ", not ", count);
}

const Field& ShortKeyOf(const Field& list) {
  return *list.message_type()->FindFieldByName(RuleOf(list).short_for());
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
      if (field->is_repeated()) return Invalid(source_, ": ", key, " is a list, so it must be set whole");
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
    return ReadChild(value, key, *section.GetReflection()->MutableMessage(&section, &field), field);
  }

  absl::Status ReadChild(const YamlNode& value, const std::string& key, Section& child, const Field& field) {
    if (value.kind == Kind::kMap || value.kind == Kind::kNull) return ReadSection(value, key, child);
    if (value.kind == Kind::kScalar && RuleOf(field).has_short_for())
      return ReadScalar(value, key, child, ShortKeyOf(field));
    return Invalid(places_.Of(key), ": ", key, " must be a mapping with keys such as ",
                   config::ListKeys(FieldsOf(*field.message_type())), ", not ", Describe(value));
  }

  absl::Status ReadList(const YamlNode& list, const std::string& key, Section& section, const Field& field) {
    const auto add = [&](const YamlNode& item, const std::string& item_key) {
      if (field.message_type() == nullptr) return ReadScalar(item, item_key, section, field);
      return ReadChild(item, item_key, *section.GetReflection()->AddMessage(&section, &field), field);
    };
    if (list.kind != Kind::kList && (RuleOf(field).has_short_for() || RuleOf(field).bare_item()))
      return add(list, key);
    if (list.kind != Kind::kList) {
      return Invalid(places_.Of(key), ": ", key, " must be a list in [brackets], not ", Describe(list));
    }
    RETURN_IF_ERROR(Explain(key, CheckItemCount(RuleOf(field), std::ssize(list.items))));
    for (size_t i = 0; i < list.items.size(); ++i) {
      const std::string item = absl::StrCat(key, "[", i, "]");
      places_.Set(item, PlaceOf(*list.items[i]));
      RETURN_IF_ERROR(add(*list.items[i], item));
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

// What can be judged only once the overrides are in.
absl::Status CheckSection(const Section& section, const std::string& key, const KeyPlaces& places,
                          JobFile::Use use) {
  const google::protobuf::Reflection& reflection = *section.GetReflection();
  std::vector<const Field*> kinds;
  bool kind_follows = false;
  for (const Field* field : FieldsOf(*section.GetDescriptor())) {
    const std::string child = JoinKey(key, field->name());
    if (field->containing_oneof() != nullptr && config::NeedsMember(*field->containing_oneof())) {
      kinds.push_back(field);
    }
    kind_follows |= RuleOf(*field).gives_kind() && ValueCount(section, *field) > 0;
    if (ValueCount(section, *field) == 0) {
      const bool excused = use == JobFile::Use::kInference && config::IsOnlyForTraining(child);
      if (!excused && config::IsRequired(*field)) {
        return Invalid(places.Of(child), ": missing key \"", child, "\"");
      }
    } else if (field->message_type() != nullptr && field->is_repeated()) {
      for (int i = 0; i < ValueCount(section, *field); ++i)
        RETURN_IF_ERROR(CheckSection(reflection.GetRepeatedMessage(section, field, i),
                                     absl::StrCat(child, "[", i, "]"), places, use));
    } else if (field->message_type() != nullptr) {
      RETURN_IF_ERROR(CheckSection(reflection.GetMessage(section, field), child, places, use));
    }
  }
  if (kinds.empty() || kind_follows || reflection.HasOneof(section, kinds[0]->containing_oneof()))
    return absl::OkStatus();
  return Invalid(places.Of(key), ": ", key, " needs one of ", config::ListKeys(kinds));
}

void FillLists(Section& section) {
  const google::protobuf::Reflection& reflection = *section.GetReflection();
  for (const Field* field : FieldsOf(*section.GetDescriptor())) {
    if (ValueCount(section, *field) == 0) {
      for (const double item : RuleOf(*field).usual()) reflection.AddDouble(&section, field, item);
      if (RuleOf(*field).has_short_for()) {
        Section* only = reflection.AddMessage(&section, field);
        only->GetReflection()->SetEnum(only, &ShortKeyOf(*field), ShortKeyOf(*field).default_value_enum());
      }
    } else if (field->message_type() != nullptr && field->is_repeated()) {
      for (int i = 0; i < ValueCount(section, *field); ++i)
        FillLists(*reflection.MutableRepeatedMessage(&section, field, i));
    } else if (field->message_type() != nullptr) {
      FillLists(*reflection.MutableMessage(&section, field));
    }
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
  return Annotate(Label(key), status);
}

absl::StatusOr<JobFile> JobFile::Read(const std::string& path, const std::vector<std::string>& overrides,
                                      Use use) {
  std::error_code error;
  const bool is_folder = std::filesystem::is_directory(path, error) && use == Use::kInference;
  JobFile file{.is_bare_model = is_folder || absl::EndsWithIgnoreCase(path, ".onnx")};
  if (!file.is_bare_model) {
    ASSIGN_OR_RETURN(const std::string text, ReadFile(path, kMaxJobFileBytes));
    RETURN_IF_ERROR(ReadYaml(path, text, file));
  } else if (use == Use::kInference) {
    file.places.Set("", path);
    config::Model& model = *file.job.mutable_model();
    is_folder ? model.set_weights(path) : model.mutable_onnx()->set_path(path);
  } else {
    return Invalid(path, " is a model, not a job; write a job file with model: {onnx: {path: ", path, "}}");
  }
  for (const std::string& change : overrides) RETURN_IF_ERROR(ApplyOverride(change, file));
  RETURN_IF_ERROR(CheckSection(file.job, "", file.places, use));
  FillLists(file.job);
  return file;
}

absl::StatusOr<JobFile> JobFile::Parse(const std::string& name, const std::string& text, Use use) {
  JobFile file;
  RETURN_IF_ERROR(ReadYaml(name, text, file));
  RETURN_IF_ERROR(CheckSection(file.job, "", file.places, use));
  FillLists(file.job);
  return file;
}

}  // namespace sluice
