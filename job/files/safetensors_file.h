// What the engine needs of the safetensors format beyond the public safetensors.h.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "core/tensor.h"
#include "job/files/file_system.h"

namespace sluice {

inline constexpr DType kStoredTypes[] = {DType::kF32, DType::kF64, DType::kF16, DType::kBF16,
                                         DType::kI64, DType::kI32, DType::kU8,  DType::kBool};

// What a header says beside its tensors. It must be UTF-8.
using Metadata = std::map<std::string, std::string>;

// A file's bytes, as views of `start`, which this fills, and of the tensors.
absl::StatusOr<std::vector<std::string_view>> EncodeSafetensors(const Tensors& tensors, std::string& start);
absl::Status SaveSafetensors(const std::string& path, const Tensors& tensors, FileSystem& files);
absl::Status SaveSafetensors(const std::string& path, const Tensors& tensors, const Metadata& metadata);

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
  Metadata metadata;
};

// The files that LoadSafetensors would read: this one, or the shards of this index.
absl::StatusOr<std::vector<SafetensorsFile>> OpenSafetensors(const std::string& path);

// The first few keys, for a message: "[a, b, ...]".
template <typename Map>
std::string ListNames(const Map& tensors) {
  constexpr int kListed = 8;
  std::string text;
  for (int count = 0; const auto& [name, tensor] : tensors) {
    if (count == kListed) return "[" + text + ", ...]";
    text += (count++ == 0 ? "" : ", ") + name;
  }
  return "[" + text + "]";
}

}  // namespace sluice
