#include "job/train/pixel_input.h"

#include <vector>

#include "core/ops/build.h"
#include "job/data/sources/photo_loader.h"
#include "job/ops.h"
#include "job/record/recorder.h"

namespace sluice {
namespace {

using image::kChannels;

// The operands of the one node that normalises. Those from kColumn on are there only with erasing.
enum Term : uint8_t { kPixel, kScale, kShift, kColumn, kRow, kLeft, kTop, kRight, kBottom };

Scalar Normalised(const ops::Scalars& x) {
  const Scalar pixel = Cast(x[kPixel], DType::kF32);
  const Scalar plain = pixel * x[kScale] + x[kShift];
  if (x.size() <= kColumn) return plain;
  Scalar value = (pixel - image::kNoiseZero) * image::kNoiseStep;
  for (const Scalar outside :
       {x[kColumn] < x[kLeft], x[kRow] < x[kTop], x[kRight] <= x[kColumn], x[kBottom] <= x[kRow]})
    value = Select(outside, plain, value);
  return value;
}

}  // namespace

std::map<std::string, TensorType> PixelInput::Types(int64_t rows) const {
  std::map<std::string, TensorType> types;
  types[kInput] = {as_bytes_ ? DType::kU8 : DType::kF32,
                   {rows, recipe_.size.height, recipe_.size.width, kChannels}};
  if (!has_boxes()) return types;
  for (const char* edge : kErasedEdges) types[edge] = {DType::kF32, {rows, 1, 1, 1}};
  return types;
}

Value PixelInput::Images(const Scope& scope, const Inputs& inputs) const {
  // First, so that a cast to 16 bits can join the kernel below.
  const Value pixels = Transpose(inputs[kInput], {0, 3, 1, 2});
  if (!as_bytes_) return pixels;
  std::vector<float> scales(kChannels);
  std::vector<float> shifts(kChannels);
  for (int i = 0; i < kChannels; ++i) {
    scales[i] = 1 / (255 * recipe_.std[i]);
    shifts[i] = -recipe_.mean[i] / recipe_.std[i];
  }
  Recorder& recorder = Recorder::At(scope);
  Graph& graph = recorder.graph();
  ValueIds terms{recorder.Id(pixels), recorder.Id(scope.Constant(Tensor::Of({kChannels, 1, 1}, scales))),
                 recorder.Id(scope.Constant(Tensor::Of({kChannels, 1, 1}, shifts)))};
  if (has_boxes() && scope.training()) {
    for (const Shape& line : {Shape{recipe_.size.width}, Shape{recipe_.size.height, 1}})
      terms.push_back(ops::Convert(graph, ops::Iota(graph, line, 0), DType::kF32));
    for (const char* edge : kErasedEdges) terms.push_back(recorder.Id(inputs[edge]));
  }
  return recorder.Wrap(ops::Map(graph, terms, Normalised));
}

}  // namespace sluice
