// `model.bert`, with the names, layouts and first weights of transformers' BertForSequenceClassification.
#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "core/base/status.h"
#include "job/config/binding.h"
#include "job/models/transformers.h"
#include "job/nn/layers.h"
#include "job/nn/transformer.h"
#include "job/ops.h"
#include "job/setup/model/architecture.h"
#include "job/setup/model/family.h"
#include "job/setup/model/json_member.h"
#include "job/setup/model/pretrained.h"
#include "job/setup/model/renaming.h"

// A sum is in the scope of its first operand, so residuals are written `branch + x`.
namespace sluice::bert {
namespace {

using Json = nlohmann::json;
using Options = models::BertOptions;

constexpr char kTokenType[] = "token_type";

Initializer FirstWeights() { return Initializer::Normal(0, 0.02); }

absl::Status Check(const Options& keys, Value tokens, Value mask) {
  if (std::min({keys.layers, keys.heads, keys.width, keys.mlp_width, keys.classes}) < 1)
    return Invalid("BERT's layers, heads, widths and classes must be at least 1");
  if (keys.width % keys.heads != 0)
    return Invalid("BERT has width ", keys.width, " and ", keys.heads,
                   " heads, but the heads must divide the width");
  if (tokens.shape().size() != 2 || mask.shape() != tokens.shape())
    return Invalid("BERT's tokens are ", ToString(tokens.shape()), " and its mask ", ToString(mask.shape()),
                   ", but both must be [N,T]");
  if (tokens.dim(1) > keys.context)
    return Invalid("BERT has sequences of ", tokens.dim(1), " tokens, but its `context` is ", keys.context);
  if (keys.normalize && keys.pooling == Options::Pooling::kClassifier)
    return Invalid("BERT's `normalize` is for embeddings, so it needs another `pooling`");
  return absl::OkStatus();
}

Value Dense(const Scope& scope, Value x, int64_t features) {
  const Value y = nn::Linear(scope, x, features, {.bias = false, .weight_initializer = FirstWeights()});
  return y + scope.Parameter("bias", {features}, Initializer::Constant(0));
}

Value Embed(const Scope& scope, Value tokens, std::optional<Value> types, const Options& keys) {
  const auto first_rows = [&](const char* name, int64_t rows, int64_t count) {
    return Slice((scope / name).Parameter("weight", {rows, keys.width}, FirstWeights()), 0, 0, count);
  };
  Value x = nn::Embedding(scope / "word_embeddings", tokens, keys.vocab, keys.width,
                          {FirstWeights(), keys.pad_token});
  x = x + (types ? nn::Embedding(scope / "token_type_embeddings", *types, keys.token_types, keys.width,
                                 {FirstWeights()})
                 : first_rows("token_type_embeddings", keys.token_types, 1));
  x = x + first_rows("position_embeddings", keys.context, tokens.dim(1));
  return nn::Dropout(scope / "dropout", nn::LayerNorm(scope / "LayerNorm", x, {.eps = keys.norm_eps}),
                     keys.dropout);
}

Value AddAndNorm(const Scope& scope, Value branch, Value x, const Options& keys) {
  const Value y = nn::Dropout(scope / "dropout", Dense(scope / "dense", branch, keys.width), keys.dropout);
  return nn::LayerNorm(scope / "LayerNorm", y + x, {.eps = keys.norm_eps});
}

// Padding attends to padding alone, and nothing reads what it gets.
Value Layer(const Scope& scope, Value x, Value real, const Options& keys) {
  const Scope self = scope / "attention" / "self";
  const auto heads_of = [&](const char* name) {
    return Transpose(
        Reshape(Dense(self / name, x, keys.width), {x.dim(0), x.dim(1), keys.heads, keys.width / keys.heads}),
        {0, 2, 1, 3});
  };
  const Value q = heads_of("query");
  const Value k = heads_of("key");
  const Value v = heads_of("value");
  const Value mixed = nn::Attention(
      self, q, k, v, {.dropout = keys.attention_dropout, .query_segments = real, .key_segments = real});
  x = AddAndNorm(scope / "attention" / "output", Reshape(Transpose(mixed, {0, 2, 1, 3}), x.shape()), x, keys);
  return AddAndNorm(scope / "output", nn::Gelu(Dense(scope / "intermediate" / "dense", x, keys.mlp_width)), x,
                    keys);
}

Value Pool(const Scope& scope, Value x, Value real, const Options& keys) {
  if (keys.pooling == Options::Pooling::kMean) {
    const Value shares = Reshape(Cast(real, DType::kF32), {x.dim(0), x.dim(1), 1});
    return Sum(x * shares, {1}) / Maximum(Sum(shares, {1}), 1);
  }
  const Value first = Reshape(Slice(x, 1, 0, 1), {x.dim(0), keys.width});
  if (keys.pooling == Options::Pooling::kFirst) return first;
  const Value pooled = Tanh(Dense(scope / "bert" / "pooler" / "dense", first, keys.width));
  return Dense(scope / "classifier",
               nn::Dropout(scope / "dropout", pooled, keys.head_dropout.value_or(keys.dropout)),
               keys.classes);
}

// ---- config.json

constexpr Fixed kFields[] = {{"model_type", R"("bert")"},
                             {"hidden_act", R"("gelu" "gelu_python")"},
                             {"is_decoder", "false"},
                             {"add_cross_attention", "false"},
                             {"position_embedding_type", R"("absolute")"}};
constexpr Followed kFollowed[] = {
    {"layers", "num_hidden_layers"},    {"heads", "num_attention_heads"},       {"width", "hidden_size"},
    {"mlp_width", "intermediate_size"}, {"context", "max_position_embeddings"}, {"vocab", "vocab_size"},
    {"token_types", "type_vocab_size"}, {"norm_eps", "layer_norm_eps"}};
constexpr Followed kRates[] = {{"dropout", "hidden_dropout_prob"},
                               {"attention_dropout", "attention_probs_dropout_prob"},
                               {"head_dropout", "classifier_dropout"}};

// transformers has no fields for these, so a run keeps them under one of its own.
constexpr char kOwnField[] = "sluice";
constexpr Followed kEmbedding[] = {{"pooling", "pooling"}, {"normalize", "normalize"}};

// As sentence-transformers would pool.
absl::Status FollowModules(const std::filesystem::path& folder, config::Bert& keys) {
  keys.set_pooling(config::Bert::MEAN);
  ASSIGN_OR_RETURN(const Json modules, ReadJson(folder / "modules.json"));
  for (const Json& module : modules) {
    const std::string type = TextOf(Member(module, "type"));
    if (type.ends_with(".Normalize\"")) {
      keys.set_normalize(true);
    } else if (type.ends_with(".Pooling\"") && Member(module, "path").is_string()) {
      ASSIGN_OR_RETURN(const Json modes,
                       ReadJson(folder / module["path"].get<std::string>() / "config.json"));
      std::string asked =
          Member(modes, "pooling_mode").is_string() ? modes["pooling_mode"].get<std::string>() : "";
      for (const auto& [name, value] : modes.items())
        asked += name.starts_with("pooling_mode_") && value == true ? name : "";
      if (asked == "cls" || asked == "pooling_mode_cls_token") {
        keys.set_pooling(config::Bert::FIRST);
      } else if (asked != "mean" && asked != "pooling_mode_mean_tokens") {
        return Invalid("its folder pools by \"", asked,
                       "\", but the built-in model takes the mean or the first token");
      }
    } else if (!type.ends_with(".Transformer\"")) {
      return Invalid("modules.json has the module ", type, ", which the built-in model lacks");
    }
  }
  return absl::OkStatus();
}

class BertFamily final : public Family {
 public:
  Traits traits() const override {
    Traits traits{.inputs = {{kInput, DType::kI64}, {kMask, DType::kI64}},
                  .optional_inputs = {{kTokenType, DType::kI64}},
                  .sample = {model().bert().context()},
                  .head_may_be_absent = true,
                  .recorded_keys = KeysOf(kFollowed),
                  .lora_targets = {"query", "value"}};
    if (classifies()) {
      traits.head = traits.transformers_head = "classifier";
    } else {
      traits.outputs = {{.name = kOutput}};
    }
    return traits;
  }

