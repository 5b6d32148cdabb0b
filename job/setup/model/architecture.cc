#include "job/setup/model/architecture.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/status.h"
#include "job/config/schema.h"
#include "job/setup/model/family.h"
#include "job/setup/model/json_member.h"

namespace sluice {
namespace {

using Json = nlohmann::json;

constexpr char kMetadataKey[] = "architecture";

const config::Field& FamilyField(const config::Model& model, const std::string& key) {
  return *KindOf(model).message_type()->FindFieldByName(key);
}

std::vector<std::string> RecordedKeys(const config::Model& model) {
  return Family::Of(model)->traits().recorded_keys;
}

bool IsGiven(const config::Model& model, const std::string& key) {
  const config::Section& keys = KeysOfKind(model);
  return keys.GetReflection()->HasField(keys, &FamilyField(model, key));
}

// Null for a key that is left out and has no default.
Json ValueOf(const config::Model& model, const std::string& key) {
  const config::Field& field = FamilyField(model, key);
  if (!IsGiven(model, key) && !field.has_default_value()) return nullptr;
  const std::string text = config::ScalarText(KeysOfKind(model), field);
  return field.enum_type() != nullptr ? Json(text) : Json::parse(text);
}

}  // namespace

absl::Status Follow(std::string_view field, const Json& value, const std::string& key, config::Model& model) {
  if (value.is_null()) return absl::OkStatus();
  config::Section& section = *config::Model::GetReflection()->MutableMessage(&model, &KindOf(model));
  const config::Field& own = FamilyField(model, key);
  const std::string given = IsGiven(model, key) ? config::ScalarText(section, own) : "";
  const bool is_word = own.enum_type() != nullptr && value.is_string();
  const YamlNode node{.kind = YamlNode::Kind::kScalar,
                      .text = is_word ? value.get<std::string>() : TextOf(value)};
  if (const absl::Status status = config::SetScalar(section, own, node); !status.ok())
    return Invalid(field, " ", status.message());
  if (given.empty() || given == config::ScalarText(section, own)) return absl::OkStatus();
  return Invalid(field, " is ", node.text, ", but ", FamilyKey(model), ".", key, " is ", given,
                 "; leave that key out");
}

absl::Status FollowField(const Json& config, std::string_view field, const Json& usual,
                         const std::string& key, config::Model& model) {
  const bool missing = !config.contains(field) && config.contains("model_type");
  return Follow(field, missing ? usual : Member(config, field), key, model);
}

// Printing a structure would recurse as deep as the file nests.
std::string TextOf(const Json& value) {
  return value.is_structured() ? absl::StrCat("an ", value.type_name()) : value.dump();
}

absl::Status FollowFields(const Json& config, std::span<const Followed> fields, config::Model& model) {
  config::Model bare = model;
  config::Model::GetReflection()->MutableMessage(&bare, &KindOf(model))->Clear();
  for (const auto& [key, field] : fields)
    RETURN_IF_ERROR(FollowField(config, field, ValueOf(bare, key), key, model));
  return absl::OkStatus();
}

absl::Status FollowUnlessGiven(const Json& config, const Followed& field, const Json& usual,
                               config::Model& model) {
  return IsGiven(model, field.key) ? absl::OkStatus()
                                   : FollowField(config, field.field, usual, field.key, model);
}

void WriteFields(const config::Model& model, std::span<const Followed> fields, Json& config) {
  for (const auto& [key, field] : fields) {
    if (const Json value = ValueOf(model, key); !value.is_null()) config.emplace(field, value);
  }
}

std::vector<std::string> KeysOf(std::span<const Followed> fields) {
  std::vector<std::string> keys;
  for (const Followed& each : fields) keys.emplace_back(each.key);
  return keys;
}

absl::Status FollowDropout(const Json& config, std::span<const std::string_view> fields, double usual,
                           config::Model& model) {
  if (model.has_dropout()) return absl::OkStatus();
  const auto rate = [&](std::string_view field) {
    return Member(config, field).is_null() ? Json(usual) : Member(config, field);
  };
  for (const std::string_view field : fields) {
    if (rate(field) != rate(fields[0]))
      return Invalid(fields[0], " is ", TextOf(rate(fields[0])), " and ", field, " is ", TextOf(rate(field)),
                     ", but the built-in model has one rate; give it as model.dropout");
  }
  return Follow(fields[0], rate(fields[0]), "dropout", model);
}

absl::Status OverrideDropout(config::Model& model) {
  if (!model.has_dropout()) return absl::OkStatus();
  config::Section& keys = *config::Model::GetReflection()->MutableMessage(&model, &KindOf(model));
  bool has_rate = false;
  for (const config::Field* field : config::FieldsOf(*keys.GetDescriptor())) {
    if (!field->name().ends_with("dropout")) continue;
    keys.GetReflection()->SetDouble(&keys, field, model.dropout());
    has_rate = true;
  }
  return has_rate ? absl::OkStatus() : Invalid(FamilyKey(model), " has no rate of dropout to set");
}

absl::Status CheckImplemented(const Json& json, std::span<const Fixed> fields) {
  for (const auto& [field, values] : fields) {
    const Json& given = Member(json, field);
    const std::vector<std::string_view> known = absl::StrSplit(values, ' ');
    const auto is_given = [&](std::string_view text) { return Json::parse(text) == given; };
    if (given.is_null() || std::ranges::any_of(known, is_given)) continue;
    return Invalid(field, " is ", TextOf(given), ", but the built-in model implements only ",
                   absl::StrJoin(known, ", "), "; export the model to ONNX instead");
  }
  return absl::OkStatus();
}

absl::Status CheckTransformers(const Json& config, std::span<const Fixed> fields) {
  static constexpr Fixed kCommonFields[] = {
      {"auto_map", "null"}, {"pruned_heads", "{}"}, {"quantization_config", "null"}};
  RETURN_IF_ERROR(CheckImplemented(config, fields));
  return CheckImplemented(config, kCommonFields);
}

absl::StatusOr<Shape> ShapeIn(const std::map<std::string, Shape>& shapes, const std::string& name,
                              size_t axes) {
  if (shapes.contains(name) && shapes.at(name).size() == axes) return shapes.at(name);
  return Invalid("it leaves the model's sizes to the weights, but there is no ", name, " of ", axes, " axes");
}

int CountNumbered(const std::map<std::string, Shape>& shapes, std::string_view before,
                  std::string_view after) {
  int count = 0;
  while (shapes.contains(absl::StrCat(before, count, after))) ++count;
  return count;
}

bool IsTimm(const Json& config) { return config.contains("architecture"); }

bool HasTimmArchitecture(const Json& config, std::string_view names) {
  const std::vector<std::string> each = absl::StrSplit(names, ' ');
  return std::ranges::any_of(each,
                             [&](const std::string& name) { return Member(config, "architecture") == name; });
}

absl::Status CheckTimm(const Json& config, bool known, std::span<const Fixed> fields,
                       const config::Model& model) {
  // Arguments that the weights' shapes show, that only choose first weights, or that the family follows.
  static constexpr std::string_view kFreeArguments[] = {
      "channels",  "depth",       "embed_dim", "img_size",   "in_chans",    "layers",
      "mlp_ratio", "num_classes", "num_heads", "patch_size", "weight_init", "zero_init_last"};
  const auto refuse = [&](const auto&... what) {
    return Invalid(what..., ", which ", FamilyKey(model),
                   " does not implement; export the model to ONNX instead");
  };
  if (!known) return refuse("architecture is ", TextOf(Member(config, "architecture")));
  RETURN_IF_ERROR(CheckImplemented(config, fields));
  const Json& arguments = Member(config, "model_args");
  for (const auto& argument : arguments.items()) {
    if (!argument.value().is_null() && std::ranges::count(kFreeArguments, argument.key()) == 0 &&
        std::ranges::count(fields, argument.key(), &Fixed::field) == 0) {
      return refuse("model_args has \"", argument.key(), "\"");
    }
  }
  return Annotate("model_args", CheckImplemented(arguments, fields));
}

void RecordArchitecture(const config::Model& model, Metadata& metadata) {
  Json values;
  for (const std::string& key : RecordedKeys(model)) {
    if (const Json value = ValueOf(model, key); !value.is_null()) values[key] = value;
  }
  if (!values.is_null()) metadata[kMetadataKey] = values.dump();
}

absl::Status FollowMetadata(const Metadata& metadata, config::Model& model) {
  if (!metadata.contains(kMetadataKey)) return absl::OkStatus();
  const Json values = Json::parse(metadata.at(kMetadataKey), nullptr, /*allow_exceptions=*/false);
  for (const std::string& key : RecordedKeys(model))
    RETURN_IF_ERROR(Follow(key, Member(values, std::string_view(key)), key, model));
  return absl::OkStatus();
}

std::vector<std::string> OpenArchitectureKeys(const config::Model& model, bool all) {
  const std::vector<std::string> recorded = RecordedKeys(model);
  std::vector<std::string> keys;
  for (const config::Field* field : config::FieldsOf(*KindOf(model).message_type())) {
    if (config::ValueCount(KeysOfKind(model), *field) == 0 &&
        (all || std::ranges::count(recorded, field->name()) > 0))
      keys.push_back(absl::StrCat(FamilyKey(model), ".", field->name()));
  }
  return keys;
}

}  // namespace sluice
