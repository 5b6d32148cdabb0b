// Tensors as ONNX stores them: as bytes, as lists of numbers, or in another file.
#include <algorithm>
#include <cstring>
#include <filesystem>

#include "absl/strings/numbers.h"
#include "core/base/status.h"
#include "job/io/file_system.h"
#include "job/io/stored_shape.h"
#include "job/onnx/network.h"
#include "job/onnx/stored.h"

namespace sluice::onnx {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<std::string> ExternalPath(const std::string& location, const std::string& model_path) {
  const auto outside = [&] {
    return Invalid("its external data \"", location, "\" is outside the model's folder");
  };
  if (location.empty() || location.find('\0') != std::string::npos)
    return Invalid("its external data has no valid location");
  const fs::path relative(location);
  if (relative.is_absolute() || std::find(relative.begin(), relative.end(), "..") != relative.end())
    return outside();
  std::error_code error;
  const fs::path folder = fs::canonical(PathBeside(model_path, "."), error);
  const fs::path real = error ? fs::path() : fs::canonical(folder / relative, error);
  if (error) return Invalid("cannot open its external data \"", location, "\": ", error.message());
  const auto within = [&](const fs::path& top) {
    return !top.empty() && std::mismatch(top.begin(), top.end(), real.begin(), real.end()).first == top.end();
  };
  // A link may lead anywhere. In a cache such as Hugging Face's, the model and its data both link to one
  // store.
  if (!within(folder) && !within(fs::canonical(model_path, error).parent_path())) return outside();
  return real.string();
}

template <typename Element, typename List>
absl::StatusOr<Tensor> FromList(DType dtype, const Shape& shape, const List& list) {
  if (list.size() != ElementCount(shape)) {
    return Invalid("it has ", list.size(), " values, but its shape ", ToString(shape), " needs ",
                   ElementCount(shape));
  }
  Tensor tensor(dtype, shape);
  std::transform(list.begin(), list.end(), static_cast<Element*>(tensor.data()),
                 [](auto value) { return static_cast<Element>(value); });
  return tensor;
}

absl::Status CheckRawBytes(int64_t given, DType dtype, const Shape& shape) {
  const int64_t bytes = ElementCount(shape) * SizeOf(dtype);
  if (given == bytes) return absl::OkStatus();
  return Invalid("it has ", given, " bytes, but ", NameOf(dtype), ToString(shape), " needs ", bytes);
}

Tensor AsComputed(const Tensor& tensor) {
  // Kernels rely on a bool being 0 or 1.
  if (tensor.dtype() == DType::kBool) return tensor.Cast(DType::kU8).Cast(DType::kBool);
  return tensor.Cast(ComputedType(tensor.dtype()));
}

absl::StatusOr<Tensor> ReadInline(const file::Tensor& stored, DType dtype, const Shape& shape) {
  if (stored.has_raw_data()) {
    const std::string& raw = stored.raw_data();
    RETURN_IF_ERROR(CheckRawBytes(std::ssize(raw), dtype, shape));
    Tensor tensor(dtype, shape);
    std::memcpy(tensor.data(), raw.data(), raw.size());
    return tensor;
  }
  switch (dtype) {
    case DType::kF32:
      return FromList<float>(dtype, shape, stored.float_data());
    case DType::kF64:
      return FromList<double>(dtype, shape, stored.double_data());
    case DType::kI64:
      return FromList<int64_t>(dtype, shape, stored.int64_data());
    case DType::kI32:
      return FromList<int32_t>(dtype, shape, stored.int32_data());
    case DType::kF16:
    case DType::kBF16:
      return FromList<uint16_t>(dtype, shape, stored.int32_data());
    case DType::kU8:
    case DType::kBool:
      break;
  }
  return FromList<uint8_t>(dtype, shape, stored.int32_data());
}

}  // namespace

