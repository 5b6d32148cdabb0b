// `model.gpt2`, whose own names are those of transformers' GPT2LMHeadModel.
#include <algorithm>

#include "absl/strings/strip.h"
#include "core/base/status.h"
#include "job/config/binding.h"
#include "job/models/transformers.h"
#include "job/setup/model/architecture.h"
#include "job/setup/model/decoder.h"
#include "job/setup/model/json_member.h"
#include "job/setup/model/pretrained.h"

namespace sluice {
namespace {

constexpr Fixed kGpt2Fields[] = {
    {"model_type", R"("gpt2")"},
    {"activation_function",
     R"("gelu_new" "gelu_pytorch_tanh" "gelu_python_tanh" "gelu_fast" "gelu_accurate")"},
    {"add_cross_attention", "false"},
    {"is_causal", "true"},
    {"scale_attn_by_inverse_layer_idx", "false"},
    {"scale_attn_weights", "true"},
    {"tie_word_embeddings", "true"}};

// GPT2Model, which the published files hold, has neither this prefix nor this second name of the embedding.
constexpr std::string_view kGpt2Body = "transformer.";
constexpr char kGpt2Head[] = "lm_head.weight";
// Checkpoints hold these words.
constexpr char kBare[] = "bare";
constexpr char kBareWithHead[] = "bare with head";

constexpr Followed kGpt2Sizes[] = {
    {"layers", "n_layer"}, {"width", "n_embd"}, {"context", "n_positions"}, {"vocab", "vocab_size"}};
constexpr Followed kGpt2Rest[] = {{"heads", "n_head"},
                                  {"norm_eps", "layer_norm_epsilon"},
                                  {"dropout", "attn_pdrop"},
                                  {"dropout", "embd_pdrop"},
                                  {"dropout", "resid_pdrop"}};

class Gpt2Family final : public Decoder {
 public:
  Traits traits() const override {
    Traits traits = CommonTraits();
    traits.sample = {model().gpt2().context()};
    traits.recorded_keys = {"heads", "norm_eps"};
    traits.lora_targets = {"c_attn"};
    traits.inputs_first = true;
    return traits;
  }

  Value Logits(const Scope& scope, Value tokens, const nn::Sequences& sequences) const override {
    return models::Gpt2(scope, tokens, config::Bind<models::Gpt2Options>(model().gpt2()), sequences);
  }
  std::optional<int64_t> context() const override { return model().gpt2().context(); }

  bool Recognises(const nlohmann::json& config) const override {
    return Member(config, "model_type") == "gpt2";
  }

  absl::Status Complete(const Pretrained& folder, JobFile::Use /*use*/, config::Model& keys) const override {
    RETURN_IF_ERROR(FollowFields(folder.config, kGpt2Sizes, keys));
    const std::string inner = absl::StrCat(4 * int64_t{keys.gpt2().width()});
    const Fixed mlp_width[] = {{"n_inner", inner}};
    RETURN_IF_ERROR(CheckImplemented(folder.config, mlp_width));
    constexpr std::string_view kRates[] = {"attn_pdrop", "embd_pdrop", "resid_pdrop"};
    return FollowDropout(folder.config, kRates, /*usual=*/0.1, keys);
  }

  void WriteConfig(nlohmann::json& config) const override {
    if (!config.empty()) return;
    config = {{"model_type", "gpt2"}, {"architectures", {"GPT2LMHeadModel"}}};
    WriteFields(model(), kGpt2Sizes, config);
    WriteFields(model(), kGpt2Rest, config);
  }

  absl::Status FollowConfig(const nlohmann::json& config, config::Model& keys) const override {
    RETURN_IF_ERROR(CheckTransformers(config, kGpt2Fields));
    const char* heads = config.contains("num_attention_heads") ? "num_attention_heads" : "n_head";
    RETURN_IF_ERROR(FollowField(config, heads, config::Gpt2().heads(), "heads", keys));
    return FollowField(config, "layer_norm_epsilon", config::Gpt2().norm_eps(), "norm_eps", keys);
  }

  // SetWeights takes all these forms as they are.
  std::string NamingOf(const Tensors& loaded) const override {
    const auto came_with = [&](std::string_view end) {
      return std::ranges::any_of(loaded, [&](const auto& weight) { return weight.first.ends_with(end); });
    };
    if (came_with(absl::StrCat(kGpt2Body, "wpe.weight"))) return "";
    return came_with(kGpt2Head) ? kBareWithHead : kBare;
  }

  Tensors ToFile(Tensors weights, const std::string& naming) const override {
    const bool bare = !naming.empty();
    Tensors named;
    for (const auto& [name, tensor] : weights)
      named.emplace(bare ? absl::StripPrefix(name, kGpt2Body) : name, tensor);
    const auto table = weights.find(absl::StrCat(kGpt2Body, "wte.weight"));
    if (naming != kBare && table != weights.end()) named[kGpt2Head] = table->second;
    return named;
  }

  std::string OwnPattern(const std::string& pattern) const override {
    constexpr std::string_view kParts[] = {"wte", "wpe", "h", "ln_f"};
    const bool bare = std::ranges::count(kParts, pattern.substr(0, pattern.find_first_of(".*"))) > 0;
    return bare ? absl::StrCat(kGpt2Body, pattern) : pattern;
  }
};

const bool kGpt2IsKnown = Family::Register<Gpt2Family>("gpt2");

}  // namespace
}  // namespace sluice
