// `model.llama`, with the names, layouts and first weights of transformers' LlamaForCausalLM. Mistral, Qwen2,
// Qwen3, Mixtral and Qwen3-MoE are its options.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/backend/host_tensor.h"
#include "core/base/status.h"
#include "core/ops/ops.h"
#include "job/config/binding.h"
#include "job/models/transformers.h"
#include "job/nn/figures.h"
#include "job/nn/layers.h"
#include "job/nn/swiglu.h"
#include "job/nn/transformer.h"
#include "job/ops.h"
#include "job/record/recorder.h"
#include "job/setup/model/architecture.h"
#include "job/setup/model/decoder.h"
#include "job/setup/model/expert_weights.h"
#include "job/setup/model/json_member.h"
#include "job/setup/model/pretrained.h"

// A sum is in the scope of its first operand, so residuals are written `branch + x`.
namespace sluice::llama {
namespace {

using Json = nlohmann::json;

constexpr char kTable[] = "model.embed_tokens.weight";
constexpr char kHead[] = "lm_head.weight";

Initializer FirstWeights() { return Initializer::Normal(0, 0.02); }

int64_t KeyHeads(const models::LlamaOptions& keys) { return keys.kv_heads.value_or(keys.heads); }

int64_t HeadSize(const models::LlamaOptions& keys) {
  return keys.head_size.value_or(keys.width / keys.heads);
}

absl::Status Check(const models::LlamaOptions& keys, Value tokens) {
  if (std::min({keys.layers, keys.heads, KeyHeads(keys), keys.width, keys.mlp_width, keys.vocab}) < 1 ||
      !(keys.rope_theta > 0))
    return Invalid("Llama's layers, heads, widths and vocab must be at least 1, and its rope_theta above 0");
  if (keys.head_size && (*keys.head_size < 2 || *keys.head_size % 2 != 0))
    return Invalid("Llama's `head_size` is ", *keys.head_size, ", but must be even and above 0");
  if (!(keys.rope_factor > 0 && keys.rope_low_turns < keys.rope_high_turns))
    return Invalid("Llama's `rope_factor` must be above 0, and its `rope_low_turns` below `rope_high_turns`");
  if (!keys.head_size && keys.width % (2 * keys.heads) != 0) {
    return Invalid("Llama has width ", keys.width, " and ", keys.heads,
                   " heads, but each head must have an even share of the width");
  }
  if (keys.heads % KeyHeads(keys) != 0)
    return Invalid("Llama has ", keys.heads, " heads, but `kv_heads`, which must divide them, is ",
                   KeyHeads(keys));
  if (keys.pad_token && (*keys.pad_token < 0 || *keys.pad_token >= keys.vocab))
    return Invalid("Llama's `pad_token` is ", *keys.pad_token, ", but must be below `vocab`, which is ",
                   keys.vocab);
  if (keys.experts && keys.mlp_bias) return Invalid("Llama has `mlp_bias`, but its `experts` can have none");
  if (tokens.shape().size() != 2)
    return Invalid("Llama's input is ", ToString(tokens.shape()), ", but must be token ids [N,T]");
  return absl::OkStatus();
}

// In radians for each token.
double Frequency(int64_t pair, const models::LlamaOptions& keys) {
  const double plain =
      std::pow(keys.rope_theta, -2 * static_cast<double>(pair) / static_cast<double>(HeadSize(keys)));
  const double turns = static_cast<double>(keys.rope_context.value_or(0)) * plain / (2 * std::numbers::pi);
  const double kept =
      std::clamp((turns - keys.rope_low_turns) / (keys.rope_high_turns - keys.rope_low_turns), 0.0, 1.0);
  return plain * (kept + (1 - kept) / keys.rope_factor);
}

// Turns each pair of a head's halves by an angle that grows with the position.
class Rotary {
 public:
  // The positions are [N,T], or [T] for all rows.
  Rotary(const Scope& scope, Value positions, const models::LlamaOptions& keys) {
    const int64_t half = HeadSize(keys) / 2;
    std::vector<double> frequencies(half);
    for (int64_t pair = 0; pair < half; ++pair) frequencies[pair] = Frequency(pair, keys);
    Shape shape = positions.shape();
    shape.insert(shape.end(), {1, 1});
    const Value angles =
        scope.Constant(Tensor::Of({half}, frequencies)) * Reshape(Cast(positions, DType::kF32), shape);
    cosines_ = Cos(angles);
    sines_ = Sin(angles);
  }

