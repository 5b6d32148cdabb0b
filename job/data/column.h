// Arrays that are read by rows.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "core/tensor.h"
#include "job/io/file_system.h"

namespace sluice {

// The vocabulary of a text whose bytes are its tokens.
inline constexpr int64_t kByteValues = 256;

// One array of a data set, such as its images or its labels, with samples on axis 0. Opening one reads only
// its header. It is used by one thread at a time.
class Column {
 public:
  virtual ~Column() = default;

  // As stored.
  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  int64_t samples() const { return shape_[0]; }
  Shape sample_shape() const { return {shape_.begin() + 1, shape_.end()}; }

  // Finds any fault in the rest of the file. Call it once, before Read.
  virtual absl::Status Load() { return absl::OkStatus(); }
  // Checks that the elements are from 0 and below `vocabulary`. A long file may leave part of that to Read.
  virtual absl::Status CheckTokens(int64_t vocabulary);
  // After Load: all its bytes, if it holds them in memory; or their digest, if it watches its own files.
  virtual std::string_view held() const { return {}; }
  // Writes these samples into `rows`, converted to its type.
  absl::Status Read(std::span<const int64_t> samples, const Tensor& rows) const;

 protected:
  // With `pixels`, the bytes 0 to 255 are read as floats from 0 to 1.
  Column(DType dtype, Shape shape, bool pixels) : dtype_(dtype), shape_(std::move(shape)), pixels_(pixels) {}

  // Part of the array as it is stored, in this machine's byte order.
  virtual absl::Status ReadBytes(int64_t offset, int64_t bytes, void* destination) const = 0;

 private:
  DType dtype_;
  Shape shape_;
  bool pixels_;
};

// An IDX file, gzipped or not. As in torchvision, u8 images are scaled to [0,1] and [N,H,W] is [N,1,H,W].
absl::StatusOr<std::unique_ptr<Column>> OpenIdxImages(const std::string& path);
absl::StatusOr<std::unique_ptr<Column>> OpenIdxLabels(const std::string& path);

// A row-major array that begins at byte `start`. Rows are read when they are needed, so it may be larger than
// memory.
std::unique_ptr<Column> ColumnOfFile(std::shared_ptr<InputFile> file, DType dtype, Shape shape,
                                     int64_t start);
// Such are the tensors of a safetensors file.
using NamedColumns = std::map<std::string, absl::StatusOr<std::unique_ptr<Column>>>;
absl::StatusOr<NamedColumns> OpenTensorColumns(const std::string& path);
absl::StatusOr<std::unique_ptr<Column>> ColumnOfTensor(const std::string& name, Tensor tensor);

// A file of token ids, cut into sequences of `length` that do not overlap; the `targets` are one token
// further on. Without the `width` of a token in bytes, the file's header, name and content must tell it. As
// above, rows are read when they are needed. A model that `has_tokenizer` is not guessed to take bytes.
absl::StatusOr<std::unique_ptr<Column>> OpenTokenColumn(const std::string& path, std::optional<int64_t> width,
                                                        int64_t length, bool targets,
                                                        bool has_tokenizer = false);
// Likewise of many files, none of which stays open. No sequence spans two. Read finds one that has changed.
absl::StatusOr<std::unique_ptr<Column>> OpenTokenShards(const std::vector<std::string>& paths,
                                                        std::optional<int64_t> width, int64_t length,
                                                        bool targets, bool has_tokenizer = false);

// Checks that each label is a class or `ignored`.
absl::Status CheckLabels(const Column& labels, int64_t classes, const std::set<int64_t>& ignored);
// Checks that each is from 0 to 1 or `ignored`; or that a sample's add up to so many `distributions`.
absl::Status CheckProbabilities(const Column& targets, std::optional<int64_t> distributions,
                                const std::set<int64_t>& ignored);

}  // namespace sluice
