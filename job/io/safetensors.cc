#include "job/files/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <set>
#include <string_view>
#include <tuple>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "core/backend/host_tensor.h"
#include "core/backend/tensor_type.h"
#include "core/base/status.h"
#include "job/io/safetensors_file.h"
#include "job/io/stored_shape.h"
#include "nlohmann/json.hpp"

namespace sluice {
namespace {

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

using Entry = SafetensorsFile::Entry;
using Json = nlohmann::json;

constexpr int64_t kLengthBytes = sizeof(uint64_t);
constexpr int64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr int kMaxNesting = 16;
constexpr int64_t kMaxValues = int64_t{1} << 22;
constexpr char kMetadata[] = "__metadata__";

std::string StoredName(DType dtype) { return absl::AsciiStrToUpper(NameOf(dtype)); }

// The parser would spend a hundred bytes on each bracket or comma of a hostile text.
absl::Status CheckExtent(std::string_view what, std::string_view text) {
  int64_t depth = 0;
  int64_t values = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '\\') ++i;
    if (letter == '"') in_string = !in_string;
    if (in_string) continue;
    if ((letter == '[' || letter == '{') && ++depth > kMaxNesting)
      return Invalid(what, " nests more than ", kMaxNesting, " levels deep");
    if (letter == ']' || letter == '}') --depth;
    if ((letter == ',' || letter == '[' || letter == '{') && ++values > kMaxValues)
      return Invalid(what, " has more than ", kMaxValues, " values");
  }
  return absl::OkStatus();
}

absl::StatusOr<Json> ParseObject(std::string_view what, const std::string& text) {
  RETURN_IF_ERROR(CheckExtent(what, text));
  Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!json.is_object()) return Invalid(what, " is not a JSON object");
  return json;
}

absl::StatusOr<std::vector<int64_t>> Sizes(const Json& entry, const char* key) {
  const auto is_size = [](const Json& value) {
    return value.is_number_unsigned() && value.get<uint64_t>() <= std::numeric_limits<int64_t>::max();
  };
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array() || !std::all_of(list->begin(), list->end(), is_size)) {
    return Invalid("\"", key, "\" must be a list of whole numbers from 0 up");
  }
  return list->get<std::vector<int64_t>>();
}

// The offset is still relative to the end of the header.
absl::StatusOr<Entry> ParseEntry(const Json& json) {
  const auto stored = json.find("dtype");
  if (stored == json.end() || !stored->is_string()) return Invalid("it has no \"dtype\"");
  const auto name = stored->get<std::string>();
  const DType* dtype = std::ranges::find(kStoredTypes, name, StoredName);
  if (dtype == std::end(kStoredTypes)) {
    return Invalid("the type ", name, " is not supported; use F32, F64, F16, BF16, I64, I32, U8 or BOOL");
  }
  ASSIGN_OR_RETURN(Shape shape, Sizes(json, "shape"));
  ASSIGN_OR_RETURN(const std::vector<int64_t> range, Sizes(json, "data_offsets"));
  if (range.size() != 2 || range[0] > range[1]) {
    return Invalid("\"data_offsets\" must be [begin,end], not ", ToString(range));
  }
  RETURN_IF_ERROR(CheckStoredShape(shape));
  const int64_t bytes = ElementCount(shape) * SizeOf(*dtype);
  if (bytes != range[1] - range[0]) {
    return Invalid(name, ToString(shape), " takes ", bytes, " bytes, but \"data_offsets\" ", ToString(range),
                   " gives it ", range[1] - range[0]);
  }
  return Entry{*dtype, std::move(shape), range[0], bytes};
}

absl::Status CheckCoverage(const std::map<std::string, Entry>& entries, int64_t data_bytes) {
  std::vector<std::tuple<int64_t, int64_t, std::string_view>> ranges;
  ranges.reserve(entries.size());
  for (const auto& [name, entry] : entries) ranges.emplace_back(entry.offset, entry.bytes, name);
  std::ranges::sort(ranges);
  int64_t end = 0;
  std::string_view previous;
  for (const auto& [offset, bytes, name] : ranges) {
    if (offset < end) return Invalid("tensors \"", previous, "\" and \"", name, "\" overlap");
    if (offset > end) return Invalid("there is a hole of ", offset - end, " bytes before \"", name, "\"");
    end += bytes;
    previous = name;
  }
  if (end > data_bytes) {
    return Invalid("the file is cut short: its tensors take ", end, " bytes, but it holds ", data_bytes);
  }
  if (end < data_bytes) return Invalid(data_bytes - end, " stray bytes follow the last tensor");
  return absl::OkStatus();
}

