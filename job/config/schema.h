// What reading and writing job files both need to know about job.proto, by reflection.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "job/config/job.pb.h"
#include "job/config/yaml_tree.h"

namespace sluice::config {

using Field = google::protobuf::FieldDescriptor;
using Section = google::protobuf::Message;
using SectionType = google::protobuf::Descriptor;

const Rule& RuleOf(const Field& field);
std::vector<const Field*> FieldsOf(const SectionType& type);

// The items of a list; otherwise 1 if it is given, or 0.
int ValueCount(const Section& section, const Field& field);

// A JSON file names its schema, for editors, under this key.
inline constexpr std::string_view kSchemaKey = "$schema";

// Whether the field's section is incomplete without it.
bool IsRequired(const Field& field);
// Whether inference does without this dotted key, although training requires it.
bool IsOnlyForTraining(std::string_view key);
// Whether one of the oneof's members must be given.
bool NeedsMember(const google::protobuf::OneofDescriptor& oneof);
// The member that a section has of its oneof `kind`, as a key and as a section.
const Field& KindOf(const Section& section);
const Section& KeysOfKind(const Section& section);
// Whether a key with an empty value counts as left out.
bool EmptyMeansUnset(const Field& field);
// As a job file spells them.
std::vector<std::string> ChoicesOf(const google::protobuf::EnumDescriptor& type);

// "sgd, adamw or schedule"
std::string ListKeys(const std::vector<const Field*>& fields);
// Says what `name`, which `type` lacks, may have meant. `section` is the dotted key of `type`.
std::string UnknownKey(const SectionType& type, const std::string& section, const YamlNode& name);

// Sets a field that is not a section, or adds to it if it is a list. An error begins "must be".
absl::Status SetScalar(Section& section, const Field& field, const YamlNode& node);
// A field's value by one of Reflection's getters, or a list's item by the other.
auto Load(const Section& section, const Field& field, int index, auto get, auto get_item) {
  const google::protobuf::Reflection* reflection = section.GetReflection();
  return field.is_repeated() ? (reflection->*get_item)(section, &field, index)
                             : (reflection->*get)(section, &field);
}
// As a job file spells it. `index` is for lists.
std::string ScalarText(const Section& section, const Field& field, int index = -1);

// "data" and "batch" give "data.batch".
std::string JoinKey(std::string_view section, std::string_view name);

}  // namespace sluice::config
