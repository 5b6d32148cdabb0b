#include "core/ops/rules.h"

namespace sluice::ops {

absl::Status CheckFloats(std::string_view what, const TensorType& type, int64_t rank) {
  RETURN_IF_ERROR(CheckFloatType(what, type));
  if (type.rank() != rank) return Invalid(what, " ", ToString(type.shape), " must have ", rank, " axes");
  return absl::OkStatus();
}

absl::Status CheckFloatType(std::string_view what, const TensorType& type) {
  if (IsFloat(type.dtype) && type.dtype != DType::kF64) return absl::OkStatus();
  return Invalid(what, " is ", ToString(type), ", but must be f32, f16 or bf16");
}

absl::StatusOr<Types> LikeFirst(const KernelSpec& spec) {
  return Types{{spec.inputs[0].dtype, spec.inputs[0].shape}};
}

absl::StatusOr<Types> InferFromShapeAttr(const KernelSpec& spec) {
  return Types{{DType::kF32, *spec.attrs.shape()}};
}

absl::StatusOr<Shape> SlideWindow(std::string_view op, const Shape& image, const Shape& size,
                                  const Window& window) {
  constexpr int64_t kLimit = int64_t{1} << 30;
  const auto& [strides, pads] = window;
  Shape result(2);
  for (size_t i = 0; i < 2; ++i) {
    if (size[i] < 1 || strides[i] < 1 || pads[i] < 0 || strides[i] > kLimit || pads[i] > kLimit) {
      return Invalid(op, " has window ", ToString(size), ", stride ", ToString(strides), " and padding ",
                     ToString(pads), "; the first two must be from 1, and padding from 0, to 2^30");
    }
    const int64_t padded = image[2 + i] + 2 * pads[i];
    if (padded < size[i] || image[2 + i] == 0) {
      return Invalid(op, " input ", ToString(image), " with padding ", ToString(pads),
                     " is smaller than the window ", ToString(size));
    }
    result[i] = (padded - size[i]) / strides[i] + 1;
  }
  return result;
}

Signatures SplitSamplesOrChannels(const KernelSpec& spec, const Parts& /*parts*/) {
  Signatures signatures;
  for (const Placement split : {kSplitBatch, kSplitChannels}) {
    signatures.push_back({{spec.inputs.size(), split}, {spec.outputs.size(), split}});
  }
  return signatures;
}

void KeepLayout(KernelSpec& spec, const Target& /*target*/) {
  spec.outputs[0].layout = spec.inputs[0].layout;
}

void UseChannelsLast(KernelSpec& spec, const Target& /*target*/) {
  for (Types* types : {&spec.inputs, &spec.outputs}) {
    for (TensorType& type : *types) type.layout = Layout::ChannelsLast(type.shape.size());
  }
}

constexpr size_t kResidual = 3;

Streams ProductStreams(const KernelSpec& /*spec*/) { return {{kResidual}, {0}, /*leads=*/true}; }

std::vector<InPlace> OverResidual(const KernelSpec& spec) {
  if (spec.inputs.size() <= kResidual || spec.attrs.As<Epilogue>().apart) return {};
  return {{0, kResidual}};
}

}  // namespace sluice::ops