// `start` is the file's first bytes.
absl::StatusOr<int64_t> HeaderBytes(std::string_view start, int64_t file_bytes) {
  if (start.size() <= kLengthBytes) {
    return Invalid("the file is too short for safetensors: it has ", file_bytes, " bytes");
  }
  uint64_t bytes = 0;
  std::memcpy(&bytes, start.data(), kLengthBytes);
  if (bytes > kMaxHeaderBytes) {
    return Invalid("this is not a safetensors file: it starts with \"", absl::CHexEscape(start),
                   "\", and not with the size of a header of at most ", kMaxHeaderBytes, " bytes");
  }
  if (static_cast<int64_t>(bytes) > file_bytes - kLengthBytes) {
    return Invalid("the file is cut short: its header takes ", bytes, " bytes, but it holds ",
                   file_bytes - kLengthBytes);
  }
  return static_cast<int64_t>(bytes);
}

Metadata ParseMetadata(const Json& json) {
  Metadata metadata;
  if (!json.is_object()) return metadata;
  for (const auto& [key, value] : json.get_ref<const Json::object_t&>()) {
    if (value.is_string()) metadata[key] = value.get<std::string>();
  }
  return metadata;
}

absl::Status ReadHeader(SafetensorsFile& stored) {
  const InputFile& file = *stored.file;
  ASSIGN_OR_RETURN(const std::string start, file.ReadRange(0, std::min(file.size(), kLengthBytes + 1)));
  ASSIGN_OR_RETURN(const int64_t header_bytes, HeaderBytes(start, file.size()));
  ASSIGN_OR_RETURN(const std::string text, file.ReadRange(kLengthBytes, kLengthBytes + header_bytes));
  ASSIGN_OR_RETURN(const Json header, ParseObject("the header", text));

  std::map<std::string, Entry>& entries = stored.entries;
  for (const auto& [name, json] : header.get_ref<const Json::object_t&>()) {
    if (name == kMetadata) {
      stored.metadata = ParseMetadata(json);
      continue;
    }
    absl::StatusOr<Entry> entry = ParseEntry(json);
    if (!entry.ok()) return Annotate(absl::StrCat("tensor \"", name, "\""), entry.status());
    entries[name] = *std::move(entry);
  }
  RETURN_IF_ERROR(CheckCoverage(entries, file.size() - kLengthBytes - header_bytes));
  for (auto& [name, entry] : entries) entry.offset += kLengthBytes + header_bytes;
  return absl::OkStatus();
}

absl::StatusOr<std::vector<SafetensorsFile>> OpenShards(const std::string& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path, kMaxHeaderBytes));
  ASSIGN_OR_RETURN(const Json index, ParseObject(path, text));
  const auto weight_map = index.find("weight_map");
  if (weight_map == index.end() || !weight_map->is_object()) {
    return Invalid(path, " is not a shard index: it has no \"weight_map\"");
  }
  std::map<std::string, std::set<std::string>> names_by_shard;
  for (const auto& [name, shard] : weight_map->get_ref<const Json::object_t&>()) {
    if (!shard.is_string() || shard.get<std::string>().find('/') != std::string::npos) {
      return Invalid(path, ": the shard of \"", name, "\" must be a file name in the same folder");
    }
    names_by_shard[shard.get<std::string>()].insert(name);
  }
  std::vector<SafetensorsFile> files;
  for (const auto& [shard, names] : names_by_shard) {
    ASSIGN_OR_RETURN(SafetensorsFile file, SafetensorsFile::Open(PathBeside(path, shard)));
    for (const std::string& name : names) {
      if (!file.entries.contains(name)) return Invalid(path, ": ", shard, " does not hold \"", name, "\"");
    }
    for (const auto& [name, entry] : file.entries) {
      if (!names.contains(name))
        return Invalid(path, ": ", shard, " holds \"", name, "\", which the index does not place there");
    }
    files.push_back(std::move(file));
  }
  return files;
}

}  // namespace

absl::StatusOr<SafetensorsLayout> SafetensorsLayout::Of(const Tensors& tensors, const Metadata& metadata) {
  if (tensors.contains(kMetadata)) return Invalid("no tensor may be named ", kMetadata);
  SafetensorsLayout layout;
  for (const auto& [name, tensor] : tensors) layout.order.push_back(name);
  // Widest types first, so that each tensor is aligned for readers that map the file.
  std::ranges::stable_sort(layout.order, std::greater(),
                           [&](const std::string& name) { return SizeOf(tensors.at(name).dtype()); });

  Json header;
  header[kMetadata] = metadata;
  header[kMetadata]["format"] = "pt";
  int64_t offset = 0;
  for (const std::string& name : layout.order) {
    const Tensor& tensor = tensors.at(name);
    header[name] = {{"dtype", StoredName(tensor.dtype())},
                    {"shape", tensor.shape()},
                    {"data_offsets", {offset, offset + tensor.bytes()}}};
    offset += tensor.bytes();
  }
  std::string text;
  try {
    text = header.dump();
  } catch (const Json::type_error&) {
    return Invalid("tensor names must be UTF-8");
  }
  const uint64_t length = RoundUp(std::ssize(text), kLengthBytes);
  text.resize(length, ' ');
  // What could not be read back is not saved.
  RETURN_IF_ERROR(CheckExtent("the header", text));
  layout.start = std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
  return layout;
}