absl::StatusOr<DType> StoredType(int64_t code) {
  struct Row {
    std::string_view name;
    std::optional<DType> dtype;
  };
  static constexpr Row kTypes[] = {{"undefined"},
                                   {"float", DType::kF32},
                                   {"uint8", DType::kU8},
                                   {"int8"},
                                   {"uint16"},
                                   {"int16"},
                                   {"int32", DType::kI32},
                                   {"int64", DType::kI64},
                                   {"string"},
                                   {"bool", DType::kBool},
                                   {"float16", DType::kF16},
                                   {"double", DType::kF64},
                                   {"uint32"},
                                   {"uint64"},
                                   {"complex64"},
                                   {"complex128"},
                                   {"bfloat16", DType::kBF16}};
  const bool named = code >= 0 && code < std::ssize(kTypes);
  if (named && kTypes[code].dtype) return *kTypes[code].dtype;
  return Invalid("the element type ", named ? std::string(kTypes[code].name) : absl::StrCat("number ", code),
                 " is not supported; these are: float, double, float16, bfloat16, int64, int32, uint8, bool");
}

absl::StatusOr<std::pair<std::string, int64_t>> TensorReader::FindExternal(const file::Tensor& stored,
                                                                           DType dtype, const Shape& shape) {
  const int64_t bytes = ElementCount(shape) * SizeOf(dtype);
  std::string location;
  int64_t offset = 0;
  int64_t length = bytes;
  for (const file::Entry& entry : stored.external_data()) {
    if (entry.key() == "location") location = entry.value();
    int64_t* number = entry.key() == "offset" ? &offset : entry.key() == "length" ? &length : nullptr;
    if (number != nullptr && (!absl::SimpleAtoi(entry.value(), number) || *number < 0))
      return Invalid("its external data has the ", entry.key(), " \"", entry.value(), "\"");
  }
  ASSIGN_OR_RETURN(const std::string path, ExternalPath(location, model_path_));
  if (length != bytes) {
    return Invalid("its external data has ", length, " bytes, but ", NameOf(dtype), ToString(shape),
                   " needs ", bytes);
  }
  ASSIGN_OR_RETURN(const std::unique_ptr<InputFile> data, InputFile::Open(path));
  if (offset > data->size() - bytes) {
    return Invalid("it needs ", bytes, " bytes at offset ", offset, " of \"", location, "\", which has only ",
                   data->size(), "; that file may be truncated");
  }
  // Tensors may share their data, but each gets its own copy.
  constexpr int64_t kMaxCopies = 16;
  bytes_taken_[path] += bytes;
  if (bytes_taken_[path] > kMaxCopies * data->size()) {
    return Invalid("the tensors in \"", location, "\" overlap, and would take more than ", kMaxCopies,
                   " times its ", data->size(), " bytes");
  }
  return std::pair(path, offset);
}

absl::StatusOr<Tensor> TensorReader::Read(const file::Tensor& stored) {
  ASSIGN_OR_RETURN(const auto found, Find(stored, std::nullopt));
  return found.second ? found.second() : found.first;
}

absl::StatusOr<std::pair<Tensor, ValueReader>> TensorReader::Find(const file::Tensor& stored,
                                                                  std::optional<Extent> raw) {
  ASSIGN_OR_RETURN(const DType dtype, StoredType(stored.data_type()));
  const Shape shape(stored.dims().begin(), stored.dims().end());
  if (std::ranges::any_of(shape, [](int64_t size) { return size < 0; }))
    return Invalid("the shape ", ToString(shape), " has a negative size");
  RETURN_IF_ERROR(CheckStoredShape(shape));
  std::pair<std::string, int64_t> place;
  if (stored.data_location() == 1) {
    ASSIGN_OR_RETURN(place, FindExternal(stored, dtype, shape));
  } else if (raw) {
    RETURN_IF_ERROR(CheckRawBytes(raw->bytes, dtype, shape));
    place = {model_path_, raw->offset};
  } else {
    ASSIGN_OR_RETURN(const Tensor tensor, ReadInline(stored, dtype, shape));
    return std::pair(AsComputed(tensor), ValueReader());
  }
  const ValueReader read = [=]() -> absl::StatusOr<Tensor> {
    ASSIGN_OR_RETURN(const std::unique_ptr<InputFile> data, InputFile::Open(place.first));
    const Tensor tensor(dtype, shape);
    RETURN_IF_ERROR(data->Read(place.second, tensor.bytes(), tensor.data()));
    return AsComputed(tensor);
  };
  if (ElementCount(shape) * SizeOf(dtype) >= kLargeTensorBytes)
    return std::pair(Tensor(ComputedType(dtype), shape, nullptr), read);
  ASSIGN_OR_RETURN(const Tensor tensor, read());
  return std::pair(tensor, ValueReader());
}

}  // namespace sluice::onnx
