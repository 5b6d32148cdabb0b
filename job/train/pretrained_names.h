// The names that Hugging Face's transformers gives to the weights of a ResNet or a ViT. Ours are timm's.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/tensor.h"

namespace sluice {

// Without what DistributedDataParallel and torch.compile put before it.
std::string Unwrapped(const std::string& name);

bool IsTransformersName(const std::string& name);
// Those of the parts that make up one of our weights.
std::vector<std::string> TransformersNames(const std::string& ours, bool is_vit);

// Joins the queries, keys and values. A tensor that has no place in our models keeps its name, for the
// message that lists such.
absl::StatusOr<Tensors> FromTransformers(const Tensors& weights, bool is_vit);
Tensors ToTransformers(const Tensors& weights, bool is_vit);

}  // namespace sluice
