// Weights in files, without room in memory for them all.
#pragma once

#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "core/tensor.h"
#include "job/cluster.h"
#include "job/io/safetensors_file.h"

namespace sluice::checkpoint {

bool IsCheckpoint(const std::string& path);

// Of a checkpoint, a safetensors file or a shard index. Only the parts that are copied are read.
struct MappedWeights {
  static absl::StatusOr<MappedWeights> Open(const std::string& path);
  // For after the tensors have been copied. A checkpoint's files are never written again.
  absl::Status CheckUnchanged() const;

  Tensors tensors;
  std::vector<SafetensorsFile> files;
};

// Gives `use` those. Every rank calls it, and gets the same error.
absl::Status WithWeightsIn(const std::string& path, const Cluster& cluster,
                           absl::FunctionRef<absl::Status(const Tensors&)> use);

}  // namespace sluice::checkpoint
