// Operators that read an image at other positions than its own.
#include <algorithm>
#include <cmath>

#include "job/onnx/call.h"

namespace sluice::onnx {
namespace {

// Resize works out its positions and weights on the host.
constexpr int64_t kMaxResizedSize = 1 << 22;
constexpr int64_t kMaxTaps = 1 << 10;
constexpr int64_t kMaxWeights = 1 << 24;

struct ResizedAxis {
  int64_t from = 0;
  int64_t to = 0;
  // The scale, as a fraction, so that one which comes from sizes is exact.
  double numerator = 1;
  double denominator = 1;
  // The region of interest.
  double start = 0;
  double end = 1;

  double scale() const { return numerator / denominator; }
  bool unchanged() const { return from == to && numerator == denominator && start == 0 && end == 1; }
};

absl::Status ScaleBy(double numerator, double denominator, double size, ResizedAxis& axis) {
  axis.numerator = numerator;
  axis.denominator = denominator;
  if (size == static_cast<double>(axis.from) && numerator == denominator) return absl::OkStatus();
  if (!(numerator > 0 && denominator > 0 && size >= 0 && size <= kMaxResizedSize && axis.from > 0)) {
    return Invalid("an axis of size ", axis.from, " cannot be scaled by ", numerator / denominator,
                   ": the scale must be above 0, and the result at most 2^22");
  }
  axis.to = static_cast<int64_t>(size);
  return absl::OkStatus();
}

absl::Status ApplySizes(const Call& call, const Shape& axes, const Shape& sizes,
                        std::vector<ResizedAxis>& all) {
  const std::string_view policy = call.Text("keep_aspect_ratio_policy");
  const auto scale = [&](size_t i) {
    return static_cast<double>(sizes[i]) / static_cast<double>(all[axes[i]].from);
  };
  size_t tightest = 0;
  for (size_t i = 1; i < axes.size(); ++i) {
    if (policy == "not_larger" ? scale(i) < scale(tightest) : scale(i) > scale(tightest)) tightest = i;
  }
  for (size_t i = 0; i < axes.size(); ++i) {
    const size_t leader = policy == "stretch" ? i : tightest;
    const auto size = static_cast<double>(sizes[leader]);
    ResizedAxis& axis = all[axes[i]];
    RETURN_IF_ERROR(ScaleBy(size, static_cast<double>(all[axes[leader]].from),
                            leader == i ? size : std::round(scale(leader) * static_cast<double>(axis.from)),
                            axis));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<ResizedAxis>> ReadAxes(const Call& call) {
  ASSIGN_OR_RETURN(const Shape axes,
                   NormalizeAxes(call.Ints("axes", AxisRange(0, call.rank(0))), call.rank(0)));
  ASSIGN_OR_RETURN(const Tensor scales, call.Evaluate(2, "the scales"));
  ASSIGN_OR_RETURN(const Shape sizes, call.Integers(3, "the sizes"));
  const int64_t count = std::ssize(axes);
  if (scales.size() + std::ssize(sizes) != count || (scales.size() > 0 && !sizes.empty())) {
    return Invalid("it has ", scales.size(), " scales and ", sizes.size(), " sizes, but needs ", count,
                   " of one kind and none of the other");
  }
  std::vector<ResizedAxis> all;
  for (const int64_t size : call.shape(0)) all.push_back({.from = size, .to = size});
  if (call.Text("coordinate_transformation_mode") == "tf_crop_and_resize") {
    ASSIGN_OR_RETURN(const Tensor roi, call.Evaluate(1, "the roi"));
    if (roi.size() != 2 * count)
      return Invalid("the roi has ", roi.size(), " entries, but needs ", 2 * count);
    for (int64_t i = 0; i < count; ++i) {
      ResizedAxis& axis = all[axes[i]];
      axis.start = roi.At(i);
      axis.end = roi.At(count + i);
      if (!std::isfinite(axis.start + axis.end)) return Invalid("the roi must be finite");
    }
  }
  if (!sizes.empty()) RETURN_IF_ERROR(ApplySizes(call, axes, sizes, all));
  for (int64_t i = 0; i < scales.size(); ++i) {
    ResizedAxis& axis = all[axes[i]];
    // In f32, where 10 * 0.7 is 7.
    const double size = std::floor(static_cast<float>(axis.from) * static_cast<float>(scales.At(i)));
    if (scales.At(i) == 1) continue;
    RETURN_IF_ERROR(ScaleBy(scales.At(i), 1, size, axis));
    // ONNX aligns the corners of the size before it is rounded down, and PyTorch those of the result.
    if (call.from_pytorch() && call.Text("coordinate_transformation_mode") == "align_corners" && size > 0)
      RETURN_IF_ERROR(ScaleBy(size, static_cast<double>(axis.from), size, axis));
  }
  return all;
}

// Where output `index` lies in the input.
double Source(const ResizedAxis& axis, int64_t index, std::string_view mode) {
  const auto x = static_cast<double>(index);
  const auto from = static_cast<double>(axis.from);
  const double length = from * axis.numerator / axis.denominator;
  if (mode == "asymmetric") return x * axis.denominator / axis.numerator;
  if (mode == "align_corners") return axis.to == 1 ? 0 : x * (from - 1) / (length - 1);
  if (mode == "tf_crop_and_resize") {
    const double span = axis.end - axis.start;
    return (from - 1) * (axis.start + (axis.to == 1 ? span / 2 : x * span / (length - 1)));
  }
  if (mode == "pytorch_half_pixel" && axis.to == 1) return 0;
  const double shift =
      mode == "half_pixel_symmetric" ? from / 2 * (1 - static_cast<double>(axis.to) / length) : 0;
  return shift + (x + 0.5) * axis.denominator / axis.numerator - 0.5;
}

std::vector<double> Sources(const Call& call, const ResizedAxis& axis) {
  const std::string_view mode = call.Text("coordinate_transformation_mode");
  std::vector<double> sources(axis.to);
  for (int64_t i = 0; i < axis.to; ++i) sources[i] = Source(axis, i, mode);
  return sources;
}

int64_t Clamped(double position, const ResizedAxis& axis) {
  return position > 0 ? static_cast<int64_t>(std::min(position, static_cast<double>(axis.from - 1))) : 0;
}

Shape NearestIndices(const Call& call, const ResizedAxis& axis) {
  const std::string_view mode = call.Text("nearest_mode");
  Shape indices;
  for (const double source : Sources(call, axis)) {
    // The scale is an f32, so a position is no more exact than one.
    const double x =
        axis.from <= kMaxResizedSize ? static_cast<float>(std::clamp(source, -0x1p30, 0x1p30)) : source;
    indices.push_back(Clamped(mode == "floor"                ? std::floor(x)
                              : mode == "ceil"               ? std::ceil(x)
                              : mode == "round_prefer_floor" ? std::ceil(x - 0.5)
                                                             : std::floor(x + 0.5),
                              axis));
  }
  return indices;
}

// If the upsampling op picks the same elements.
std::optional<ops::Resampling> AsUpsampling(const Call& call, const ResizedAxis& axis) {
  const auto step = static_cast<float>(axis.denominator / axis.numerator);
  const Shape indices = NearestIndices(call, axis);
  for (int64_t i = 0; i < axis.to; ++i) {
    if (indices[i] != Clamped(std::floor(static_cast<float>(i) * step), axis)) return std::nullopt;
  }
  return ops::Resampling{axis.to, step};
}

double Cubic(double distance, double a) {
  if (distance <= 1) return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
  return distance < 2 ? a * (((distance - 5) * distance + 8) * distance - 4) : 0;
}

// Every result has equally many.
absl::StatusOr<ops::Taps> TapsOf(const Call& call, const ResizedAxis& axis) {
  const bool cubic = call.Text("mode") == "cubic";
  const double a = call.Float("cubic_coeff_a", -0.75);
  const bool exclude = call.Int("exclude_outside") != 0;
  // Antialiasing stretches the filter when the image shrinks.
  const double squeeze = call.Int("antialias") != 0 ? std::min(axis.scale(), 1.0) : 1;
  const double reach = std::ceil((cubic ? 2 : 1) / squeeze);
  if (2 * reach > kMaxTaps || 2 * reach * static_cast<double>(axis.to) > kMaxWeights)
    return Invalid("antialiasing from ", axis.from, " to ", axis.to, " needs over 2^10 taps or 2^24 weights");
  const auto taps = static_cast<size_t>(2 * reach);

  ops::Taps all(axis.to);
  const std::vector<double> sources = Sources(call, axis);
  for (int64_t i = 0; i < axis.to; ++i) {
    double total = 0;
    for (size_t tap = 0; tap < taps; ++tap) {
      const double position = std::floor(sources[i]) - reach + 1 + static_cast<double>(tap);
      const double distance = std::abs(position - sources[i]) * squeeze;
      auto& [index, weight] = all[i].emplace_back(Clamped(position, axis), 0);
      if (exclude && position != static_cast<double>(index)) continue;
      total += weight = cubic ? Cubic(distance, a) : std::max(1 - distance, 0.0);
    }
    for (size_t tap = 0; tap < taps && total != 0; ++tap) all[i][tap].second /= total;
  }
  return all;
}

// A weighted sum of shifted copies along one axis.
absl::StatusOr<ValueId> Interpolate(const Call& call, ValueId x, int64_t along, const ResizedAxis& axis) {
  ASSIGN_OR_RETURN(const ops::Taps taps, TapsOf(call, axis));
  ValueId sum = kNoValue;
  for (size_t tap = 0; tap < (taps.empty() ? 1 : taps[0].size()); ++tap) {
    Shape indices;
    std::vector<float> weights;
    for (const auto& result : taps) {
      indices.push_back(result[tap].first);
      weights.push_back(static_cast<float>(result[tap].second));
    }
    const ValueId picked = ops::Gather(call.graph(), x, call.Constant(Tensor::Of({axis.to}, indices)), along);
    const ValueId weight = call.Constant(Tensor::Of(Along(along, call.rank(0), axis.to), weights));
    const ValueId term = ops::Map(call.graph(), ScalarOp::kMul, {picked, weight});
    sum = tap == 0 ? term : ops::Map(call.graph(), ScalarOp::kAdd, {sum, term});
  }
  return sum;
}

// Positions outside the input get the extrapolation value.
ValueId Extrapolate(const Call& call, ValueId x, int64_t along, const ResizedAxis& axis) {
  std::vector<uint8_t> inside;
  for (const double source : Sources(call, axis))
    inside.push_back(source >= 0 && source <= static_cast<double>(axis.from - 1) ? 1 : 0);
  const ValueId mask =
      call.Constant(Tensor::Of(Along(along, call.rank(0), axis.to), inside).Cast(DType::kBool));
  const Tensor fill =
      Tensor::Of<double>({}, {call.Float("extrapolation_value")}).Cast(call.graph().type(x).dtype);
  return call.Map({mask, x, call.Constant(fill)}, [](const Scalars& v) { return Select(v[0], v[1], v[2]); });
}

Lowered Resize(Call& call) {
  ASSIGN_OR_RETURN(const std::vector<ResizedAxis> axes, ReadAxes(call));
  const bool nearest = call.Text("mode") == "nearest";
  const bool crops = call.Text("coordinate_transformation_mode") == "tf_crop_and_resize";
  const DType dtype = call.dtype(0);
  Shape changed;
  for (int64_t along = 0; along < call.rank(0); ++along) {
    if (axes[along].unchanged()) continue;
    if (axes[along].to > kMaxResizedSize || axes[along].from == 0)
      return Invalid("axis ", along, " of ", ToString(call.shape(0)),
                     " must be from 1 to 2^22 to be cropped");
    changed.push_back(along);
  }
  if (nearest && !crops && IsFloat(dtype) && axes.size() == 4 && changed == Shape{2, 3}) {
    const auto height = AsUpsampling(call, axes[2]);
    const auto width = AsUpsampling(call, axes[3]);
    if (height && width) return ValueIds{ops::Upsample(call.graph(), call.input(0), *height, *width)};
  }
  if (!nearest && !crops && IsFloat(dtype) && axes.size() == 4 && changed == Shape{2, 3} && axes[2].to > 0 &&
      axes[3].to > 0 && std::max(axes[2].from, axes[3].from) <= kMaxResizedSize) {
    ASSIGN_OR_RETURN(const ops::Taps rows, TapsOf(call, axes[2]));
    ASSIGN_OR_RETURN(const ops::Taps columns, TapsOf(call, axes[3]));
    return ValueIds{ops::Resample(call.graph(), call.input(0), rows, columns)};
  }
  ValueId x = nearest ? call.input(0) : call.Convert(call.input(0), DType::kF32);
  for (const int64_t along : changed) {
    const ResizedAxis& axis = axes[along];
    if (nearest) {
      x = ops::Gather(call.graph(), x, call.Constant(Tensor::Of({axis.to}, NearestIndices(call, axis))),
                      along);
    } else {
      ASSIGN_OR_RETURN(x, Interpolate(call, x, along, axis));
    }
    if (crops) x = Extrapolate(call, x, along, axis);
  }
  if (nearest || IsFloat(dtype)) return ValueIds{call.Convert(x, dtype)};
  return ValueIds{call.Map({x}, [&](const Scalars& v) {
    const Scalar whole = Round(v[0]);
    if (dtype != DType::kU8) return Cast(whole, dtype);
    return Cast(Apply(ScalarOp::kMin, Apply(ScalarOp::kRelu, whole), whole.Like(255)), dtype);
  })};
}

Lowered GridSample(Call& call) {
  using Mode = GridSampleOptions::Mode;
  using Padding = GridSampleOptions::Padding;
  const std::string_view mode = call.Text("mode");
  const std::string_view padding = call.Text("padding_mode");
  const GridSampleOptions options{.mode = mode == "nearest"         ? Mode::kNearest
                                          : mode.ends_with("cubic") ? Mode::kBicubic
                                                                    : Mode::kBilinear,
                                  .padding = padding == "zeros"    ? Padding::kZeros
                                             : padding == "border" ? Padding::kBorder
                                                                   : Padding::kReflection,
                                  .align_corners = call.Int("align_corners") != 0};
  // The image and the grid may differ in type.
  const DType dtype = call.dtype(0) == call.dtype(1) ? call.dtype(0) : DType::kF32;
  const ValueId y = ops::GridSample(call.graph(), call.Convert(call.input(0), dtype),
                                    call.Convert(call.input(1), dtype), options);
  return ValueIds{call.Convert(y, call.dtype(0))};
}

Lowered AffineGrid(Call& call) {
  ASSIGN_OR_RETURN(const Shape size, call.Integers(1, "the size"));
  return ValueIds{ops::AffineGrid(call.graph(), call.input(0), size, call.Int("align_corners") != 0)};
}

}  // namespace

std::vector<Operator> SamplingOperators() {
  return {
      {"AffineGrid", "we", AffineGrid, "align_corners:i", 1, kWidens},
      // The modes lost their "bi" in opset 20.
      {"GridSample", "xx", GridSample,
       "align_corners:i mode=linear|nearest|cubic|bilinear|bicubic padding_mode=zeros|border|reflection"},
      {"Resize", "x|eee", Resize,
       "antialias:i axes:I cubic_coeff_a:f exclude_outside:i extrapolation_value:f mode=nearest|linear|cubic "
       "keep_aspect_ratio_policy=stretch|not_larger|not_smaller "
       "nearest_mode=round_prefer_floor|round_prefer_ceil|floor|ceil "
       "coordinate_transformation_mode="
       "half_pixel|half_pixel_symmetric|pytorch_half_pixel|align_corners|asymmetric|tf_crop_and_resize"},
  };
}

}  // namespace sluice::onnx
