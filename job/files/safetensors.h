// The safetensors format, in which weights and tensor data sets come and go.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "core/tensor.h"
#include "job/files/file_system.h"

namespace sluice {

// Every tensor of a file, in the type that it is stored in. A path that ends in ".json" is a shard index,
// such as model.safetensors.index.json, and gives the tensors of all its shards.
absl::StatusOr<Tensors> LoadSafetensors(const std::string& path);

// Replaces the file whole or not at all.
absl::Status SaveSafetensors(const std::string& path, const Tensors& tensors,
                             FileSystem& files = FileSystem::Local());

// For reading a file in parts.
struct SafetensorsFile {
  struct Entry {
    DType dtype = DType::kF32;
    Shape shape;
    int64_t offset = 0;  // From the start of the file.
    int64_t bytes = 0;
  };

  // Reads only the header, and checks that its tensors fill the rest of the file exactly.
  static absl::StatusOr<SafetensorsFile> Open(const std::string& path);

  absl::StatusOr<Tensor> Read(const Entry& entry) const;

  std::unique_ptr<InputFile> file;
  std::map<std::string, Entry> entries;
};

}  // namespace sluice
