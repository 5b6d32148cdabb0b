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
#include "job/io/file_system.h"

namespace sluice {

inline constexpr DType kStoredTypes[] = {DType::kF32, DType::kF64, DType::kF16, DType::kBF16,
                                         DType::kI64, DType::kI32, DType::kU8,  DType::kBool};

// What a header says beside its tensors. It must be UTF-8.
using Metadata = std::map<std::string, std::string>;

// Where a file has what. Only the types and shapes of the tensors count, so they need no data.
struct SafetensorsLayout {
  static absl::StatusOr<SafetensorsLayout> Of(const Tensors& tensors, const Metadata& metadata = {});

  std::string start;               // All before the first tensor.
  std::vector<std::string> order;  // Of the tensors that follow.
};

// Writes a file piece by piece, in any order. It replaces the one at its path whole or not at all.
class SafetensorsWriter {
 public:
  // As for the layout, `tensors` need no data.
  static absl::StatusOr<SafetensorsWriter> Begin(const std::string& path, const Tensors& tensors,
                                                 const Metadata& metadata = {},
                                                 FileSystem& files = FileSystem::Local());

  // A tensor, or its rows from `first_row` on. Each must be written before the commit.
  absl::Status Write(const std::string& name, const Tensor& rows, int64_t first_row = 0);
  absl::Status Commit() { return file_->Commit(); }

 private:
  std::unique_ptr<Replacement> file_;
  std::map<std::string, int64_t> offsets_;
};

absl::Status SaveSafetensors(const std::string& path, const Tensors& tensors, FileSystem& files);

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
  // Some rows of a tensor that has an axis 0.
  absl::StatusOr<Tensor> Read(const Entry& entry, int64_t first_row, int64_t rows) const;
  // All tensors, as InputFile::Map gives bytes.
  absl::StatusOr<Tensors> Map() const;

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
