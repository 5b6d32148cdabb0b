// The built-in transformers.
#pragma once

#include <cstdint>
#include <optional>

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
Value Gpt2(const Scope& scope, Value tokens, const Gpt2Options& options = {});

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
};
// As Gpt2, with the names of Hugging Face's LlamaForCausalLM.
Value Llama(const Scope& scope, Value tokens, const LlamaOptions& options = {});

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
