#include "job/config/json_schema.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "glog/logging.h"
#include "google/protobuf/descriptor.pb.h"
#include "job/config/schema.h"
#include "nlohmann/json.hpp"

namespace sluice {
namespace {

using config::Field;
using config::FieldsOf;
using config::RuleOf;
using config::SectionType;
using Json = nlohmann::ordered_json;

constexpr unsigned char kDescriptorWithComments[] = {
#include "job/config/job_descriptor.inc"
};

// YAML 1.1 readers take 5e-4 for text, and those of 1.2 take 1_000 for text.
constexpr std::string_view kNumber = R"([-+]?\.?[0-9][0-9_.]*([eE][-+]?[0-9]+)?)";
constexpr std::string_view kWholeNumber = R"([-+]?[0-9][0-9_]*(\.0*|(\.[0-9]*)?[eE]\+?[0-9]+)?)";
constexpr std::string_view kUnit = " *([kKmMgGtTpP][iI]|([kKmMgGtTpP][iI]?)?[bB])?";

std::string CommentOn(const Field& field) {
  static const google::protobuf::DescriptorPool* const pool = [] {
    auto* made = new google::protobuf::DescriptorPool;
    google::protobuf::FileDescriptorProto imported;
    google::protobuf::FileDescriptorProto::descriptor()->file()->CopyTo(&imported);
    google::protobuf::FileDescriptorSet files;
    CHECK(files.ParseFromArray(kDescriptorWithComments, sizeof kDescriptorWithComments));
    CHECK(made->BuildFile(imported) != nullptr && made->BuildFile(files.file(0)) != nullptr);
    return made;
  }();
  google::protobuf::SourceLocation location;
  CHECK(pool->FindFieldByName(field.full_name())->GetSourceLocation(&location));
  return absl::StrJoin(
      absl::StrSplit(location.leading_comments, absl::ByAsciiWhitespace(), absl::SkipEmpty()), " ");
}

std::string AllOfText(std::string_view pattern) { return absl::StrCat("^ *(", pattern, ") *$"); }

// JSON Schema's patterns have no flag for this.
std::string InAnyCase(const std::vector<std::string>& words) {
  return AllOfText(absl::StrJoin(words, "|", [](std::string* pattern, const std::string& word) {
    for (const char letter : word) {
      const char other = letter == '_' ? '-' : absl::ascii_toupper(letter);
      *pattern += other == letter ? std::string{letter} : std::string{'[', other, letter, ']'};
    }
  }));
}

Json Number(double value) {
  return value == std::trunc(value) ? Json(static_cast<int64_t>(value)) : Json(value);
}

Json NumberSchema(const Field& field) {
  const config::Rule& rule = RuleOf(field);
  Json schema;
  const bool whole = field.cpp_type() != Field::CPPTYPE_DOUBLE;
  schema["type"] = Json::array({whole ? "integer" : "number", "string"});
  schema["pattern"] =
      AllOfText(rule.bytes() ? absl::StrCat(kNumber, kUnit) : std::string(whole ? kWholeNumber : kNumber));
  if (rule.has_min()) schema["minimum"] = Number(rule.min());
  if (rule.has_above()) schema["exclusiveMinimum"] = Number(rule.above());
  if (rule.has_max()) schema["maximum"] = Number(rule.max());
  if (rule.has_below()) schema["exclusiveMaximum"] = Number(rule.below());
  return schema;
}

Json ScalarSchema(const Field& field) {
  Json schema;
  switch (field.cpp_type()) {
    case Field::CPPTYPE_BOOL:
      schema["type"] = Json::array({"boolean", "string"});
      schema["pattern"] = InAnyCase({"true", "false", "yes", "no", "on", "off"});
      return schema;
    case Field::CPPTYPE_ENUM: {
      const std::vector<std::string> choices = config::ChoicesOf(*field.enum_type());
      schema["type"] = Json::array({"string"});
      // Editors offer the first, and accept the second.
      schema["anyOf"][0]["enum"] = choices;
      schema["anyOf"][1]["pattern"] = InAnyCase(choices);
      return schema;
    }
    case Field::CPPTYPE_STRING:
      schema["type"] = Json::array({"string", "number"});  // A folder may be called 2024.
      schema["minLength"] = 1;
      return schema;
    default:
      return NumberSchema(field);
  }
}

Json SectionSchema(const SectionType& type, const std::string& key);

Json ListSchema(const Field& field, const std::string& key) {
  const config::Rule& rule = RuleOf(field);
  Json schema;
  schema["type"] = Json::array({"array"});
  schema["items"] =
      field.message_type() != nullptr ? SectionSchema(*field.message_type(), key) : ScalarSchema(field);
  if (rule.has_short_for()) {
    // One item may stand without a list, and its first key without the item.
    const Json word = ScalarSchema(*field.message_type()->FindFieldByName(rule.short_for()));
    Json& item = schema["items"];
    item["type"].push_back("string");
    item["pattern"] = word["anyOf"][1]["pattern"];
    item["examples"] = word["anyOf"][0]["enum"];
    schema.update(Json(item));
    schema["type"].push_back("array");
  }
  if (rule.bare_item()) {
    schema.update(Json(schema["items"]));
    schema["type"].push_back("array");
  }
  if (rule.has_min_items()) schema["minItems"] = rule.min_items();
  if (rule.has_max_items()) schema["maxItems"] = rule.max_items();
  return schema;
}

Json DefaultOf(const Field& field) {
  const auto* empty =
      google::protobuf::MessageFactory::generated_factory()->GetPrototype(field.containing_type());
  const std::string text = config::ScalarText(*empty, field);
  return field.cpp_type() == Field::CPPTYPE_ENUM ? Json(text) : Json::parse(text);
}

// Matches a section that gives all of these keys.
Json Gives(const std::vector<const Field*>& fields) {
  Json schema;
  schema["type"] = "object";
  for (const Field* field : fields) {
    const std::string name(field->name());
    schema["required"].push_back(name);
    if (config::EmptyMeansUnset(*field)) schema["properties"][name]["not"]["type"] = "null";
  }
  return schema;
}

void AddOneof(const google::protobuf::OneofDescriptor& oneof, Json& section) {
  Json without_member;
  for (const Field* field : FieldsOf(*oneof.containing_type())) {
    if (RuleOf(*field).gives_kind()) without_member["anyOf"].push_back(Gives({field}));
  }
  for (int i = 0; !without_member.is_null() && i < oneof.field_count(); ++i)
    without_member["not"]["anyOf"].push_back(Gives({oneof.field(i)}));
  if (!without_member.is_null()) section["oneOf"].push_back(without_member);
  for (int i = 0; i < oneof.field_count(); ++i) {
    if (config::NeedsMember(oneof)) {
      section["oneOf"].push_back(Gives({oneof.field(i)}));
      continue;
    }
    for (int j = 0; j < i; ++j) section["not"]["anyOf"].push_back(Gives({oneof.field(j), oneof.field(i)}));
  }
}

// A job for inference is valid too.
bool IsAlwaysRequired(const Field& field, const std::string& key) {
  return config::IsRequired(field) && !config::IsOnlyForTraining(key);
}

Json KeySchema(const Field& field, const std::string& key) {
  Json schema;
  schema["description"] = CommentOn(field);
  if (field.has_default_value()) schema["default"] = DefaultOf(field);
  if (field.message_type() != nullptr && !field.is_repeated()) {
    schema.update(SectionSchema(*field.message_type(), key));
  } else {
    schema.update(field.is_repeated() ? ListSchema(field, key) : ScalarSchema(field));
  }
  const bool may_be_empty = config::EmptyMeansUnset(field)
                                ? !IsAlwaysRequired(field, key)
                                : field.message_type() != nullptr && !schema.contains("required");
  if (may_be_empty) {
    schema["type"].push_back("null");
    if (schema.contains("oneOf")) schema["oneOf"].push_back(Json::object({{"type", "null"}}));
  }
  return schema;
}

Json SectionSchema(const SectionType& type, const std::string& key) {
  Json schema;
  schema["type"] = Json::array({"object"});
  schema["additionalProperties"] = false;
  for (const Field* field : FieldsOf(type)) {
    const std::string name(field->name());
    const std::string child = config::JoinKey(key, name);
    schema["properties"][name] = KeySchema(*field, child);
    if (IsAlwaysRequired(*field, child)) schema["required"].push_back(name);
  }
  for (int i = 0; i < type.oneof_decl_count(); ++i) AddOneof(*type.oneof_decl(i), schema);
  return schema;
}

// Keeps what has no keys below it on one line, so that the file is short and its changes are easy to read.
std::string Print(const Json& value, const std::string& indent) {
  if (!value.is_object() || !std::ranges::any_of(value, &Json::is_structured)) return value.dump();
  const std::string inner = indent + "  ";
  std::string text;
  for (const auto& [name, item] : value.items())
    absl::StrAppend(&text, text.empty() ? "{\n" : ",\n", inner, Json(name).dump(), ": ", Print(item, inner));
  return absl::StrCat(text, "\n", indent, "}");
}

}  // namespace

std::string JobJsonSchema() {
  Json schema;
  schema["$schema"] = "http://json-schema.org/draft-07/schema#";
  schema["title"] = "A Sluice job";
  schema.update(SectionSchema(*config::Job::descriptor(), ""));
  Json& own_schema = schema["properties"][std::string(config::kSchemaKey)];
  own_schema["description"] = "Where an editor finds this schema. Sluice does not read it.";
  own_schema["type"] = "string";
  return Print(schema, "");
}

}  // namespace sluice
