#include "job/train/model/architecture.h"

#include <algorithm>
#include <span>
#include <string_view>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/status.h"
#include "job/config/schema.h"
#include "job/train/model/json_member.h"

namespace sluice {
namespace {

using Json = nlohmann::json;

constexpr char kHeads[] = "heads";
constexpr char kNormEps[] = "norm_eps";
constexpr char kMetadataKey[] = "architecture";
constexpr double kTransformersVitEps = 1e-12;

bool IsTransformer(const config::Model& model) { return model.has_vit() || model.has_gpt2(); }

// Printing a structure would recurse as deep as the file nests.
std::string TextOf(const Json& value) {
  return value.is_structured() ? absl::StrCat("an ", value.type_name()) : value.dump();
}

// Gives our `key` the value that the weights call `field`, unless that is null.
absl::Status Follow(std::string_view field, const Json& value, const char* key, config::Model& model) {
  if (value.is_null()) return absl::OkStatus();
  config::Section& section = *config::Model::GetReflection()->MutableMessage(&model, &KindOf(model));
  const config::Field& own = *section.GetDescriptor()->FindFieldByName(key);
  const std::string given =
      section.GetReflection()->HasField(section, &own) ? config::ScalarText(section, own) : "";
  const YamlNode node{.kind = YamlNode::Kind::kScalar, .text = TextOf(value)};
  if (const absl::Status status = config::SetScalar(section, own, node); !status.ok())
    return Invalid(field, " ", status.message());
  if (given.empty() || given == config::ScalarText(section, own)) return absl::OkStatus();
  return Invalid(field, " is ", node.text, ", but model.", KindOf(model).name(), ".", key, " is ", given,
                 "; leave that key out");
}

// A field that changes the arithmetic, with the values that we implement, as JSON, between spaces.
struct Fixed {
  std::string_view field;
  std::string_view values;
};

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

// ---- transformers

constexpr Fixed kCommonFields[] = {
    {"auto_map", "null"}, {"pruned_heads", "{}"}, {"quantization_config", "null"}};
constexpr Fixed kGpt2Fields[] = {
    {"model_type", R"("gpt2")"},
    {"activation_function",
     R"("gelu_new" "gelu_pytorch_tanh" "gelu_python_tanh" "gelu_fast" "gelu_accurate")"},
    {"add_cross_attention", "false"},
    {"is_causal", "true"},
    {"scale_attn_by_inverse_layer_idx", "false"},
    {"scale_attn_weights", "true"},
    {"tie_word_embeddings", "true"}};
constexpr Fixed kVitFields[] = {{"model_type", R"("vit")"},
                                {"hidden_act", R"("gelu" "gelu_python")"},
                                {"is_causal", "false"},
                                {"qkv_bias", "true"}};
constexpr Fixed kResNetFields[] = {{"model_type", R"("resnet")"},
                                   {"downsample_in_bottleneck", "false"},
                                   {"downsample_in_first_stage", "false"},
                                   {"hidden_act", R"("relu")"}};

absl::Status FollowTransformers(const Json& config, config::Model& model) {
  RETURN_IF_ERROR(CheckImplemented(config, model.has_gpt2()  ? std::span<const Fixed>(kGpt2Fields)
                                           : model.has_vit() ? std::span<const Fixed>(kVitFields)
                                                             : kResNetFields));
  RETURN_IF_ERROR(CheckImplemented(config, kCommonFields));
  if (model.has_resnet()) return absl::OkStatus();
  // A field that is missing has that library's default.
  const auto follow = [&](std::string_view field, const Json& usual, const char* key) {
    const bool missing = !config.contains(field) && config.contains("model_type");
    return Follow(field, missing ? usual : Member(config, field), key, model);
  };
  constexpr int kUsualHeads = 12;
  const bool short_name = model.has_gpt2() && !config.contains("num_attention_heads");
  RETURN_IF_ERROR(follow(short_name ? "n_head" : "num_attention_heads", kUsualHeads, kHeads));
  if (model.has_gpt2()) return follow("layer_norm_epsilon", config::Gpt2().norm_eps(), kNormEps);
  return follow("layer_norm_eps", kTransformersVitEps, kNormEps);
}

// ---- timm

// The architectures that are our models. Others have the same weights and other arithmetic, as resnetblur50
// does.
struct TimmFamily {
  int heads;  // 0 for a ResNet.
  std::string_view names;
};
constexpr TimmFamily kTimmFamilies[] = {
    {0, "resnet18 resnet26 resnet34 resnet50 resnet101 resnet152 resnet200"},
    {2, "test_vit"},
    {3, "vit_tiny_patch16_224 vit_tiny_patch16_384 deit_tiny_patch16_224"},
    {6,
     "vit_small_patch8_224 vit_small_patch16_224 vit_small_patch16_384 vit_small_patch32_224 "
     "vit_small_patch32_384 deit_small_patch16_224"},
    {12,
     "vit_base_patch8_224 vit_base_patch16_224 vit_base_patch16_384 vit_base_patch32_224 "
     "vit_base_patch32_384 "
     "deit_base_patch16_224 deit_base_patch16_384"},
    {16,
     "vit_large_patch14_224 vit_large_patch16_224 vit_large_patch16_384 vit_large_patch32_224 "
     "vit_large_patch32_384 vit_huge_patch14_224 vit_giant_patch14_224 vit_gigantic_patch14_224"}};

// Arguments that the weights' shapes show, that only choose first weights, or that are followed below.
constexpr std::string_view kFreeArguments[] = {"channels",  "depth",      "embed_dim",   "img_size",
                                               "in_chans",  "layers",     "mlp_ratio",   "num_classes",
                                               "num_heads", "patch_size", "weight_init", "zero_init_last"};
constexpr Fixed kTimmVit[] = {
    {"global_pool", R"("token")"}, {"act_layer", R"("gelu")"}, {"attn_drop_rate", "0"},
    {"class_token", "true"},       {"drop_path_rate", "0"},    {"drop_rate", "0"},
    {"pos_drop_rate", "0"},        {"proj_drop_rate", "0"},    {"qkv_bias", "true"}};
constexpr Fixed kTimmResNet[] = {{"global_pool", R"("avg")"},
                                 {"act_layer", R"("relu")"},
                                 {"drop_path_rate", "0"},
                                 {"drop_rate", "0"},
                                 {"output_stride", "32"}};

absl::Status FollowTimm(const Json& config, config::Model& model) {
  const Json& architecture = config["architecture"];
  const TimmFamily* family = std::ranges::find_if(kTimmFamilies, [&](const TimmFamily& each) {
    const std::vector<std::string> names = absl::StrSplit(each.names, ' ');
    return (each.heads > 0 ? model.has_vit() : model.has_resnet()) &&
           std::ranges::any_of(names, [&](const std::string& name) { return architecture == name; });
  });
  if (family == std::end(kTimmFamilies)) {
    return Invalid("architecture is ", TextOf(architecture), ", which model.", KindOf(model).name(),
                   " does not implement; export the model to ONNX instead");
  }
  const std::span<const Fixed> fixed = model.has_vit() ? std::span<const Fixed>(kTimmVit) : kTimmResNet;
  RETURN_IF_ERROR(CheckImplemented(config, fixed));
  const Json& arguments = Member(config, "model_args");
  for (const auto& argument : arguments.items()) {
    if (argument.value().is_null() || std::ranges::count(kFreeArguments, argument.key()) > 0 ||
        std::ranges::count(fixed, argument.key(), &Fixed::field) > 0) {
      continue;
    }
    return Invalid("model_args has \"", argument.key(), "\", which model.", KindOf(model).name(),
                   " does not implement; export the model to ONNX instead");
  }
  RETURN_IF_ERROR(Annotate("model_args", CheckImplemented(arguments, fixed)));
  if (!model.has_vit()) return absl::OkStatus();
  const Json usual = family->heads;
  const Json& heads = Member(arguments, "num_heads");
  RETURN_IF_ERROR(Follow("num_heads", heads.is_null() ? usual : heads, kHeads, model));
  return Follow("timm's epsilon", config::Vit().norm_eps(), kNormEps, model);
}

}  // namespace

absl::Status FollowConfig(const Json& config, config::Model& model) {
  if (!IsTransformer(model) && !model.has_resnet()) return absl::OkStatus();
  return config.contains("architecture") ? FollowTimm(config, model) : FollowTransformers(config, model);
}

absl::Status FollowMetadata(const Metadata& metadata, config::Model& model) {
  if (!IsTransformer(model) || !metadata.contains(kMetadataKey)) return absl::OkStatus();
  const Json keys = Json::parse(metadata.at(kMetadataKey), nullptr, /*allow_exceptions=*/false);
  for (const char* key : {kHeads, kNormEps}) RETURN_IF_ERROR(Follow(key, Member(keys, key), key, model));
  return absl::OkStatus();
}

void RecordArchitecture(const config::Model& model, Metadata& metadata) {
  const auto record = [&](const auto& keys) {
    metadata[kMetadataKey] = Json{{kHeads, keys.heads()}, {kNormEps, keys.norm_eps()}}.dump();
  };
  if (model.has_vit()) record(model.vit());
  if (model.has_gpt2()) record(model.gpt2());
}

std::vector<std::string> OpenArchitectureKeys(const config::Model& model) {
  std::vector<std::string> keys;
  if (!IsTransformer(model)) return keys;
  const std::string section = absl::StrCat("model.", KindOf(model).name(), ".");
  if (!model.vit().has_heads() && !model.gpt2().has_heads()) keys.push_back(section + kHeads);
  if (!model.vit().has_norm_eps() && !model.gpt2().has_norm_eps()) keys.push_back(section + kNormEps);
  return keys;
}

}  // namespace sluice
