// `model.vit`, whose own names are timm's.
#include <algorithm>
#include <cmath>

#include "core/base/status.h"
#include "job/config/binding.h"
#include "job/models/transformers.h"
#include "job/setup/model/architecture.h"
#include "job/setup/model/family.h"
#include "job/setup/model/json_member.h"
#include "job/setup/model/pretrained.h"
#include "job/setup/model/renaming.h"

namespace sluice {
namespace {

constexpr Fixed kVitFields[] = {{"model_type", R"("vit")"},
                                {"hidden_act", R"("gelu" "gelu_python")"},
                                {"is_causal", "false"},
                                {"qkv_bias", "true"}};
constexpr Fixed kTimmVit[] = {
    {"global_pool", R"("token")"}, {"act_layer", R"("gelu")"}, {"attn_drop_rate", "0"},
    {"class_token", "true"},       {"drop_path_rate", "0"},    {"drop_rate", "0"},
    {"pos_drop_rate", "0"},        {"proj_drop_rate", "0"},    {"qkv_bias", "true"}};

struct TimmVits {
  int heads;
  std::string_view names;
};
constexpr TimmVits kTimmVits[] = {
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

constexpr Renaming kVitNames[] = {
    {"cls_token", "vit.embeddings.cls_token"},
    {"pos_embed", "vit.embeddings.position_embeddings"},
    {"patch_embed.proj.", "vit.embeddings.patch_embeddings.projection."},
    {"blocks.#.norm1.", "vit.encoder.layer.#.layernorm_before."},
    {"blocks.#.attn.qkv.", "vit.encoder.layer.#.attention.attention.query."},
    {"blocks.#.attn.qkv.", "vit.encoder.layer.#.attention.attention.key."},
    {"blocks.#.attn.qkv.", "vit.encoder.layer.#.attention.attention.value."},
    {"blocks.#.attn.proj.", "vit.encoder.layer.#.attention.output.dense."},
    {"blocks.#.norm2.", "vit.encoder.layer.#.layernorm_after."},
    {"blocks.#.mlp.fc1.", "vit.encoder.layer.#.intermediate.dense."},
    {"blocks.#.mlp.fc2.", "vit.encoder.layer.#.output.dense."},
    {"norm.", "vit.layernorm."},
    {"head.", "classifier."},
};

// transformers 5 has these in a state_dict, though it saves the above.
constexpr Renaming kVitInMemory[] = {
    {"blocks.#.norm1.", "vit.layers.#.layernorm_before."},
    {"blocks.#.attn.qkv.", "vit.layers.#.attention.q_proj."},
    {"blocks.#.attn.qkv.", "vit.layers.#.attention.k_proj."},
    {"blocks.#.attn.qkv.", "vit.layers.#.attention.v_proj."},
    {"blocks.#.attn.proj.", "vit.layers.#.attention.o_proj."},
    {"blocks.#.norm2.", "vit.layers.#.layernorm_after."},
    {"blocks.#.mlp.", "vit.layers.#.mlp."},
};

// Checkpoints hold this word.
constexpr char kInMemory[] = "transformers in memory";

std::vector<Renaming> VitNames(const std::string& naming) {
  std::vector<Renaming> rules(std::begin(kVitNames), std::end(kVitNames));
  if (naming != kInMemory) return rules;
  std::erase_if(rules, [](const Renaming& rule) { return rule.ours.starts_with("blocks."); });
  rules.insert(rules.end(), std::begin(kVitInMemory), std::end(kVitInMemory));
  return rules;
}

absl::Status FollowTimmVit(const nlohmann::json& config, config::Model& keys) {
  const TimmVits* found = std::ranges::find_if(
      kTimmVits, [&](const TimmVits& each) { return HasTimmArchitecture(config, each.names); });
  RETURN_IF_ERROR(CheckTimm(config, found != std::end(kTimmVits), kTimmVit, keys));
  const nlohmann::json usual = found->heads;
  const nlohmann::json& heads = Member(Member(config, "model_args"), "num_heads");
  RETURN_IF_ERROR(Follow("num_heads", heads.is_null() ? usual : heads, "heads", keys));
  return Follow("timm's epsilon", config::Vit().norm_eps(), "norm_eps", keys);
}

constexpr Followed kVitSizes[] = {{"layers", "num_hidden_layers"},
                                  {"width", "hidden_size"},
                                  {"patch", "patch_size"},
                                  {"image_size", "image_size"},
                                  {"channels", "num_channels"}};

// The model rounds the product down.
void SetMlpWidth(double inner, config::Vit& keys) {
  const double ratio = inner / keys.width();
  keys.set_mlp_ratio(ratio * keys.width() < inner ? std::nextafter(ratio, HUGE_VAL) : ratio);
}

// timm's config.json has no sizes.
absl::Status MeasureTimmVit(const std::map<std::string, Shape>& shapes, config::Model& keys) {
  ASSIGN_OR_RETURN(const Shape patches, ShapeIn(shapes, "patch_embed.proj.weight", 4));
  ASSIGN_OR_RETURN(const Shape positions, ShapeIn(shapes, "pos_embed", 3));
  ASSIGN_OR_RETURN(const Shape inner, ShapeIn(shapes, "blocks.0.mlp.fc1.weight", 2));
  const auto side = static_cast<int64_t>(std::sqrt(positions[1]));
  const std::pair<const char*, int64_t> sizes[] = {
      {"layers", CountNumbered(shapes, "blocks.", ".norm1.weight")},
      {"width", patches[0]},
      {"channels", patches[1]},
      {"patch", patches[2]},
      {"image_size", side * patches[2]}};
  for (const auto& [key, size] : sizes) RETURN_IF_ERROR(Follow(key, size, key, keys));
  SetMlpWidth(static_cast<double>(inner[0]), *keys.mutable_vit());
  return absl::OkStatus();
}

class VitFamily final : public Family {
 public:
  Traits traits() const override {
    const config::Vit& keys = model().vit();
    return {.sample = {keys.channels(), keys.image_size(), keys.image_size()},
            .head = "head",
            .transformers_head = "classifier",
            .recorded_keys = {"heads", "norm_eps"}};
  }

  Outputs Forward(const Scope& scope, const std::map<std::string, Value>& inputs,
                  const std::set<std::string>& /*logits*/) const override {
    return {
        {kOutput, models::Vit(scope, inputs.at(kInput), config::Bind<models::VitOptions>(model().vit()))}};
  }

  absl::Status FollowConfig(const nlohmann::json& config, config::Model& keys) const override {
    if (IsTimm(config)) return FollowTimmVit(config, keys);
    RETURN_IF_ERROR(CheckTransformers(config, kVitFields));
    RETURN_IF_ERROR(FollowField(config, "num_attention_heads", /*usual=*/12, "heads", keys));
    return FollowField(config, "layer_norm_eps", /*usual=*/1e-12, "norm_eps", keys);
  }

  bool Recognises(const nlohmann::json& config) const override {
    return Member(config, "model_type") == "vit" || std::ranges::any_of(kTimmVits, [&](const TimmVits& each) {
             return HasTimmArchitecture(config, each.names);
           });
  }

  absl::Status Complete(const Pretrained& folder, JobFile::Use use, config::Model& keys) const override {
    if (IsTimm(folder.config)) return MeasureTimmVit(folder.shapes, keys);
    RETURN_IF_ERROR(FollowFields(folder.config, kVitSizes, keys));
    constexpr int kUsualMlpWidth = 3072;
    const nlohmann::json& inner = Member(folder.config, "intermediate_size");
    SetMlpWidth(inner.is_number() ? inner.get<double>() : kUsualMlpWidth, *keys.mutable_vit());
    constexpr Fixed kRates[] = {{"hidden_dropout_prob", "0"}, {"attention_probs_dropout_prob", "0"}};
    if (keys.has_dropout() || use == JobFile::Use::kInference || CheckImplemented(folder.config, kRates).ok())
      return absl::OkStatus();
    return Invalid(
        "it has dropout, which the built-in model applies in timm's places; give its rate as model.dropout");
  }

  std::string NamingOf(const Tensors& weights) const override {
    if (!HasNameThatBegins(weights, "vit.embeddings.")) return "";
    return HasNameThatBegins(weights, "vit.layers.") ? kInMemory : kTransformersNaming;
  }
  absl::StatusOr<Tensors> FromFile(Tensors weights, const std::string& naming) const override {
    return naming.empty() ? weights : ToOurNames(weights, VitNames(naming));
  }
  Tensors ToFile(Tensors weights, const std::string& naming) const override {
    return naming.empty() ? weights : ToTheirNames(weights, VitNames(naming));
  }
};

const bool kVitIsKnown = Family::Register<VitFamily>("vit");

}  // namespace
}  // namespace sluice