  // Of [N,T,heads,size].
  Value operator()(Value x) const {
    Recorder& recorder = Recorder::Current();
    return recorder.Wrap(
        recorder.graph().Add(ops::kRotate, {recorder.Id(x), recorder.Id(cosines_), recorder.Id(sines_)}));
  }

 private:
  Value cosines_;
  Value sines_;
};

Value Project(const Scope& scope, Value x, int64_t features, bool bias = false) {
  const Value y = nn::Linear(scope, x, features, {.bias = false, .weight_initializer = FirstWeights()});
  return bias ? y + scope.Parameter("bias", {features}, Initializer::Constant(0)) : y;
}

Value Norm(const Scope& scope, Value x, const models::LlamaOptions& keys) {
  return nn::RmsNorm(scope, x, {.eps = keys.norm_eps});
}

Value SelfAttention(const Scope& scope, Value x, const Rotary& rotary, const nn::Sequences& sequences,
                    std::optional<int64_t> window, const models::LlamaOptions& keys) {
  const auto heads_of = [&](const std::string& kind, int64_t heads) {
    const Value joined = Project(scope / (kind + "_proj"), x, heads * HeadSize(keys), keys.qkv_bias);
    Value each = Reshape(joined, {x.dim(0), x.dim(1), heads, HeadSize(keys)});
    if (kind != "v") each = rotary(keys.qk_norm ? Norm(scope / (kind + "_norm"), each, keys) : each);
    return Transpose(each, {0, 2, 1, 3});
  };
  const Value q = heads_of("q", keys.heads);
  const Value k = heads_of("k", KeyHeads(keys));
  const Value v = heads_of("v", KeyHeads(keys));
  const Value mixed = sequences.Attention(scope, q, k, v, {.dropout = keys.dropout, .window = window});
  const Value joined =
      Reshape(Transpose(mixed, {0, 2, 1, 3}), {x.dim(0), x.dim(1), keys.heads * HeadSize(keys)});
  return Project(scope / "o_proj", joined, keys.width, keys.output_bias);
}

Value GatedMlp(const Scope& scope, Value x, const models::LlamaOptions& keys,
               std::vector<nn::Routing>* routings) {
  if (keys.experts) {
    const nn::Mixture mixture = nn::Experts(
        scope, x, keys.mlp_width, {*keys.experts, keys.chosen_experts, keys.normalize_gates, FirstWeights()});
    if (routings != nullptr) routings->push_back(mixture.routing);
    return mixture.output;
  }
  const Value gate = Project(scope / "gate_proj", x, keys.mlp_width, keys.mlp_bias);
  const Value up = Project(scope / "up_proj", x, keys.mlp_width, keys.mlp_bias);
  return Project(scope / "down_proj", nn::Swiglu(gate, up), keys.width, keys.mlp_bias);
}

Value Logits(const Scope& scope, Value tokens, const models::LlamaOptions& keys,
             const nn::Sequences& sequences, std::vector<nn::Routing>* routings = nullptr) {
  if (const absl::Status status = Check(keys, tokens); !status.ok()) {
    scope.Fail(status.message());
    return {};
  }
  const Scope body = scope / "model";
  Value x =
      nn::Embedding(body / "embed_tokens", tokens, keys.vocab, keys.width, {FirstWeights(), keys.pad_token});
  const Rotary rotary(body / "rotary_emb", sequences.positions().value_or(Arange(tokens.dim(1))), keys);
  for (int layer = 0; layer < keys.layers; ++layer) {
    const Scope block = body / "layers" / layer;
    const std::optional<int64_t> window = layer < keys.full_layers ? std::nullopt : keys.window;
    x = SelfAttention(block / "self_attn", Norm(block / "input_layernorm", x, keys), rotary, sequences,
                      window, keys) +
        x;
    x = GatedMlp(block / "mlp", Norm(block / "post_attention_layernorm", x, keys), keys, routings) + x;
  }
  x = Norm(body / "norm", sequences.Wanted(x), keys);
  if (!keys.tied) return Project(scope / "lm_head", x, keys.vocab);
  return MatMul(x, Transpose(scope.Parameter(kTable, {keys.vocab, keys.width}, FirstWeights()), {1, 0}));
}

// ---- config.json

constexpr Fixed kFields[] = {{"model_type", R"("llama" "mistral" "qwen2" "qwen3" "mixtral" "qwen3_moe")"},
                             {"router_jitter_noise", "0"},
                             {"decoder_sparse_step", "1"},
                             {"mlp_only_layers", "[]"},
                             {"hidden_act", R"("silu" "swish")"},
                             {"is_causal", "true"},
                             {"partial_rotary_factor", "1"}};
constexpr Fixed kRopeFields[] = {{"rope_type", R"("default" "linear" "llama3")"},
                                 {"type", R"("default" "linear" "llama3")"},
                                 {"partial_rotary_factor", "1"}};

constexpr Followed kFollowed[] = {{"layers", "num_hidden_layers"},     {"heads", "num_attention_heads"},
                                  {"kv_heads", "num_key_value_heads"}, {"width", "hidden_size"},
                                  {"mlp_width", "intermediate_size"},  {"vocab", "vocab_size"},
                                  {"rope_theta", "rope_theta"},        {"norm_eps", "rms_norm_eps"},
                                  {"tied", "tie_word_embeddings"},     {"pad_token", "pad_token_id"},
                                  {"head_size", "head_dim"},           {"mlp_bias", "mlp_bias"},
                                  {"output_bias", "attention_bias"},   {"window", "sliding_window"},
                                  {"full_layers", "max_window_layers"}};
// Of the section rope_scaling.
constexpr Followed kRopeFollowed[] = {{"rope_factor", "factor"},
                                      {"rope_context", "original_max_position_embeddings"},
                                      {"rope_low_turns", "low_freq_factor"},
                                      {"rope_high_turns", "high_freq_factor"}};
constexpr Followed kExpertsFollowed[] = {{"experts", "num_local_experts"},
                                         {"chosen_experts", "num_experts_per_tok"},
                                         {"normalize_gates", "norm_topk_prob"}};
constexpr Followed kBalanceWeight{"balance", "router_aux_loss_coef"};
constexpr Followed kLoose[] = {{"context", "max_position_embeddings"}, {"dropout", "attention_dropout"}};

// A type's defaults, where they are not Llama's, and the fields that it does not read.
struct Variant {
  const char* type;
  const char* architecture;
  const char* usual;
  const char* fixed;
};
constexpr Variant kVariants[] = {
    {"llama", "LlamaForCausalLM", "{}", R"({"sliding_window": null, "max_window_layers": 0})"},
    {"mistral", "MistralForCausalLM",
     R"({"num_key_value_heads": 8, "intermediate_size": 14336, "sliding_window": 4096})",
     R"({"attention_bias": false, "mlp_bias": false, "max_window_layers": 0})"},
    {"qwen2", "Qwen2ForCausalLM",
     R"({"num_key_value_heads": 32, "intermediate_size": 22016, "vocab_size": 151936, "sliding_window": 4096, "max_window_layers": 28})",
     R"({"attention_bias": false, "mlp_bias": false})"},
    {"qwen3", "Qwen3ForCausalLM",
     R"({"num_key_value_heads": 32, "intermediate_size": 22016, "vocab_size": 151936, "sliding_window": 4096, "max_window_layers": 28, "head_dim": 128})",
     R"({"mlp_bias": false})"},
    {"mixtral", "MixtralForCausalLM",
     R"({"num_key_value_heads": 8, "intermediate_size": 14336, "rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_local_experts": 8})",
     R"({"attention_bias": false, "mlp_bias": false, "max_window_layers": 0, "norm_topk_prob": true})"},
    {"qwen3_moe", "Qwen3MoeForCausalLM",
     R"({"num_hidden_layers": 24, "hidden_size": 2048, "num_key_value_heads": 4, "moe_intermediate_size": 768, "vocab_size": 151936, "sliding_window": 4096, "num_local_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": false})",
     R"({"mlp_bias": false, "max_window_layers": 0})"}};

const Variant* VariantOf(const Json& config) {
  const Variant* found = std::ranges::find_if(
      kVariants, [&](const Variant& each) { return Member(config, "model_type") == each.type; });
  return found == std::end(kVariants) ? nullptr : found;
}

// Qwen's window is off unless it is asked for, and transformers 5 may list each layer's kind.
absl::Status SettleWindow(bool qwen, Json& fields) {
  const Json& kinds = Member(fields, "layer_types");
  if (kinds.is_array()) {
    const auto first = std::ranges::find_if(kinds, [](const Json& kind) { return kind != "full_attention"; });
    if (!std::all_of(first, kinds.end(), [](const Json& kind) { return kind == "sliding_attention"; }))
      return Invalid("layer_types must be full_attention and then sliding_attention, for the built-in model");
    fields["max_window_layers"] = first - kinds.begin();
  }
  if (qwen && Member(fields, "use_sliding_window") != true)
    fields.update({{"sliding_window", nullptr}, {"max_window_layers", 0}});
  return absl::OkStatus();
}

absl::Status FollowRope(const Json& config, Json& fields, config::Model& keys) {
  Json scaling{{"model_type", "llama"}};
  // transformers 5 has all of RoPE in the second.
  for (const std::string_view section : {"rope_scaling", "rope_parameters"}) {
    const Json& rope = Member(config, section);
    RETURN_IF_ERROR(Annotate(section, CheckImplemented(rope, kRopeFields)));
    if (rope.contains("rope_theta")) fields["rope_theta"] = rope["rope_theta"];
    const Json& type = Member(rope, rope.contains("rope_type") ? "rope_type" : "type");
    for (const auto& [key, field] : std::span(kRopeFollowed)
                                        .first(type == "llama3"   ? 4
                                               : type == "linear" ? 1
                                                                  : 0)) {
      if (Member(rope, field).is_null())
        return Invalid(section, " of the type ", type.dump(), " needs ", field);
      scaling[field] = rope[field];
    }
  }
  return FollowFields(scaling, kRopeFollowed, keys);
}

// transformers adds the balancing loss only if it is to give the routers' logits.
absl::Status FollowExperts(std::string_view type, Json& fields, config::Model& keys) {
  if (type != "mixtral" && type != "qwen3_moe") {
    if (!keys.llama().has_experts()) return absl::OkStatus();
    return Invalid("it has no experts, but model.llama.experts is set; leave that key out");
  }
  if (type == "qwen3_moe") fields["intermediate_size"] = Json(fields["moe_intermediate_size"]);
  if (fields.contains("num_experts")) fields["num_local_experts"] = Json(fields["num_experts"]);
  if (Member(fields, "output_router_logits") == true)
    RETURN_IF_ERROR(FollowUnlessGiven(fields, kBalanceWeight, /*usual=*/0.001, keys));
  return FollowFields(fields, kExpertsFollowed, keys);
}

class LlamaFamily final : public Decoder {
 public:
  Traits traits() const override {
    Traits traits = CommonTraits();
    traits.recorded_keys = KeysOf(kFollowed);
    std::ranges::move(KeysOf(kRopeFollowed), std::back_inserter(traits.recorded_keys));
    traits.recorded_keys.insert(traits.recorded_keys.end(), {"qkv_bias", "qk_norm"});
    if (model().llama().has_experts())
      std::ranges::move(KeysOf(kExpertsFollowed), std::back_inserter(traits.recorded_keys));
    traits.lora_targets = {"q_proj", "v_proj"};
    return traits;
  }

