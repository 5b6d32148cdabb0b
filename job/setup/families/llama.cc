// `model.llama`, with the names, layouts and first weights of transformers' LlamaForCausalLM.
#include <algorithm>
#include <cmath>

#include "core/backend/host_tensor.h"
#include "core/base/status.h"
#include "job/config/binding.h"
#include "job/custom_op.h"
#include "job/models/transformers.h"
#include "job/nn/layers.h"
#include "job/nn/transformer.h"
#include "job/ops.h"
#include "job/setup/model/architecture.h"
#include "job/setup/model/family.h"
#include "job/setup/model/json_member.h"

// A sum is in the scope of its first operand, so residuals are written `branch + x`.
namespace sluice::llama {
namespace {

using Json = nlohmann::json;

constexpr char kTable[] = "model.embed_tokens.weight";
constexpr char kHead[] = "lm_head.weight";

Initializer FirstWeights() { return Initializer::Normal(0, 0.02); }

int64_t KeyHeads(const models::LlamaOptions& keys) { return keys.kv_heads.value_or(keys.heads); }

absl::Status Check(const models::LlamaOptions& keys, Value tokens) {
  if (std::min({keys.layers, keys.heads, KeyHeads(keys), keys.width, keys.mlp_width, keys.vocab}) < 1 ||
      !(keys.rope_theta > 0))
    return Invalid("Llama's layers, heads, widths and vocab must be at least 1, and its rope_theta above 0");
  if (keys.width % (2 * keys.heads) != 0) {
    return Invalid("Llama has width ", keys.width, " and ", keys.heads,
                   " heads, but each head must have an even share of the width");
  }
  if (keys.heads % KeyHeads(keys) != 0)
    return Invalid("Llama has ", keys.heads, " heads, but `kv_heads`, which must divide them, is ",
                   KeyHeads(keys));
  if (keys.pad_token && (*keys.pad_token < 0 || *keys.pad_token >= keys.vocab))
    return Invalid("Llama's `pad_token` is ", *keys.pad_token, ", but must be below `vocab`, which is ",
                   keys.vocab);
  if (tokens.shape().size() != 2)
    return Invalid("Llama's input is ", ToString(tokens.shape()), ", but must be token ids [N,T]");
  return absl::OkStatus();
}

// Turns each pair of a head's halves by an angle that grows with the position.
class Rotary {
 public:
  Rotary(const Scope& scope, int64_t length, int64_t half, double theta) : half_(half) {
    std::vector<double> cosines;
    std::vector<double> sines;
    for (int64_t i = 0; i < length * half; ++i) {
      const int64_t position = i / half;
      const double angle = static_cast<double>(position) /
                           std::pow(theta, static_cast<double>(i % half) / static_cast<double>(half));
      cosines.push_back(std::cos(angle));
      sines.push_back(std::sin(angle));
    }
    cosines_ = scope.Constant(Tensor::Of({length, half}, cosines));
    sines_ = scope.Constant(Tensor::Of({length, half}, sines));
  }

  // Of [N,heads,T,size].
  Value operator()(Value x) const {
    const Value first = Slice(x, 3, 0, half_);
    const Value second = Slice(x, 3, half_, 2 * half_);
    return Concat({first * cosines_ - second * sines_, second * cosines_ + first * sines_}, 3);
  }

