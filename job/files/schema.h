// What reading and writing job files both need to know about job.proto, by reflection.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "job/files/job.pb.h"
#include "job/files/yaml_tree.h"

namespace sluice::config {

using Field = google::protobuf::FieldDescriptor;
using Section = google::protobuf::Message;
using SectionType = google::protobuf::Descriptor;

const Rule& RuleOf(const Field& field);
std::vector<const Field*> FieldsOf(const SectionType& type);

// "sgd, adamw or schedule"
std::string ListKeys(const std::vector<const Field*>& fields);
// Says what `name`, which `type` lacks, may have meant. `section` is the dotted key of `type`.
std::string UnknownKey(const SectionType& type, const std::string& section, const YamlNode& name);

// Sets a field that is not a section, or adds to it if it is a list. An error begins "must be".
absl::Status SetScalar(Section& section, const Field& field, const YamlNode& node);
// As a job file spells it. `index` is for lists.
std::string ScalarText(const Section& section, const Field& field, int index = -1);

// "data" and "batch" give "data.batch".
std::string JoinKey(std::string_view section, std::string_view name);

}  // namespace sluice::config
