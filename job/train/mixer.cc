#include "job/train/mixer.h"

#include <algorithm>
#include <cstring>

#include "core/base/status.h"
#include "job/data/batches.h"
#include "job/data/image/mixing.h"
#include "job/nn/losses.h"
#include "job/ops.h"
#include "scheduler/options.h"

namespace sluice {

std::map<std::string, TensorType> Mixer::Types(int64_t rows) {
  return {{kOtherLabel, {DType::kI64, {rows}}}, {kShare, {DType::kF32, {rows}}}};
}

absl::Status Mixer::Check(const Columns& columns) const {
  constexpr double kMostAlpha = 1e6;
  RETURN_IF_ERROR(CheckSetting("mixup", mixup, 0, kMostAlpha));
  RETURN_IF_ERROR(CheckSetting("cutmix", cutmix, 0, kMostAlpha));
  if (!columns.contains(input) || columns.at(input).dtype != DType::kF32 ||
      !std::in_range<int>(ElementCount(sample)))
    return Invalid("it needs a column \"", input, "\" of f32, with under 2^31 values in a sample");
  if (cutmix > 0 && sample.size() < 2)
    return Invalid("cutmix needs images, but one sample is ", ToString(sample));
  if (!columns.contains(target) || columns.at(target) != ColumnType{DType::kI64, {}})
    return Invalid("it needs a column \"", target, "\" with one i64 label for each sample");
  return classes > 0 ? absl::OkStatus() : Invalid("it needs data.classes, the number of classes");
}

absl::Status Mixer::Read(const StockSource& source, const Place& place, const Tensors& rows,
                         Reader read) const {
  const int64_t count = rows.begin()->second.shape()[0];
  if (count == 0) return absl::OkStatus();
  const int64_t before = place.first_row % 2;
  const int64_t wide = std::min(RoundUp(place.first_row + count, 2), place.batch) - place.first_row + before;
  Tensors pairs = rows;
  for (auto& [name, tensor] : pairs) {
    if (wide != count)
      tensor = Tensor(tensor.dtype(), WithRows(wide, {tensor.shape().begin() + 1, tensor.shape().end()}));
  }
  for (const auto& [name, type] : Types(wide)) pairs.try_emplace(name, type.dtype, type.shape);
  const std::span<const int64_t> labels =
      pairs.try_emplace(target, DType::kI64, Shape{wide}).first->second.values<int64_t>();
  RETURN_IF_ERROR(read(place.first_row - before, pairs));

  const int64_t values = ElementCount(sample);
  const image::Size size =
      sample.size() < 2 ? image::Size{static_cast<int>(values), 1}
                        : image::Size{static_cast<int>(sample.back()), static_cast<int>(sample.end()[-2])};
  // No sample has a negative number, so this key is no other's.
  const image::Blend blend = image::Blend::Draw(mixup, cutmix, size, AugmentationKey(seed, place.step, -1));
  for (int64_t row = 0; row < wide; ++row) {
    if ((labels[row] < 0 || labels[row] >= classes) && labels[row] != kIgnoredTarget)
      return Invalid("row ", place.first_row - before + row, " of the batch has the label ", labels[row],
                     ", but labels go from 0 to ", classes - 1);
    pairs[kOtherLabel].values<int64_t>()[row] = labels[std::min(row ^ 1, wide - 1)];
    pairs[kShare].values<float>()[row] = blend.share;
  }
  if (pairs.contains(input) && values > 0) {
    float* const first = pairs[input].values<float>().data();
    const int64_t channels = values / size.pixels();
    source.Share(wide / 2, [&](int64_t pair) {
      blend.Apply(first + 2 * pair * values, first + (2 * pair + 1) * values,
                  place.channels_last ? 1 : channels, place.channels_last ? channels : 1);
    });
  }
  for (const auto& [name, tensor] : rows) {
    if (wide != count && tensor.size() > 0)
      std::memcpy(tensor.data(),
                  static_cast<const char*>(pairs[name].data()) + before * tensor.bytes() / count,
                  tensor.bytes());
  }
  return absl::OkStatus();
}

Value Mixer::Probabilities(const Inputs& inputs) const {
  const auto column = [&](const std::string& name) { return Reshape(inputs[name], {-1, 1}); };
  const Value share = column(kShare);
  const Value all = Arange(classes);
  return Where(Equal(column(target), all), share, 0) + Where(Equal(column(kOtherLabel), all), 1 - share, 0);
}

}  // namespace sluice