 private:
  int64_t half_;
  Value cosines_;
  Value sines_;
};

Value Project(const Scope& scope, Value x, int64_t features) {
  return nn::Linear(scope, x, features, {.bias = false, .weight_initializer = FirstWeights()});
}

Value Norm(const Scope& scope, Value x, const models::LlamaOptions& keys) {
  return nn::RmsNorm(scope, x, {.eps = keys.norm_eps});
}

Value SelfAttention(const Scope& scope, Value x, const Rotary& rotary, const models::LlamaOptions& keys) {
  const int64_t batch = x.dim(0);
  const int64_t length = x.dim(1);
  const int64_t size = keys.width / keys.heads;
  const int64_t groups = KeyHeads(keys);
  const auto heads_of = [&](const char* name, int64_t heads) {
    return Transpose(Reshape(Project(scope / name, x, heads * size), {batch, length, heads, size}),
                     {0, 2, 1, 3});
  };
  const auto for_each_query = [&](Value shared) {
    if (groups == keys.heads) return shared;
    const Value repeated = BroadcastTo(Reshape(shared, {batch, groups, 1, length, size}),
                                       {batch, groups, keys.heads / groups, length, size});
    return Reshape(repeated, {batch, keys.heads, length, size});
  };
  const Value q = rotary(heads_of("q_proj", keys.heads));
  const Value k = for_each_query(rotary(heads_of("k_proj", groups)));
  const Value v = for_each_query(heads_of("v_proj", groups));
  const Value mixed = Transpose(nn::Attention(scope, q, k, v, {.causal = true}), {0, 2, 1, 3});
  return Project(scope / "o_proj", Reshape(mixed, {batch, length, keys.width}), keys.width);
}

Value GatedMlp(const Scope& scope, Value x, const models::LlamaOptions& keys) {
  const CustomOp gated{.name = "swiglu",
                       .forward = [](const std::vector<Value>& in) { return Silu(in[0]) * in[1]; }};
  const Value gate = Project(scope / "gate_proj", x, keys.mlp_width);
  const Value up = Project(scope / "up_proj", x, keys.mlp_width);
  return Project(scope / "down_proj", gated({gate, up}), keys.width);
}

Value Embed(const Scope& scope, Value tokens, const models::LlamaOptions& keys) {
  const Value rows =
      nn::Embedding(scope, tokens, keys.vocab, keys.width, {.weight_initializer = FirstWeights()});
  if (!keys.pad_token) return rows;
  const CustomOp padded{.name = "padding",
                        .forward = [](const std::vector<Value>& in) { return in[0] * 1; },
                        .gradient = [](const std::vector<Value>& in, Value /*y*/,
                                       Value dy) { return Gradients{Where(in[1], 0, dy), std::nullopt}; }};
  return padded({rows, Reshape(Equal(tokens, static_cast<double>(*keys.pad_token)),
                               {tokens.dim(0), tokens.dim(1), 1})});
}

Value Logits(const Scope& scope, Value tokens, const models::LlamaOptions& keys) {
  if (const absl::Status status = Check(keys, tokens); !status.ok()) {
    scope.Fail(status.message());
    return {};
  }
  const Scope body = scope / "model";
  const Rotary rotary(body / "rotary_emb", tokens.dim(1), keys.width / keys.heads / 2, keys.rope_theta);
  Value x = Embed(body / "embed_tokens", tokens, keys);
  for (int layer = 0; layer < keys.layers; ++layer) {
    const Scope block = body / "layers" / layer;
    x = SelfAttention(block / "self_attn", Norm(block / "input_layernorm", x, keys), rotary, keys) + x;
    x = GatedMlp(block / "mlp", Norm(block / "post_attention_layernorm", x, keys), keys) + x;
  }
  x = Norm(body / "norm", x, keys);
  if (!keys.tied) return Project(scope / "lm_head", x, keys.vocab);
  return MatMul(x, Transpose(scope.Parameter(kTable, {keys.vocab, keys.width}, FirstWeights()), {1, 0}));
}

constexpr Fixed kFields[] = {{"model_type", R"("llama")"},  {"attention_bias", "false"},
                             {"attention_dropout", "0"},    {"hidden_act", R"("silu" "swish")"},
                             {"is_causal", "true"},         {"mlp_bias", "false"},
                             {"partial_rotary_factor", "1"}};
constexpr Fixed kRopeFields[] = {
    {"rope_type", R"("default")"}, {"type", R"("default")"}, {"partial_rotary_factor", "1"}};

// Our keys, and config.json's fields for them.
constexpr std::pair<const char*, const char*> kFollowed[] = {
    {"layers", "num_hidden_layers"}, {"heads", "num_attention_heads"},   {"kv_heads", "num_key_value_heads"},
    {"width", "hidden_size"},        {"mlp_width", "intermediate_size"}, {"vocab", "vocab_size"},
    {"rope_theta", "rope_theta"},    {"norm_eps", "rms_norm_eps"},       {"tied", "tie_word_embeddings"},
    {"pad_token", "pad_token_id"}};

class LlamaFamily final : public Family {
 public:
  Traits traits() const override {
    Traits traits{.inputs = {{kInput, DType::kI64}}, .sample = {-1}, .language = true};
    for (const auto& [key, field] : kFollowed) traits.recorded_keys.emplace_back(key);
    return traits;
  }

