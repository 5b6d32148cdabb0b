// Writes a model as one safetensors file or, if it is large, as several with an index.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "job/io/safetensors_file.h"

namespace sluice {

class ShardWriter {
 public:
  // As SafetensorsWriter's. A shard is larger than `shard_bytes` only if its one tensor is.
  static absl::StatusOr<ShardWriter> Begin(const std::string& path, const Tensors& tensors,
                                           const Metadata& metadata, std::optional<int64_t> shard_bytes);

  absl::Status Write(const std::string& name, const Tensor& tensor) {
    return shards_[shard_of_.at(name)].Write(name, tensor);
  }
  // The index comes last, since it shows that the model is whole.
  absl::Status Commit();

 private:
  std::vector<SafetensorsWriter> shards_;
  std::map<std::string, size_t> shard_of_;
  std::string index_path_;
  std::string index_;
};

}  // namespace sluice