  Value Logits(const Scope& scope, Value tokens, const nn::Sequences& sequences) const override {
    return llama::Logits(scope, tokens, config::Bind<models::LlamaOptions>(model().llama()), sequences);
  }
  Outputs Forward(const Scope& scope, const std::map<std::string, Value>& inputs,
                  const std::set<std::string>& logits) const override {
    const config::Llama& keys = model().llama();
    std::vector<nn::Routing> routings;
    Outputs outputs{
        {kOutput, llama::Logits(scope, inputs.at(kInput), config::Bind<models::LlamaOptions>(keys),
                                SequencesOf(inputs), &routings)}};
    // Only a loss asks for logits.
    if (routings.empty() || logits.empty()) return outputs;
    outputs[kExpertLoad] = nn::ExpertLoad(routings);
    if (keys.balance() != 0) outputs[kBalance] = nn::BalancingLoss(routings) * keys.balance();
    return outputs;
  }
  std::optional<int64_t> context() const override {
    return model().llama().has_context() ? std::optional(model().llama().context()) : std::nullopt;
  }

  bool Recognises(const Json& config) const override { return VariantOf(config) != nullptr; }

  absl::Status FollowConfig(const Json& config, config::Model& keys) const override {
    RETURN_IF_ERROR(CheckTransformers(config, kFields));
    for (const Followed& field : kLoose)
      RETURN_IF_ERROR(FollowUnlessGiven(config, field, /*usual=*/nullptr, keys));
    const Variant& variant = VariantOf(config) != nullptr ? *VariantOf(config) : kVariants[0];
    const std::string_view type = variant.type;
    Json fields = Json::parse(variant.usual);
    fields.update(config);
    fields.update(Json::parse(variant.fixed));
    if (type != "llama") RETURN_IF_ERROR(SettleWindow(type.starts_with("qwen"), fields));
    RETURN_IF_ERROR(FollowRope(config, fields, keys));
    // Some folders have -1, which PyTorch counts from the end.
    if (const Json& vocabulary = Member(fields, "vocab_size");
        Member(fields, "pad_token_id") == -1 && vocabulary.is_number_unsigned())
      fields["pad_token_id"] = vocabulary.get<uint64_t>() - 1;
    if (keys.llama().has_window() && Member(fields, "sliding_window").is_null())
      return Invalid("it has no sliding window, but model.llama.window is set; leave that key out");
    RETURN_IF_ERROR(FollowExperts(type, fields, keys));
    RETURN_IF_ERROR(FollowFields(fields, kFollowed, keys));
    RETURN_IF_ERROR(
        Follow("the bias of queries", type == "qwen2" || keys.llama().output_bias(), "qkv_bias", keys));
    return Follow("the norm of queries", type.starts_with("qwen3"), "qk_norm", keys);
  }

