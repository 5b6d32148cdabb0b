#include "job/data/column.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/base/status.h"
#include "job/io/safetensors_file.h"

namespace sluice {
namespace {

class FileColumn final : public Column {
 public:
  FileColumn(std::shared_ptr<InputFile> file, DType dtype, Shape shape, int64_t start)
      : Column(dtype, std::move(shape), /*pixels=*/false), file_(std::move(file)), start_(start) {}

 private:
  absl::Status ReadBytes(int64_t offset, int64_t bytes, void* destination) const override {
    return file_->Read(start_ + offset, bytes, destination);
  }

  std::shared_ptr<InputFile> file_;
  int64_t start_;
};

class HeldColumn final : public Column {
 public:
  explicit HeldColumn(Tensor tensor)
      : Column(tensor.dtype(), tensor.shape(), /*pixels=*/false), tensor_(std::move(tensor)) {}

  std::string_view held() const override {
    return {static_cast<const char*>(tensor_.data()), static_cast<size_t>(tensor_.bytes())};
  }

 private:
  absl::Status ReadBytes(int64_t offset, int64_t bytes, void* destination) const override {
    held().copy(static_cast<char*>(destination), bytes, offset);
    return absl::OkStatus();
  }

  Tensor tensor_;
};

absl::Status CheckHasSamples(const std::string& name, const Shape& shape) {
  return shape.empty() ? Invalid("\"", name, "\" is a scalar, but needs its samples on axis 0")
                       : absl::OkStatus();
}

template <typename T>
absl::Status CheckEachSample(
    const Column& column, absl::FunctionRef<absl::Status(int64_t sample, std::span<const T> values)> check) {
  constexpr int64_t kElementsAtOnce = 1 << 16;
  const int64_t per_sample = ElementCount(column.sample_shape());
  // A small file can hold any number of empty samples.
  if (per_sample == 0) return absl::OkStatus();
  const int64_t samples_at_once = std::max<int64_t>(kElementsAtOnce / per_sample, 1);
  for (int64_t first = 0; first < column.samples(); first += samples_at_once) {
    Shape shape = column.shape();
    shape[0] = std::min(samples_at_once, column.samples() - first);
    std::vector<int64_t> samples(shape[0]);
    std::iota(samples.begin(), samples.end(), first);
    const Tensor rows(DTypeOf<T>(), shape);
    RETURN_IF_ERROR(column.Read(samples, rows));
    const std::span<const T> values = rows.values<T>();
    for (int64_t row = 0; row < shape[0]; ++row)
      RETURN_IF_ERROR(check(first + row, values.subspan(row * per_sample, per_sample)));
  }
  return absl::OkStatus();
}

// Gives `refuse` the first element that is neither in [0, end) nor `ignored`.
absl::Status CheckElements(const Column& column, int64_t end, const std::set<int64_t>& ignored,
                           const std::function<absl::Status(int64_t sample, int64_t value)>& refuse) {
  return CheckEachSample<int64_t>(column, [&](int64_t sample, std::span<const int64_t> values) {
    const auto wrong = std::ranges::find_if(
        values, [&](int64_t value) { return (value < 0 || value >= end) && !ignored.contains(value); });
    return wrong == values.end() ? absl::OkStatus() : refuse(sample, *wrong);
  });
}

}  // namespace

absl::Status Column::Read(std::span<const int64_t> samples, const Tensor& rows) const {
  if (rows.size() == 0) return absl::OkStatus();
  const Tensor stored = rows.dtype() == dtype_ ? rows : Tensor(dtype_, rows.shape());
  const int64_t row_bytes = stored.bytes() / std::ssize(samples);
  // Neighbours are read together.
  for (int64_t begin = 0, end = 1; begin < std::ssize(samples); begin = end++) {
    while (end < std::ssize(samples) && samples[end] == samples[end - 1] + 1) ++end;
    RETURN_IF_ERROR(ReadBytes(samples[begin] * row_bytes, (end - begin) * row_bytes,
                              static_cast<char*>(stored.data()) + begin * row_bytes));
  }
  if (rows.dtype() == dtype_) return absl::OkStatus();
  Tensor values = stored;
  if (pixels_ && IsFloat(rows.dtype())) {
    values = rows.dtype() == DType::kF32 ? rows : Tensor(DType::kF32, rows.shape());
    std::ranges::transform(stored.values<uint8_t>(), values.values<float>().begin(),
                           [](uint8_t pixel) { return static_cast<float>(pixel) / 255; });
  }
  if (values.data() != rows.data()) std::memcpy(rows.data(), values.Cast(rows.dtype()).data(), rows.bytes());
  return absl::OkStatus();
}

std::unique_ptr<Column> ColumnOfFile(std::shared_ptr<InputFile> file, DType dtype, Shape shape,
                                     int64_t start) {
  return std::make_unique<FileColumn>(std::move(file), dtype, std::move(shape), start);
}

absl::StatusOr<NamedColumns> OpenTensorColumns(const std::string& path) {
  ASSIGN_OR_RETURN(SafetensorsFile stored, SafetensorsFile::Open(path));
  const std::shared_ptr<InputFile> file = std::move(stored.file);
  NamedColumns columns;
  for (const auto& [name, entry] : stored.entries) {
    if (const absl::Status status = CheckHasSamples(name, entry.shape); !status.ok()) {
      columns[name] = Annotate(path, status);
    } else {
      columns[name] = ColumnOfFile(file, entry.dtype, entry.shape, entry.offset);
    }
  }
  return columns;
}

absl::StatusOr<std::unique_ptr<Column>> ColumnOfTensor(const std::string& name, Tensor tensor) {
  RETURN_IF_ERROR(CheckHasSamples(name, tensor.shape()));
  return std::make_unique<HeldColumn>(std::move(tensor));
}

absl::Status Column::CheckTokens(int64_t vocabulary) {
  return CheckElements(*this, vocabulary, {}, [&](int64_t sample, int64_t token) {
    return Invalid("sample ", sample, " has the token ", token, ", but the model's tokens go from 0 to ",
                   vocabulary - 1);
  });
}

absl::Status CheckLabels(const Column& labels, int64_t classes, const std::set<int64_t>& ignored) {
  return CheckElements(labels, classes, ignored, [&](int64_t sample, int64_t label) {
    return Invalid("sample ", sample, " has the label ", label, ", but the model has ", classes,
                   " classes, so labels go from 0 to ", classes - 1);
  });
}

absl::Status CheckProbabilities(const Column& targets, std::optional<int64_t> distributions,
                                const std::set<int64_t>& ignored) {
  constexpr double kSlack = 0.02;  // For those that were stored in bf16, or with two digits.
  return CheckEachSample<float>(targets, [&](int64_t sample, std::span<const float> values) {
    double sum = 0;
    for (const float value : values) {
      sum += value;
      const auto is_value = [&](int64_t label) { return static_cast<float>(label) == value; };
      if (!(value >= 0 && value <= 1) && (distributions || std::ranges::none_of(ignored, is_value)))
        return Invalid("sample ", sample, " has the target ", value,
                       ", but the loss takes probabilities, from 0 to 1");
    }
    if (!distributions || std::abs(sum / static_cast<double>(*distributions) - 1) <= kSlack)
      return absl::OkStatus();
    return Invalid(
        "the probabilities of sample ", sample, "'s classes add up to ",
        sum / static_cast<double>(*distributions),
        ", but cross_entropy needs 1; for classes that do not exclude each other, the loss is bce");
  });
}

}  // namespace sluice
