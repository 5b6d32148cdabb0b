// Where a trainer's samples come from.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/tensor.h"

namespace sluice {

struct ColumnType {
  DType dtype = DType::kF32;
  Shape shape;  // Of one sample.

  bool operator==(const ColumnType&) const = default;
};
using Columns = std::map<std::string, ColumnType>;

// Named columns for each sample. Every rank has a source of its own, with the same samples.
class Source {
 public:
  virtual ~Source() = default;

  virtual int64_t samples() const = 0;
  virtual Columns columns() const = 0;
  // Fills each of `rows`, which are some of the columns, with a row for each of these samples. One of the
  // runtime's threads calls it at a time. For a run to resume exactly, and on any ranks, a row must follow
  // from its sample and the epoch alone.
  virtual absl::Status Read(std::span<const int64_t> samples, int64_t epoch, const Tensors& rows) const = 0;
};

using OpenedSource = absl::StatusOr<std::shared_ptr<Source>>;

// The stock ones, as in job files. Each but Text and Chat reads only headers here; the trainer has it check
// the rest.
namespace sources {

// A column for each tensor, with samples on axis 0. f64 becomes f32.
OpenedSource InMemory(const Tensors& columns);
OpenedSource Safetensors(const std::string& path);
OpenedSource Npy(const std::map<std::string, std::string>& paths_by_column);

// The rest have the columns "input" and "target", whose integers are i64.

struct IdxOptions {
  // With this, images are shifted at random by up to so many pixels, and flipped.
  std::optional<int> padding;
  // Of pixels from 0 to 1: one value, or one for each channel.
  std::vector<double> mean;
  std::vector<double> std;
};
OpenedSource Idx(const std::string& images, const std::string& labels, const IdxOptions& options = {});

// Sequences of `length`, and the same one token further on. Without the bytes of a token, the file must show
// them.
OpenedSource Tokens(const std::string& path, int64_t length,
                    std::optional<int64_t> token_bytes = std::nullopt);
// Of shards; no sequence spans two. Here and below, each path is a file, a folder or a shell pattern.
OpenedSource Tokens(const std::vector<std::string>& paths, int64_t length,
                    std::optional<int64_t> token_bytes = std::nullopt);
// A list in braces would suit both.
inline OpenedSource Tokens(std::initializer_list<std::string> paths, int64_t length,
                           std::optional<int64_t> token_bytes = std::nullopt) {
  return Tokens(std::vector(paths), length, token_bytes);
}

struct TextOptions {
  std::string tokenizer;  // A model folder.
  int64_t length = 0;
  bool pack = true;  // Or else each document has a row.
  // For a classifier: lines of {"text", "label"}, one to a row. Then "target" is a scalar, and in place of
  // "position" there is "mask", which is 1 for all but padding.
  bool labels = false;
  std::vector<std::string> classes;  // For labels that are strings. By default, those found, sorted.
  std::optional<int> threads;
};
// These read all their files once here. "target" is the next token, or -100 where nothing is trained. A third
// column, "position", counts from 0 in each document of a row, and in the padding.
//
// Plain text, or .jsonl files with lines of {"text"}. A long text goes on in further rows.
OpenedSource Text(const std::vector<std::string>& paths, const TextOptions& options);
// Lines of {"messages"}, with or without "tools". What the assistant's messages add is trained.
OpenedSource Chat(const std::vector<std::string>& paths, const TextOptions& options);

// As the keys of `data.image` and `data`.
struct ImageOptions {
  enum class Augment : uint8_t { kNone, kCropFlip, kSwin };
  enum class Interpolation : uint8_t { kBilinear, kBicubic };
  Augment augment = Augment::kNone;
  int size = 224;
  std::optional<int> width;  // If that is not `size`.
  std::optional<int> resize;
  Interpolation interpolation = Interpolation::kBilinear;
  std::optional<int> padding;
  std::vector<double> mean;  // ImageNet's by default.
  std::vector<double> std;
  bool exif_orientation = false;
  int64_t max_pixels = 100'000'000;
  bool skip_unreadable = false;
  std::optional<int> threads;
};
// A model sees "input" as normalised f32 [N,3,H,W]; Read gives it as [N,H,W,3]. With `classes`, the labels
// are places in that list, and otherwise in the folder's own.
OpenedSource ImageFolder(const std::string& path, const ImageOptions& options = {},
                         const std::vector<std::string>& classes = {});
OpenedSource WebDataset(const std::string& shards, const ImageOptions& options = {});
// The targets are [N,H,W], from the PNG that has each image's name in the folder `masks`.
OpenedSource ImagesWithMasks(const std::string& path, const std::string& masks,
                             const ImageOptions& options = {});

}  // namespace sources
}  // namespace sluice
