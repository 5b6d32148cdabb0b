// The built-in transformers.
#pragma once

#include <cstdint>
#include <optional>

#include "job/nn/experts.h"
#include "job/nn/sequences.h"
#include "job/scope.h"

namespace sluice::models {

// The defaults are those of GPT-2 124M.
struct Gpt2Options {
  int64_t layers = 12;
  int64_t heads = 12;
  int64_t width = 768;
  int64_t context = 1024;  // The longest sequence.
  int64_t vocab = 50257;
  // Of the embeddings, of the attention weights, and of what each block adds.
  double dropout = 0;
  double norm_eps = 1e-5;
};
// Logits [N,T,vocab] for the token that follows each of the integer `tokens` [N,T]. Names, layouts and
// initialisation are those of Hugging Face's GPT2LMHeadModel. The head is "transformer.wte.weight" itself.
Value Gpt2(const Scope& scope, Value tokens, const Gpt2Options& options = {},
           const nn::Sequences& sequences = {});

// The defaults are those of Llama 2 7B.
struct LlamaOptions {
  int64_t layers = 32;
  int64_t heads = 32;
  std::optional<int64_t> kv_heads;  // As many as `heads` by default.
  int64_t width = 4096;
  int64_t mlp_width = 11008;
  int64_t vocab = 32000;
  double rope_theta = 10000;
  double norm_eps = 1e-6;
  bool tied = false;                 // The head is the embedding.
  std::optional<int64_t> pad_token;  // Its embedding gets no gradient from being looked up.
  std::optional<int64_t> head_size;  // `width` over `heads` by default.
  bool qkv_bias = false;
  bool output_bias = false;  // Of attention.
  bool mlp_bias = false;
  bool qk_norm = false;  // An RMS norm of each head's queries and keys.
  // The layers after the first `full_layers` see only the last `window` tokens.
  std::optional<int64_t> window;
  int64_t full_layers = 0;
  double dropout = 0;  // Of the attention weights.
  // Divides RoPE's frequencies. With `rope_context`, as in Llama 3, only those that make fewer than
  // `rope_low_turns` in it, and partly those up to `rope_high_turns`.
  double rope_factor = 1;
  std::optional<int64_t> rope_context;
  double rope_low_turns = 1;
  double rope_high_turns = 4;
  // Each MLP is so many, as in Mixtral and Qwen3-MoE.
  std::optional<int64_t> experts;
  int64_t chosen_experts = 2;
  bool normalize_gates = true;
};
// As Gpt2, with the names of Hugging Face's LlamaForCausalLM. Mistral, Qwen2 and Qwen3 are its options. Each
// layer of experts adds to `routings`, if that is given.
Value Llama(const Scope& scope, Value tokens, const LlamaOptions& options = {},
            const nn::Sequences& sequences = {}, std::vector<nn::Routing>* routings = nullptr);

// The defaults are those of bert-base-uncased.
struct BertOptions {
  enum class Pooling : uint8_t { kClassifier, kMean, kFirst };
  int64_t layers = 12;
  int64_t heads = 12;
  int64_t width = 768;
  int64_t mlp_width = 3072;
  int64_t context = 512;
  int64_t vocab = 30522;
  int64_t token_types = 2;
  double norm_eps = 1e-12;
  std::optional<int64_t> pad_token;
  double dropout = 0;  // Of the embeddings, and of what each block adds.
  double attention_dropout = 0;
  std::optional<double> head_dropout;  // `dropout` by default.
  int64_t classes = 2;
  Pooling pooling = Pooling::kClassifier;
  bool normalize = false;  // Gives embeddings the length 1.
};
// Logits [N,classes], or else embeddings [N,width], with the names of BertForSequenceClassification. `mask`
// is 0 for padding. It and the `types` are like the tokens [N,T].
Value Bert(const Scope& scope, Value tokens, Value mask, const BertOptions& options = {},
           std::optional<Value> types = std::nullopt);

// The defaults are those of vit_base_patch16_224.
struct VitOptions {
  int64_t layers = 12;
  int64_t heads = 12;
  int64_t width = 768;
  int64_t patch = 16;
  int64_t image_size = 224;  // Both the height and the width.
  int64_t channels = 3;
  int64_t classes = 1000;
  // The width inside each block's MLP, over `width`.
  double mlp_ratio = 4;
  // timm's pos_drop_rate, attn_drop_rate and proj_drop_rate.
  double dropout = 0;
  double norm_eps = 1e-6;
};
// Logits [N,classes] from the class token. Names and initialisation are those of timm's VisionTransformer.
Value Vit(const Scope& scope, Value images, const VitOptions& options = {});

}  // namespace sluice::models