  Outputs Forward(const Scope& scope, const std::map<std::string, Value>& inputs,
                  const std::set<std::string>& /*logits*/) const override {
    const auto types = inputs.contains(kTokenType) ? std::optional(inputs.at(kTokenType)) : std::nullopt;
    return {{kOutput, models::Bert(scope, inputs.at(kInput), inputs.at(kMask),
                                   config::Bind<Options>(model().bert()), types)}};
  }

  bool Recognises(const Json& config) const override { return Member(config, "model_type") == "bert"; }

  absl::Status FollowConfig(const Json& config, config::Model& keys) const override {
    RETURN_IF_ERROR(CheckTransformers(config, kFields));
    RETURN_IF_ERROR(FollowFields(config, kFollowed, keys));
    for (const Followed& rate : kRates)
      RETURN_IF_ERROR(FollowUnlessGiven(
          config, rate, rate.key == std::string_view("head_dropout") ? Json() : Json(0.1), keys));
    return FollowField(config, "pad_token_id", /*usual=*/0, "pad_token", keys);
  }

  absl::Status Complete(const Pretrained& folder, JobFile::Use use, config::Model& keys) const override {
    const Json& architectures = Member(folder.config, "architectures");
    const bool has_head = folder.shapes.contains("classifier.weight");
    if (has_head && architectures.is_array() && std::ranges::count(architectures, Json(kClassifier)) == 0)
      return Invalid("its classifier is not that of ", kClassifier, "; export the model to ONNX instead");
    if (use == JobFile::Use::kTraining || has_head) return absl::OkStatus();
    const Json& own = Member(folder.config, kOwnField);
    return own.is_object() ? FollowFields(own, kEmbedding, keys)
                           : FollowModules(folder.folder, *keys.mutable_bert());
  }

