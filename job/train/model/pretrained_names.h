// The names that Hugging Face's transformers gives to the weights of our built-in models.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "core/tensor.h"

namespace sluice {

// Without what DistributedDataParallel and torch.compile put before it.
std::string Unwrapped(const std::string& name);

// These five are for a ResNet or a ViT, whose names here are timm's.
bool IsTransformersName(const std::string& name);
// A word for the form that these names have, which is empty if they are not transformers'.
std::string TransformersNamingOf(const Tensors& loaded);
// Those of the parts that make up one of our weights.
std::vector<std::string> TransformersNames(const std::string& ours, bool is_vit,
                                           const std::string& naming = "");

// Joins the queries, keys and values. A tensor that has no place in our models keeps its name, for the
// message that lists such.
absl::StatusOr<Tensors> FromTransformers(const Tensors& weights, bool is_vit, const std::string& naming);
Tensors ToTransformers(const Tensors& weights, bool is_vit, const std::string& naming);

// GPT2LMHeadModel has its weights below this, and a second name for the embedding. GPT2Model, which the
// published files hold, has neither.
inline constexpr std::string_view kGpt2Body = "transformer.";
// A word for the form that these names have, which is empty for GPT2LMHeadModel's.
std::string Gpt2NamingOf(const Tensors& loaded);
// Our weights in that form.
Tensors WithGpt2Names(const Tensors& weights, const std::string& naming);

}  // namespace sluice
