#include "job/train/shard_writer.h"

#include <filesystem>

#include "absl/strings/str_format.h"
#include "core/base/status.h"
#include "job/train/run_folder.h"
#include "nlohmann/json.hpp"

namespace sluice {

absl::StatusOr<ShardWriter> ShardWriter::Begin(const std::string& path, const Tensors& tensors,
                                               const Metadata& metadata, std::optional<int64_t> shard_bytes) {
  ShardWriter writer;
  std::vector<Tensors> parts(1);
  int64_t total = 0;
  for (int64_t bytes = 0; const auto& [name, tensor] : tensors) {
    if (shard_bytes && bytes > 0 && bytes + tensor.bytes() > *shard_bytes) {
      parts.emplace_back();
      bytes = 0;
    }
    parts.back().emplace(name, tensor);
    writer.shard_of_[name] = parts.size() - 1;
    bytes += tensor.bytes();
    total += tensor.bytes();
  }
  const std::filesystem::path folder = std::filesystem::path(path).parent_path();
  nlohmann::json index{{"metadata", {{"total_size", total}}}};
  for (const Tensors& part : parts) {
    const std::string file =
        absl::StrFormat("model-%05d-of-%05d.safetensors", writer.shards_.size() + 1, parts.size());
    ASSIGN_OR_RETURN(
        SafetensorsWriter shard,
        SafetensorsWriter::Begin(parts.size() == 1 ? path : (folder / file).string(), part, metadata));
    writer.shards_.push_back(std::move(shard));
    for (const auto& [name, tensor] : part) index["weight_map"][name] = file;
  }
  writer.index_path_ = folder / kShardIndex;
  if (parts.size() > 1) writer.index_ = index.dump(2);
  return writer;
}

absl::Status ShardWriter::Commit() {
  for (SafetensorsWriter& shard : shards_) RETURN_IF_ERROR(shard.Commit());
  return index_.empty() ? absl::OkStatus() : ReplaceFile(index_path_, index_ + "\n");
}

}  // namespace sluice