  Outputs Forward(const Scope& scope, const std::map<std::string, Value>& inputs,
                  const std::set<std::string>& /*logits*/) const override {
    return {{kOutput, Logits(scope, inputs.at(kInput), config::Bind<models::LlamaOptions>(model().llama()))}};
  }

  absl::Status FollowConfig(const Json& config, config::Model& keys) const override {
    RETURN_IF_ERROR(CheckTransformers(config, kFields));
    // transformers 5 has all of RoPE in the second.
    const Json* theta = &Member(config, "rope_theta");
    for (const std::string_view section : {"rope_scaling", "rope_parameters"}) {
      const Json& rope = Member(config, section);
      RETURN_IF_ERROR(Annotate(section, CheckImplemented(rope, kRopeFields)));
      if (rope.contains("rope_theta")) theta = &rope["rope_theta"];
    }
    // Some folders have -1, which PyTorch counts from the end.
    const Json& vocabulary = Member(config, "vocab_size");
    const Json last = vocabulary.is_number_unsigned() ? Json(vocabulary.get<uint64_t>() - 1) : Json(-1);
    const Json& pad = Member(config, "pad_token_id");
    const std::map<std::string_view, const Json*> resolved{{"rope_theta", theta},
                                                           {"pad_token", pad == -1 ? &last : &pad}};
    for (const auto& [key, field] : kFollowed)
      RETURN_IF_ERROR(
          Follow(field, resolved.contains(key) ? *resolved.at(key) : Member(config, field), key, keys));
    if (!config.contains("model_type")) return absl::OkStatus();
    // A field that is missing has transformers' default, which is ours.
    config::Llama& own = *keys.mutable_llama();
    own.set_heads(own.heads());
    own.set_rope_theta(own.rope_theta());
    own.set_norm_eps(own.norm_eps());
    const std::string size = absl::StrCat(own.width() / own.heads());
    const Fixed head_size[] = {{"head_dim", size}};
    return CheckImplemented(config, head_size);
  }

  absl::Status Open(const JobFile& file, JobFile::Use /*use*/, const Pretrained* weights,
                    const std::set<std::string>& /*saved*/) override {
    const config::Llama& keys = model().llama();
    if (weights == nullptr || (keys.has_heads() && keys.has_rope_theta() && keys.has_norm_eps()))
      return absl::OkStatus();
    return file.places.Blame("model.llama",
                             Invalid("model.weights come with no config.json, and their shapes do not show "
                                     "heads, rope_theta and norm_eps; give those keys"));
  }

  // A state_dict has a tied head under both names.
  absl::StatusOr<Tensors> FromFile(Tensors weights, const std::string& /*naming*/) const override {
    if (!model().llama().tied() || !weights.contains(kHead)) return weights;
    const Tensor head = weights.extract(kHead).mapped();
    if (!SameValues(head, weights.try_emplace(kTable, head).first->second))
      return Invalid(kHead, " differs from ", kTable, ", but the model's head is tied to that embedding");
    return weights;
  }
};

const bool kIsKnown = Family::Register<LlamaFamily>("llama");

}  // namespace
}  // namespace sluice::llama

sluice::Value sluice::models::Llama(const Scope& scope, Value tokens, const LlamaOptions& options) {
  return llama::Logits(scope, tokens, options);
}