  void WriteConfig(Json& config) const override {
    config["model_type"] = "bert";
    config["architectures"] = {classifies() ? kClassifier : "BertModel"};
    config.emplace("pad_token_id",
                   model().bert().has_pad_token() ? Json(model().bert().pad_token()) : Json());
    WriteFields(model(), kFollowed, config);
    WriteFields(model(), kRates, config);
    config.erase(kOwnField);
    if (!classifies()) WriteFields(model(), kEmbedding, config[kOwnField]);
  }

  // BertModel has no prefix, and old files have TensorFlow's names and the heads of pretraining.
  absl::StatusOr<Tensors> FromFile(Tensors weights, const std::string& /*naming*/) const override {
    Tensors own;
    for (const auto& [stored_name, tensor] : weights) {
      std::string name = absl::StrReplaceAll(Unwrapped(stored_name), {{"LayerNorm.gamma", "LayerNorm.weight"},
                                                                      {"LayerNorm.beta", "LayerNorm.bias"}});
      if (name.starts_with("cls.") || name.ends_with("embeddings.position_ids")) continue;
      if (!name.starts_with("bert.") && !name.starts_with("classifier.")) name.insert(0, "bert.");
      if (classifies() || (!name.starts_with("bert.pooler.") && !name.starts_with("classifier.")))
        own.emplace(name, tensor);
    }
    return own;
  }

 private:
  static constexpr char kClassifier[] = "BertForSequenceClassification";

  bool classifies() const { return model().bert().pooling() == config::Bert::CLASSIFIER; }
};

const bool kIsKnown = Family::Register<BertFamily>("bert");

}  // namespace
}  // namespace sluice::bert

sluice::Value sluice::models::Bert(const Scope& scope, Value tokens, Value mask, const BertOptions& options,
                                   std::optional<Value> types) {
  if (const absl::Status status = bert::Check(options, tokens, mask); !status.ok()) {
    scope.Fail(status.message());
    return {};
  }
  const Value real = Cast(Equal(Equal(mask, 0), 0), DType::kI64);
  Value x = bert::Embed(scope / "bert" / "embeddings", tokens, types, options);
  for (int layer = 0; layer < options.layers; ++layer)
    x = bert::Layer(scope / "bert" / "encoder" / "layer" / layer, x, real, options);
  x = bert::Pool(scope, x, real, options);
  return options.normalize ? x / Maximum(Sqrt(Sum(x * x, {1}, true)), 1e-12) : x;
}