  // Some sets of options are none of transformers' models.
  void WriteConfig(Json& config) const override {
    const config::Llama& own = model().llama();
    for (const Variant& variant : kVariants) {
      if (!config.empty()) return;
      Json fields{{"model_type", variant.type}, {"architectures", {variant.architecture}}};
      for (const auto table : {std::span<const Followed>(kFollowed), std::span<const Followed>(kLoose)})
        WriteFields(model(), table, fields);
      fields.emplace("num_key_value_heads", own.heads());
      fields.emplace("head_dim", own.width() / own.heads());
      fields.emplace("sliding_window", nullptr);
      fields["use_sliding_window"] = own.has_window();
      if (own.has_experts()) {
        WriteFields(model(), kExpertsFollowed, fields);
        fields.update({{"moe_intermediate_size", own.mlp_width()},
                       {"output_router_logits", own.balance() != 0},
                       {kBalanceWeight.field, own.balance()}});
      }
      if (own.has_rope_context() || own.rope_factor() != 1) {
        Json& scaling =
            fields["rope_scaling"] = {{"rope_type", own.has_rope_context() ? "llama3" : "linear"}};
        WriteFields(model(), std::span(kRopeFollowed).first(own.has_rope_context() ? 4 : 1), scaling);
      }
      config::Model given = model();
      config::Llama& all = *given.mutable_llama();
      all.set_qkv_bias(own.qkv_bias());
      all.set_qk_norm(own.qk_norm());
      all.set_normalize_gates(own.normalize_gates());
      if (FollowConfig(fields, given).ok()) config = fields;
    }
  }

