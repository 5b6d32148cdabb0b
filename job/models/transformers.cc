#include "job/models/transformers.h"

#include <cmath>
#include <initializer_list>
#include <utility>

#include "absl/functional/function_ref.h"
#include "core/base/status.h"
#include "core/ops/build.h"
#include "job/nn/adapter.h"
#include "job/nn/layers.h"
#include "job/nn/transformer.h"
#include "job/ops.h"
#include "job/record/recorder.h"

// A sum is in the scope of its first operand, so residuals are written `branch + x`.
namespace sluice::models {
namespace {

constexpr int64_t kMaxLayers = 10'000;
constexpr int64_t kMaxSize = 1 << 24;

Initializer FirstWeights(double scale = 1) { return Initializer::Normal(0, 0.02 * scale); }

template <typename Options>
absl::Status CheckOptions(std::string_view model, const Options& options,
                          std::initializer_list<std::pair<std::string_view, int64_t>> sizes) {
  if (options.layers < 1 || options.layers > kMaxLayers)
    return Invalid(model, " has ", options.layers, " layers, but must have 1 to ", kMaxLayers);
  for (const auto& [name, size] : sizes) {
    if (size < 1 || size > kMaxSize)
      return Invalid(model, "'s `", name, "` is ", size, ", but must be from 1 to 2^24");
  }
  if (options.width % options.heads != 0) {
    return Invalid(model, " has width ", options.width, " and ", options.heads,
                   " heads, but the heads must divide the width");
  }
  if (!(options.dropout >= 0 && options.dropout < 1))
    return Invalid(model, "'s `dropout` is ", options.dropout, ", but must be from 0 and below 1");
  if (!(options.norm_eps >= 0))
    return Invalid(model, "'s `norm_eps` is ", options.norm_eps, ", but must be 0 or more");
  return absl::OkStatus();
}

Value Norm(const Scope& scope, Value x, double eps) { return nn::LayerNorm(scope, x, {.eps = eps}); }

Value Product(const Scope& scope, Value x, Value weight, bool outputs_first) {
  Recorder& recorder = Recorder::At(scope);
  return recorder.Wrap(ops::MatMulRows(recorder.graph(), recorder.Id(x), recorder.Id(weight), outputs_first));
}

Value AddBias(const Scope& scope, Value x) {
  return x + scope.Parameter("bias", {x.dim(-1)}, Initializer::Constant(0));
}

// From [N,T,3*width], which has the queries, keys and values side by side, to [N,T,width].
Value SelfAttention(Value qkv, int64_t heads, absl::FunctionRef<Value(Value q, Value k, Value v)> attend) {
  const int64_t batch = qkv.dim(0);
  const int64_t length = qkv.dim(1);
  const int64_t width = qkv.dim(2) / 3;
  const Value stacked = Reshape(qkv, {batch, length, 3, heads, width / heads});
  const auto part = [&](int64_t i) {
    return Transpose(Reshape(Slice(stacked, 2, i, i + 1), {batch, length, heads, width / heads}),
                     {0, 2, 1, 3});
  };
  const Value q = part(0);
  const Value k = part(1);
  const Value v = part(2);
  return Reshape(Transpose(attend(q, k, v), {0, 2, 1, 3}), {batch, length, width});
}

// ---- GPT-2

absl::Status Check(const Gpt2Options& options, Value tokens) {
  RETURN_IF_ERROR(CheckOptions("GPT-2", options,
                               {{"heads", options.heads},
                                {"width", options.width},
                                {"context", options.context},
                                {"vocab", options.vocab}}));
  const Shape shape = tokens.shape();
  if (shape.size() != 2 || IsFloat(tokens.dtype())) {
    return Invalid("GPT-2's input is ", NameOf(tokens.dtype()), ToString(shape),
                   ", but must be integer token ids [N,T]");
  }
  if (shape[1] > options.context) {
    return Invalid("GPT-2's input ", ToString(shape), " has sequences of ", shape[1],
                   " tokens, but its `context` is ", options.context);
  }
  return absl::OkStatus();
}

// Hugging Face's Conv1D: a linear layer whose weight is [in, out].
Value Conv1D(const Scope& scope, Value x, int64_t features, double first_scale = 1) {
  const Value weight = scope.Parameter("weight", {x.dim(-1), features}, FirstWeights(first_scale));
  return nn::WithAdapter(scope, x, AddBias(scope, Product(scope, x, weight, /*outputs_first=*/false)));
}

Value Block(const Scope& scope, Value x, const Gpt2Options& options, const nn::Sequences& sequences) {
  // All the branches together start about as large as one would.
  const double branch_scale = 1 / std::sqrt(2 * static_cast<double>(options.layers));
  const Scope attn = scope / "attn";
  Value y = Conv1D(attn / "c_attn", Norm(scope / "ln_1", x, options.norm_eps), 3 * options.width);
  y = SelfAttention(y, options.heads, [&](Value q, Value k, Value v) {
    return sequences.Attention(attn, q, k, v, {.dropout = options.dropout});
  });
  y = Conv1D(attn / "c_proj", y, options.width, branch_scale);
  x = nn::Dropout(attn / "resid_dropout", y, options.dropout) + x;

  const Scope mlp = scope / "mlp";
  y = Conv1D(mlp / "c_fc", Norm(scope / "ln_2", x, options.norm_eps), 4 * options.width);
  y = Conv1D(mlp / "c_proj", nn::Gelu(y, nn::GeluForm::kTanh), options.width, branch_scale);
  return nn::Dropout(mlp / "dropout", y, options.dropout) + x;
}

Value EmbedPositions(const Scope& scope, Value tokens, const Gpt2Options& options,
                     const nn::Sequences& sequences) {
  if (sequences.positions())
    return nn::Embedding(scope, *sequences.positions(), options.context, options.width,
                         {.weight_initializer = FirstWeights()});
  const Value table = scope.Parameter("weight", {options.context, options.width}, FirstWeights());
  return tokens.dim(1) < options.context ? Slice(table, 0, 0, tokens.dim(1)) : table;
}

// ---- ViT

double HiddenWidth(const VitOptions& options) {
  return std::floor(static_cast<double>(options.width) * options.mlp_ratio);
}

absl::Status Check(const VitOptions& options, Value images) {
  RETURN_IF_ERROR(CheckOptions("ViT", options,
                               {{"heads", options.heads},
                                {"width", options.width},
                                {"patch", options.patch},
                                {"image_size", options.image_size},
                                {"channels", options.channels},
                                {"classes", options.classes}}));
  if (!(HiddenWidth(options) >= 1 && HiddenWidth(options) <= kMaxSize)) {
    return Invalid("ViT has width ", options.width, " and `mlp_ratio` ", options.mlp_ratio,
                   ", but their product must be from 1 to 2^24");
  }
  if (options.image_size % options.patch != 0) {
    return Invalid("ViT has `image_size` ", options.image_size, " and `patch` ", options.patch,
                   ", but the patch must divide the image");
  }
  const Shape shape = images.shape();
  if (shape.size() != 4) return Invalid("ViT's input ", ToString(shape), " must be images [N,C,H,W]");
  if (shape[1] != options.channels) {
    return Invalid("ViT's input ", ToString(shape), " has ", shape[1], " channels, but its `channels` is ",
                   options.channels);
  }
  if (shape[2] != options.image_size || shape[3] != options.image_size) {
    return Invalid("ViT's input ", ToString(shape), " has images of ", shape[2], "x", shape[3],
                   ", but its `image_size` is ", options.image_size);
  }
  return absl::OkStatus();
}

// timm cuts the distribution off at 100 deviations, which changes nothing.
Value Linear(const Scope& scope, Value x, int64_t features) {
  return AddBias(scope,
                 nn::Linear(scope, x, features, {.bias = false, .weight_initializer = FirstWeights()}));
}

// The class token and the patches, each with its position: [N, 1 + patches, width].
Value EmbedPatches(const Scope& scope, Value images, const VitOptions& options) {
  const int64_t batch = images.dim(0);
  const int64_t side = options.image_size / options.patch;
  const Value grid = nn::Conv2d(scope / "patch_embed" / "proj", images, options.width, options.patch,
                                {.stride = options.patch});
  const Value patches = Reshape(Transpose(grid, {0, 2, 3, 1}), {batch, side * side, options.width});

  const Value token = scope.Parameter("cls_token", {1, 1, options.width}, Initializer::Normal(0, 1e-6));
  Recorder& recorder = Recorder::At(scope / "patch_embed");
  const Value tokens =
      recorder.Wrap(ops::BroadcastTo(recorder.graph(), recorder.Id(token), {batch, 1, options.width}));
  const Value x = Concat({tokens, patches}, 1);
  return x + scope.Parameter("pos_embed", {1, x.dim(1), options.width}, FirstWeights());
}

Value Block(const Scope& scope, Value x, const VitOptions& options) {
  const Scope attn = scope / "attn";
  Value y = Linear(attn / "qkv", Norm(scope / "norm1", x, options.norm_eps), 3 * options.width);
  y = SelfAttention(y, options.heads, [&](Value q, Value k, Value v) {
    return nn::Attention(attn, q, k, v, {.dropout = options.dropout});
  });
  x = nn::Dropout(attn / "proj_drop", Linear(attn / "proj", y, options.width), options.dropout) + x;

  const Scope mlp = scope / "mlp";
  y = Linear(mlp / "fc1", Norm(scope / "norm2", x, options.norm_eps),
             static_cast<int64_t>(HiddenWidth(options)));
  y = Linear(mlp / "fc2", nn::Dropout(mlp / "drop1", nn::Gelu(y), options.dropout), options.width);
  return nn::Dropout(mlp / "drop2", y, options.dropout) + x;
}

}  // namespace

Value Gpt2(const Scope& scope, Value tokens, const Gpt2Options& options, const nn::Sequences& sequences) {
  if (const absl::Status status = Check(options, tokens); !status.ok()) {
    scope.Fail(status.message());
    return {};
  }
  const Scope body = scope / "transformer";
  Value x = nn::Embedding(body / "wte", tokens, options.vocab, options.width,
                          {.weight_initializer = FirstWeights()});
  x = nn::Dropout(body / "drop", x + EmbedPositions(body / "wpe", tokens, options, sequences),
                  options.dropout);
  for (int64_t layer = 0; layer < options.layers; ++layer)
    x = Block(body / "h" / layer, x, options, sequences);
  x = Norm(body / "ln_f", sequences.Wanted(x), options.norm_eps);
  const Value table = (body / "wte").Parameter("weight", {options.vocab, options.width}, FirstWeights());
  return Product(scope / "lm_head", x, table, /*outputs_first=*/true);
}

Value Vit(const Scope& scope, Value images, const VitOptions& options) {
  if (const absl::Status status = Check(options, images); !status.ok()) {
    scope.Fail(status.message());
    return {};
  }
  Value x = nn::Dropout(scope / "pos_drop", EmbedPatches(scope, images, options), options.dropout);
  for (int64_t layer = 0; layer < options.layers; ++layer) x = Block(scope / "blocks" / layer, x, options);
  // The head reads only the class token, so the others need no norm.
  x = Reshape(Slice(x, 1, 0, 1), {images.dim(0), options.width});
  return Linear(scope / "head", Norm(scope / "norm", x, options.norm_eps), options.classes);
}

}  // namespace sluice::models