absl::StatusOr<SafetensorsWriter> SafetensorsWriter::Begin(const std::string& path, const Tensors& tensors,
                                                           const Metadata& metadata, FileSystem& files) {
  const absl::StatusOr<SafetensorsLayout> layout = SafetensorsLayout::Of(tensors, metadata);
  RETURN_IF_ERROR(Annotate(path, layout.status()));
  SafetensorsWriter writer;
  for (int64_t offset = std::ssize(layout->start); const std::string& name : layout->order) {
    writer.offsets_[name] = offset;
    offset += tensors.at(name).bytes();
  }
  ASSIGN_OR_RETURN(writer.file_, Replacement::Begin(path, files));
  RETURN_IF_ERROR(writer.file_->Append(layout->start));
  return writer;
}

absl::Status SafetensorsWriter::Write(const std::string& name, const Tensor& rows, int64_t first_row) {
  if (rows.size() == 0) return absl::OkStatus();
  RETURN_IF_ERROR(CheckOnHost(name, rows));
  const int64_t before = first_row == 0 ? 0 : first_row * (rows.bytes() / rows.shape()[0]);
  RETURN_IF_ERROR(file_->Seek(offsets_.at(name) + before));
  return file_->Append({static_cast<const char*>(rows.data()), static_cast<size_t>(rows.bytes())});
}

absl::StatusOr<SafetensorsFile> SafetensorsFile::Open(const std::string& path) {
  SafetensorsFile stored;
  ASSIGN_OR_RETURN(stored.file, InputFile::Open(path));
  RETURN_IF_ERROR(Annotate(path, ReadHeader(stored)));
  return stored;
}

absl::StatusOr<Tensor> SafetensorsFile::Read(const Entry& entry) const {
  Tensor tensor(entry.dtype, entry.shape);
  RETURN_IF_ERROR(file->Read(entry.offset, entry.bytes, tensor.data()));
  return tensor;
}

absl::StatusOr<Tensor> SafetensorsFile::Read(const Entry& entry, int64_t first_row, int64_t rows) const {
  const int64_t row_bytes = entry.bytes / std::max<int64_t>(entry.shape[0], 1);
  Entry part{entry.dtype, entry.shape, entry.offset + first_row * row_bytes, rows * row_bytes};
  part.shape[0] = rows;
  return Read(part);
}

absl::StatusOr<Tensors> SafetensorsFile::Map() const {
  ASSIGN_OR_RETURN(const std::shared_ptr<void> bytes, file->Map());
  Tensors tensors;
  for (const auto& [name, entry] : entries) {
    // The format allows a tensor that is not aligned, and a Tensor does not.
    ASSIGN_OR_RETURN(tensors[name], entry.offset % SizeOf(entry.dtype) != 0
                                        ? Read(entry)
                                        : Tensor(entry.dtype, entry.shape,
                                                 {bytes, static_cast<char*>(bytes.get()) + entry.offset}));
  }
  return tensors;
}

absl::StatusOr<std::vector<SafetensorsFile>> OpenSafetensors(const std::string& path) {
  if (path.ends_with(".json")) return OpenShards(path);
  std::vector<SafetensorsFile> files(1);
  ASSIGN_OR_RETURN(files[0], SafetensorsFile::Open(path));
  return files;
}

absl::StatusOr<Tensors> LoadSafetensors(const std::string& path) {
  ASSIGN_OR_RETURN(const std::vector<SafetensorsFile> files, OpenSafetensors(path));
  Tensors tensors;
  for (const SafetensorsFile& file : files) {
    for (const auto& [name, entry] : file.entries) {
      ASSIGN_OR_RETURN(tensors[name], file.Read(entry));
    }
  }
  return tensors;
}

absl::Status SaveSafetensors(const std::string& path, const Tensors& tensors, FileSystem& files) {
  ASSIGN_OR_RETURN(SafetensorsWriter writer, SafetensorsWriter::Begin(path, tensors, {}, files));
  for (const auto& [name, tensor] : tensors) RETURN_IF_ERROR(writer.Write(name, tensor));
  return writer.Commit();
}

absl::Status SaveSafetensors(const std::string& path, const Tensors& tensors) {
  return SaveSafetensors(path, tensors, FileSystem::Local());
}

}  // namespace sluice