  absl::Status Open(const JobFile& file, JobFile::Use /*use*/, const Pretrained* weights,
                    const std::set<std::string>& /*saved*/) override {
    const config::Llama& keys = model().llama();
    const config::Llama& usual = config::Llama::default_instance();
    for (const auto& [key, given] :
         {std::pair("balance", keys.balance() != usual.balance()),
          std::pair("chosen_experts", keys.chosen_experts() != usual.chosen_experts()),
          std::pair("normalize_gates", keys.normalize_gates() != usual.normalize_gates())}) {
      if (given && !keys.has_experts())
        return file.places.Blame(
            absl::StrCat("model.llama.", key),
            Invalid("the model has no experts; set model.llama.experts, or leave this key out"));
    }
    if (weights == nullptr || (keys.has_heads() && keys.has_rope_theta() && keys.has_norm_eps()))
      return absl::OkStatus();
    return file.places.Blame("model.llama",
                             Invalid("model.weights come with no config.json, and their shapes do not show "
                                     "heads, rope_theta and norm_eps; give those keys"));
  }

  // A state_dict has a tied head under both names.
  absl::StatusOr<Tensors> FromFile(Tensors weights, const std::string& /*naming*/) const override {
    if (model().llama().has_experts()) weights = StackedExperts(weights);
    if (!model().llama().tied() || !weights.contains(kHead)) return weights;
    const Tensor head = weights.extract(kHead).mapped();
    if (!SameValues(head, weights.try_emplace(kTable, head).first->second))
      return Invalid(kHead, " differs from ", kTable, ", but the model's head is tied to that embedding");
    return weights;
  }
  Tensors ToFile(Tensors weights, const std::string& /*naming*/) const override {
    if (!model().llama().has_experts()) return weights;
    return SeparateExperts(weights, /*mixtral=*/!model().llama().qk_norm());
  }
};

const bool kIsKnown = Family::Register<LlamaFamily>("llama");

}  // namespace
}  // namespace sluice::llama

sluice::Value sluice::models::Llama(const Scope& scope, Value tokens, const LlamaOptions& options,
                                    const nn::Sequences& sequences, std::vector<nn::Routing>* routings) {
  return llama::Logits(scope, tokens, options, sequences, routings);
}
