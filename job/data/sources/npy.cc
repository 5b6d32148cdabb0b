// The source `npy`. Rows are read when they are needed, so a file may be larger than memory.
#include "job/data/sources/npy.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "core/base/status.h"
#include "job/data/sources/array_source.h"
#include "job/io/file_system.h"
#include "job/io/stored_shape.h"

namespace sluice::npy {
namespace {

// The magic, the version 1.0, and then the header's length in 16 bits. NumPy writes later versions only for
// records.
constexpr std::string_view kMagic("\x93NUMPY\x01\x00", 8);
constexpr int64_t kPreambleBytes = kMagic.size() + sizeof(uint16_t);

constexpr std::pair<std::string_view, DType> kTypes[] = {
    {"<f4", DType::kF32}, {"<f8", DType::kF64}, {"<f2", DType::kF16}, {"<i8", DType::kI64},
    {"<i4", DType::kI32}, {"|u1", DType::kU8},  {"|b1", DType::kBool}};

// The header is a Python dict, as {'descr': '<f4', 'fortran_order': False, 'shape': (3, 4), }.
absl::StatusOr<std::string_view> ValueIn(std::string_view header, std::string_view key, char opens,
                                         char closes) {
  const size_t named = header.find(absl::StrCat("'", key, "'"));
  const size_t begin = named == std::string_view::npos ? named : header.find(opens, named + key.size() + 2);
  const size_t end = begin == std::string_view::npos ? begin : header.find(closes, begin + 1);
  if (end == std::string_view::npos) return Invalid("its header has no ", key);
  return absl::StripAsciiWhitespace(header.substr(begin + 1, end - begin - 1));
}

absl::StatusOr<DType> TypeIn(std::string_view header) {
  ASSIGN_OR_RETURN(const std::string_view name, ValueIn(header, "descr", '\'', '\''));
  for (const auto& [known, dtype] : kTypes) {
    if (known == name) return dtype;
  }
  return Invalid("its elements are \"", absl::CHexEscape(name),
                 "\", but must be little-endian float16, float32, float64, int32, int64, uint8 or bool; "
                 "convert them with astype");
}

absl::StatusOr<Shape> ShapeIn(std::string_view header) {
  ASSIGN_OR_RETURN(const std::string_view sizes, ValueIn(header, "shape", '(', ')'));
  Shape shape;
  for (const std::string_view size : absl::StrSplit(sizes, ',', absl::SkipWhitespace())) {
    if (!absl::SimpleAtoi(size, &shape.emplace_back()) || shape.back() < 0)
      return Invalid("its shape has the size \"", absl::CHexEscape(size), "\"");
  }
  if (shape.empty()) return Invalid("it is a scalar, but needs its samples on axis 0");
  RETURN_IF_ERROR(CheckStoredShape(shape));
  ASSIGN_OR_RETURN(const std::string_view by_columns, ValueIn(header, "fortran_order", ':', ','));
  if (by_columns != "False")
    return Invalid("it is in Fortran's order, but must be in C's; save np.ascontiguousarray of it");
  return shape;
}

absl::StatusOr<std::unique_ptr<Column>> ColumnIn(std::unique_ptr<InputFile> file) {
  ASSIGN_OR_RETURN(const std::string preamble, file->ReadRange(0, std::min(kPreambleBytes, file->size())));
  if (std::ssize(preamble) < kPreambleBytes || !preamble.starts_with(kMagic))
    return Invalid("it is not a plain array from numpy.save");
  uint16_t length = 0;
  preamble.copy(reinterpret_cast<char*>(&length), sizeof length, kMagic.size());
  const int64_t start = kPreambleBytes + length;
  if (start > file->size()) return Invalid("it ends within its header");
  ASSIGN_OR_RETURN(const std::string header, file->ReadRange(kPreambleBytes, start));
  ASSIGN_OR_RETURN(const DType dtype, TypeIn(header));
  ASSIGN_OR_RETURN(Shape shape, ShapeIn(header));
  if (const int64_t bytes = ElementCount(shape) * SizeOf(dtype); bytes != file->size() - start)
    return Invalid("it has ", file->size() - start, " bytes of data, but ", NameOf(dtype), ToString(shape),
                   " takes ", bytes);
  return ColumnOfFile(std::move(file), dtype, std::move(shape), start);
}

OpenedSource Open(const SourceKind::Request& request) {
  const config::Source::Npy& keys = request.keys.npy();
  ArraySource::Arrays arrays;
  const auto add = [&](const std::string& name, std::string_view key, const std::string& path) {
    arrays[name] = {request.labels(key), path, OpenColumn(path)};
  };
  std::error_code error;
  if (keys.has_path()) {
    for (std::filesystem::directory_iterator entry(keys.path(), error), end; entry != end;
         entry.increment(error)) {
      if (entry->path().extension() == ".npy") add(entry->path().stem(), "path", entry->path());
    }
  }
  if (error)
    return Annotate(request.labels("path"),
                    Invalid("cannot read the folder ", keys.path(), ": ", error.message()));
  if (keys.has_input()) add(kInput, "input", keys.input());
  if (keys.has_target()) add(kTarget, "target", keys.target());
  if (arrays.empty())
    return Annotate(
        request.labels(""),
        Invalid("it needs input and target, or the path of a folder with a NAME.npy for each column"));
  return std::make_shared<ArraySource>(std::move(arrays));
}

const bool kIsKnown = RegisterSource({"npy", SourceKind::Content::kArrays, Open});

}  // namespace

absl::StatusOr<std::unique_ptr<Column>> OpenColumn(const std::string& path) {
  ASSIGN_OR_RETURN(std::unique_ptr<InputFile> file, InputFile::Open(path));
  absl::StatusOr<std::unique_ptr<Column>> column = ColumnIn(std::move(file));
  RETURN_IF_ERROR(Annotate(path, column.status()));
  return column;
}

}  // namespace sluice::npy

sluice::OpenedSource sluice::sources::Npy(const std::map<std::string, std::string>& paths_by_column) {
  ArraySource::Arrays arrays;
  for (const auto& [name, path] : paths_by_column) arrays[name] = {"", path, npy::OpenColumn(path)};
  return ArraySource::Whole(std::make_shared<ArraySource>(std::move(arrays)));
}
