#include "job/config/schema.h"

#include <algorithm>
#include <deque>
#include <limits>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "glog/logging.h"
#include "job/config/scalars.h"

namespace sluice::config {
namespace {

constexpr std::string_view kNoCommas = "write numbers without commas, as 0.5 or 1024";

bool BeginsWithDigit(std::string_view text) { return !text.empty() && absl::ascii_isdigit(text[0]); }

std::string Alternatives(std::vector<std::string> names) {
  const std::string last = std::move(names.back());
  names.pop_back();
  return names.empty() ? last : absl::StrCat(absl::StrJoin(names, ", "), " or ", last);
}

// The dotted keys called `name` below `root`, nearest first.
std::vector<std::string> KeysNamed(const std::string& name, const SectionType& root, const std::string& key) {
  std::vector<std::string> found;
  for (std::deque queue{std::pair(&root, key)}; !queue.empty(); queue.pop_front()) {
    const auto [type, prefix] = queue.front();
    for (const Field* field : FieldsOf(*type)) {
      const std::string child = JoinKey(prefix, field->name());
      if (field->name() == name) found.push_back(absl::StrCat("\"", child, "\""));
      if (field->message_type() != nullptr && (!field->is_repeated() || type == &root))
        queue.emplace_back(field->message_type(), child);
    }
  }
  return found;
}

absl::Status CheckBounds(const Rule& rule, double value, const std::string& text) {
  const auto must_be = [&](std::string_view relation, double bound) {
    return Invalid("must be ", relation, " ", FormatNumber(bound), ", not ", text);
  };
  if (rule.has_min() && value < rule.min()) return must_be("at least", rule.min());
  if (rule.has_max() && value > rule.max()) return must_be("at most", rule.max());
  if (rule.has_above() && value <= rule.above()) return must_be("above", rule.above());
  if (rule.has_below() && value >= rule.below()) return must_be("below", rule.below());
  return absl::OkStatus();
}

template <typename T>
absl::StatusOr<T> Expect(std::string_view kind, const std::optional<T>& value, const YamlNode& node) {
  if (value && node.kind == YamlNode::Kind::kScalar) return *value;
  const bool has_comma = BeginsWithDigit(node.text) && absl::StrContains(node.text, ',');
  return Invalid("must be ", kind, ", not ", Describe(node), has_comma ? "; " : "",
                 has_comma ? kNoCommas : "");
}

// Refuses what YAML reads as another number than its writer may have meant.
absl::Status CheckDigitGroups(const Field& field, std::string_view text) {
  constexpr size_t kGroup = 3;
  if (!BeginsWithDigit(text)) return absl::OkStatus();
  if (text[0] != '0' && text.ends_with(".000") && text.find('.') <= kGroup) {
    const std::string_view whole = text.substr(0, text.find('.'));
    return Invalid("must be written as ", whole, " or as ", whole, "000, since ", text, " may mean either");
  }
  // What is left of 1,024 in a list.
  if (field.is_repeated() && text[0] == '0' && text.size() == kGroup &&
      std::ranges::all_of(text, absl::ascii_isdigit))
    return Invalid("must have no leading zero, but is ", text, "; a comma ends a value, so ", kNoCommas);
  return absl::OkStatus();
}

absl::StatusOr<int64_t> ReadWholeNumber(const Field& field, const YamlNode& node) {
  Rule rule = RuleOf(field);
  if (field.cpp_type() == Field::CPPTYPE_INT32) {
    if (!rule.has_min()) rule.set_min(std::numeric_limits<int32_t>::min());
    if (!rule.has_max()) rule.set_max(std::numeric_limits<int32_t>::max());
  }
  ASSIGN_OR_RETURN(const int64_t value,
                   rule.bytes() ? Expect("a size such as 8GiB or 500MB", ParseByteCount(node.text), node)
                                : Expect("a whole number", ParseWholeNumber(node.text), node));
  RETURN_IF_ERROR(CheckDigitGroups(field, node.text));
  RETURN_IF_ERROR(CheckBounds(rule, static_cast<double>(value), node.text));
  return value;
}

absl::StatusOr<int> ReadChoice(const google::protobuf::EnumDescriptor& type, const YamlNode& node) {
  const std::vector<std::string> names = ChoicesOf(type);
  std::optional<int> choice;
  for (int i = 0; i < type.value_count(); ++i) {
    if (names[i] == NormalizeName(node.text)) choice = type.value(i)->number();
  }
  return Expect(Alternatives(names), choice, node);
}

}  // namespace

const Rule& RuleOf(const Field& field) { return field.options().GetExtension(rule); }

std::vector<const Field*> FieldsOf(const SectionType& type) {
  std::vector<const Field*> fields(type.field_count());
  for (int i = 0; i < type.field_count(); ++i) fields[i] = type.field(i);
  return fields;
}

int ValueCount(const Section& section, const Field& field) {
  if (field.is_repeated()) return section.GetReflection()->FieldSize(section, &field);
  return section.GetReflection()->HasField(section, &field) ? 1 : 0;
}

bool IsRequired(const Field& field) { return field.is_required() || RuleOf(field).needed(); }

bool IsOnlyForTraining(std::string_view key) {
  return key == "data" || key == "data.batch" || key == "data.train" || key == "optimizer";
}

bool NeedsMember(const google::protobuf::OneofDescriptor& oneof) { return oneof.name() == "kind"; }

const Field& KindOf(const Section& section) {
  return *section.GetReflection()->GetOneofFieldDescriptor(section,
                                                           section.GetDescriptor()->FindOneofByName("kind"));
}

const Section& KeysOfKind(const Section& section) {
  return section.GetReflection()->GetMessage(section, &KindOf(section));
}

// A bare `sgd:` chooses SGD with its defaults, and a bare `lr:` is more likely a slip than a wish.
bool EmptyMeansUnset(const Field& field) {
  const bool choice = field.containing_oneof() != nullptr && field.message_type() != nullptr;
  return !choice && !field.has_default_value();
}

std::vector<std::string> ChoicesOf(const google::protobuf::EnumDescriptor& type) {
  std::vector<std::string> names(type.value_count());
  for (int i = 0; i < type.value_count(); ++i) names[i] = NormalizeName(type.value(i)->name());
  return names;
}

std::string ListKeys(const std::vector<const Field*>& fields) {
  std::vector<std::string> names;
  names.reserve(fields.size());
  for (const Field* field : fields) names.emplace_back(field->name());
  return Alternatives(names);
}

std::string UnknownKey(const SectionType& type, const std::string& section, const YamlNode& name) {
  const std::string unknown =
      absl::StrCat("unknown key ", Describe(name), section.empty() ? "" : " in ", section, "; ");
  if (BeginsWithDigit(name.text)) return absl::StrCat(unknown, "a comma ends a value, so ", kNoCommas);
  if (const Field* field = type.FindFieldByName(NormalizeName(name.text))) {
    return absl::StrCat(unknown, "keys are in lower case, with _ between words: did you mean \"",
                        field->name(), "\"?");
  }
  if (name.text.find_first_of(":=") != std::string::npos) {
    return unknown + "a colon and a space go between a key and its value";
  }
  // A right name in the wrong section, or else a wrong name.
  std::vector<std::string> meant = KeysNamed(name.text, type, section);
  if (meant.empty()) {
    std::vector<std::string> names;
    for (const Field* field : FieldsOf(type)) names.emplace_back(field->name());
    if (const auto closest = ClosestName(name.text, names)) meant = {absl::StrCat("\"", *closest, "\"")};
  }
  if (meant.empty()) meant = KeysNamed(name.text, *Job::descriptor(), "");
  if (meant.empty()) return absl::StrCat(unknown, "expected ", ListKeys(FieldsOf(type)));
  return absl::StrCat(unknown, "did you mean ", Alternatives(meant), "?");
}

absl::Status SetScalar(Section& section, const Field& field, const YamlNode& node) {
  using google::protobuf::Reflection;
  const auto store = [&](auto set, auto add, auto value) {
    (section.GetReflection()->*(field.is_repeated() ? add : set))(&section, &field, std::move(value));
    return absl::OkStatus();
  };
  switch (field.cpp_type()) {
    case Field::CPPTYPE_INT32:
    case Field::CPPTYPE_INT64: {
      ASSIGN_OR_RETURN(const int64_t value, ReadWholeNumber(field, node));
      if (field.cpp_type() == Field::CPPTYPE_INT64) {
        return store(&Reflection::SetInt64, &Reflection::AddInt64, value);
      }
      return store(&Reflection::SetInt32, &Reflection::AddInt32, static_cast<int32_t>(value));
    }
    case Field::CPPTYPE_DOUBLE: {
      ASSIGN_OR_RETURN(const double value, Expect("a number", ParseNumber(node.text), node));
      RETURN_IF_ERROR(CheckBounds(RuleOf(field), value, node.text));
      return store(&Reflection::SetDouble, &Reflection::AddDouble, value);
    }
    case Field::CPPTYPE_BOOL: {
      ASSIGN_OR_RETURN(const bool value, Expect("true or false", ParseBool(node.text), node));
      return store(&Reflection::SetBool, &Reflection::AddBool, value);
    }
    case Field::CPPTYPE_ENUM: {
      ASSIGN_OR_RETURN(const int value, ReadChoice(*field.enum_type(), node));
      return store(&Reflection::SetEnumValue, &Reflection::AddEnumValue, value);
    }
    default: {
      CHECK(field.cpp_type() == Field::CPPTYPE_STRING) << field.full_name();
      if (node.text.empty() || node.text.find('\0') != std::string::npos) {
        return Invalid("must be ", RuleOf(field).path() ? "a path" : "text", ", not ", Describe(node));
      }
      using Setter = void (Reflection::*)(Section*, const Field*, std::string) const;
      return store(Setter{&Reflection::SetString}, Setter{&Reflection::AddString}, node.text);
    }
  }
}

std::string ScalarText(const Section& section, const Field& field, int index) {
  using google::protobuf::Reflection;
  const auto load = [&](auto get, auto get_item) { return Load(section, field, index, get, get_item); };
  switch (field.cpp_type()) {
    case Field::CPPTYPE_INT32:
      return absl::StrCat(load(&Reflection::GetInt32, &Reflection::GetRepeatedInt32));
    case Field::CPPTYPE_INT64:
      return absl::StrCat(load(&Reflection::GetInt64, &Reflection::GetRepeatedInt64));
    case Field::CPPTYPE_DOUBLE:
      return FormatNumber(load(&Reflection::GetDouble, &Reflection::GetRepeatedDouble));
    case Field::CPPTYPE_BOOL:
      return load(&Reflection::GetBool, &Reflection::GetRepeatedBool) ? "true" : "false";
    case Field::CPPTYPE_ENUM:
      return NormalizeName(load(&Reflection::GetEnum, &Reflection::GetRepeatedEnum)->name());
    default:
      return load(&Reflection::GetString, &Reflection::GetRepeatedString);
  }
}

std::string JoinKey(std::string_view section, std::string_view name) {
  return absl::StrCat(section, section.empty() ? "" : ".", name);
}

}  // namespace sluice::config
