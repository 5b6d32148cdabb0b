// The safetensors format, in which weights and tensor data sets come and go.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "core/tensor.h"

namespace sluice {

// Every tensor of a file, in the type that it is stored in. A path that ends in ".json" is a shard index,
// such as model.safetensors.index.json, and gives the tensors of all its shards.
absl::StatusOr<Tensors> LoadSafetensors(const std::string& path);

// Replaces the file whole or not at all.
absl::Status SaveSafetensors(const std::string& path, const Tensors& tensors);

}  // namespace sluice
