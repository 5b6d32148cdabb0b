// Convolutions and pools: operators that slide a window over 1 to 3 spatial axes.
#include <algorithm>

#include "core/ops/ops.h"
#include "job/io/stored_shape.h"
#include "job/onnx/call.h"

namespace sluice::onnx {
namespace {

// Keeps products of two such numbers far from overflow.
constexpr int64_t kMaxSetting = 1 << 24;

// Each list has an entry for each spatial axis.
struct Sliding : ops::ConvGeometry {
  Shape input;
  Shape kernel;
  Shape output;

  size_t rank() const { return input.size(); }
  int64_t Extent(size_t i) const { return (kernel[i] - 1) * dilations[i] + 1; }
  // How far the last window reaches beyond the input.
  int64_t Overhang(size_t i) const {
    return std::max<int64_t>((output[i] - 1) * strides[i] + Extent(i) - pads_before[i] - input[i], 0);
  }
  // Whether padding the end like the beginning gives the same windows.
  bool SuitsEqualPads(size_t i) const {
    const int64_t room = input[i] + 2 * pads_before[i] - Extent(i);
    return room >= 0 && room / strides[i] + 1 == output[i];
  }
  // As auto_pad shares it out.
  void SetPadding(size_t i, int64_t total, std::string_view mode) {
    pads_before[i] = mode == "SAME_UPPER" ? total / 2 : total - total / 2;
    pads_after[i] = total - pads_before[i];
  }
};

absl::StatusOr<Shape> List(const Call& call, std::string_view attribute, const Shape& fallback,
                           int64_t least) {
  Shape list = call.Ints(attribute, fallback);
  const auto legal = [&](int64_t value) { return value >= least && value <= kMaxSetting; };
  if (list.size() == fallback.size() && std::ranges::all_of(list, legal)) return list;
  return Invalid(attribute, " is ", ToString(list), ", but must be ", fallback.size(), " numbers from ",
                 least, " to 2^24");
}

// All but the output. A convolution has its kernel from the weight.
absl::StatusOr<Sliding> ReadSliding(const Call& call) {
  const int64_t rank = call.rank(0);
  if (rank < 3 || rank > 5)
    return Invalid("the input ", ToString(call.shape(0)), " must be [N,C] and 1 to 3 spatial axes");
  Sliding sliding;
  sliding.input = Sizes(call.shape(0), 2, rank);
  const Shape ones(rank - 2, 1);
  Shape kernel = ones;
  if (call.HasInput(1)) {
    if (call.rank(1) == rank) kernel = Sizes(call.shape(1), 2, rank);
    if (call.rank(1) != rank || call.Ints("kernel_shape", kernel) != kernel) {
      return Invalid(
          "the weight ", ToString(call.shape(1)), " does not suit the input ", ToString(call.shape(0)),
          call.Has("kernel_shape") ? " and the kernel_shape " + ToString(call.Ints("kernel_shape")) : "");
    }
  }
  if (std::ranges::min(sliding.input) < 1 || std::ranges::max(sliding.input) > int64_t{1} << 36)
    return Invalid("the spatial sizes of the input ", ToString(call.shape(0)), " must be from 1 to 2^36");
  ASSIGN_OR_RETURN(sliding.kernel, List(call, "kernel_shape", kernel, 1));
  ASSIGN_OR_RETURN(sliding.strides, List(call, "strides", ones, 1));
  ASSIGN_OR_RETURN(sliding.dilations, List(call, "dilations", ones, 1));
  ASSIGN_OR_RETURN(const Shape pads, List(call, "pads", Shape(2 * ones.size(), 0), 0));
  if (call.Text("auto_pad") != "NOTSET" && std::ranges::max(pads) > 0)
    return Invalid("it has both pads and auto_pad");
  sliding.pads_before = Sizes(pads, 0, rank - 2);
  sliding.pads_after = Sizes(pads, rank - 2, std::ssize(pads));
  sliding.groups = call.Int("group", 1);
  return sliding;
}

absl::StatusOr<Sliding> Slide(const Call& call) {
  ASSIGN_OR_RETURN(Sliding s, ReadSliding(call));
  const std::string_view mode = call.Text("auto_pad");
  const bool ceil = call.Int("ceil_mode") != 0 && mode == "NOTSET";
  for (size_t i = 0; i < s.rank(); ++i) {
    const int64_t stride = s.strides[i];
    if (mode.starts_with("SAME")) {
      const int64_t covered = (CeilDiv(s.input[i], stride) - 1) * stride + s.Extent(i);
      s.SetPadding(i, std::max<int64_t>(covered - s.input[i], 0), mode);
    }
    const int64_t room =
        s.pads_before[i] + s.input[i] + s.pads_after[i] - s.Extent(i) + (ceil ? stride - 1 : 0);
    if (room < 0) {
      return Invalid("the input ", ToString(call.shape(0)), " with its padding is smaller than the window ",
                     ToString(s.kernel), " with the dilations ", ToString(s.dilations));
    }
    s.output.push_back(room / stride + 1);
    // No window may begin in the padding at the end.
    if (ceil && (s.output[i] - 1) * stride >= s.pads_before[i] + s.input[i]) --s.output[i];
  }
  return s;
}

Lowered Conv(Call& call) {
  ASSIGN_OR_RETURN(const Sliding sliding, Slide(call));
  return ValueIds{ops::Convolution(call.graph(), call.input(0), call.input(1), call.input(2), sliding)};
}

Lowered ConvTranspose(Call& call) {
  ASSIGN_OR_RETURN(Sliding s, ReadSliding(call));
  ASSIGN_OR_RETURN(const Shape extra, List(call, "output_padding", Shape(s.rank(), 0), 0));
  const std::string_view mode = call.Text("auto_pad");
  if (call.Has("output_shape")) {
    ASSIGN_OR_RETURN(s.output, List(call, "output_shape", s.input, 1));
  } else if (mode.starts_with("SAME")) {
    for (size_t i = 0; i < s.rank(); ++i) s.output.push_back(s.input[i] * s.strides[i]);
  }
  for (size_t i = 0; i < s.rank(); ++i) {
    if (!s.output.empty()) {
      const int64_t excess = (s.input[i] - 1) * s.strides[i] + s.Extent(i) + extra[i] - s.output[i];
      s.SetPadding(i, std::max<int64_t>(excess, 0), mode);
      s.pads_after[i] += std::min<int64_t>(excess, 0);
    }
    s.pads_after[i] -= extra[i];
  }
  return ValueIds{ops::TransposedConvolution(call.graph(), call.input(0), call.input(1), call.input(2), s)};
}

Shape Joined(Shape front, const Shape& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

// An image is resampled. Anything else is a depthwise convolution.
Lowered AveragePool(Call& call) {
  ASSIGN_OR_RETURN(const Sliding s, Slide(call));
  Graph& graph = call.graph();
  const int64_t channels = call.shape(0)[1];
  const auto convolve = [&](ValueId x, ops::ConvGeometry geometry, int64_t groups, double weight) {
    geometry.groups = groups;
    const ValueId weights = ops::Fill(graph, Joined({groups, 1}, s.kernel), DType::kF32, weight);
    return ops::Convolution(graph, x, weights, kNoValue, geometry);
  };
  // `counted` slides over the part of the padded input that counts towards the divisor.
  Sliding sums = s;
  Sliding counted = s;
  bool whole = true;
  bool uniform = true;
  double elements = 1;
  for (size_t i = 0; i < s.rank(); ++i) {
    sums.pads_after[i] = s.SuitsEqualPads(i) ? s.pads_before[i] : s.Overhang(i);
    if (call.Int("count_include_pad") != 0) {
      counted.input[i] += s.pads_before[i] + s.pads_after[i];
      counted.pads_before[i] = 0;
    }
    counted.pads_after[i] = counted.Overhang(i);
    whole &= s.kernel[i] == s.input[i] && s.pads_before[i] == 0 && s.Overhang(i) == 0;
    uniform &= counted.pads_before[i] == 0 && counted.pads_after[i] == 0;
    elements *= static_cast<double>(s.kernel[i]);
  }
  if (whole) return ValueIds{ops::Mean(call.graph(), call.input(0), AxisRange(2, call.rank(0)))};
  if (constexpr int64_t kMostTaps = 1 << 20;
      s.rank() == 2 && std::ranges::min(s.input) > 0 && std::ranges::max(s.dilations) == 1 &&
      std::ranges::max(s.input) <= kMostTaps &&
      std::ranges::max(s.kernel) <= kMostTaps / std::max<int64_t>(std::ranges::max(s.output), 1)) {
    const auto taps = [&](size_t i) {
      return ops::PoolingTaps(
          {s.input[i], s.output[i], s.kernel[i], s.strides[i], s.pads_before[i], s.pads_after[i]},
          call.Int("count_include_pad") != 0);
    };
    return ValueIds{ops::Resample(graph, call.input(0), taps(0), taps(1))};
  }
  if (uniform) return ValueIds{convolve(call.input(0), sums, channels, 1 / elements)};
  const ValueId counts =
      convolve(ops::Fill(graph, Joined({1, 1}, counted.input), DType::kF32, 1), counted, 1, 1);
  return ValueIds{ops::Map(graph, ScalarOp::kDiv, {convolve(call.input(0), sums, channels, 1), counts})};
}

// Pads `x`, which has the input's spatial sizes, so that all windows lie within it.
ValueId Cover(const Call& call, const Sliding& s, ValueId x, double fill) {
  Shape shape = Sizes(call.shape(0), 0, 2);
  for (size_t i = 0; i < s.rank(); ++i) shape.push_back(s.pads_before[i] + s.input[i] + s.Overhang(i));
  const ValueId value = call.Constant(Tensor::Of<double>({}, {fill}).Cast(call.graph().type(x).dtype));
  return call.PadWith(x, Joined({0, 0}, s.pads_before), shape, value);
}

// The pooling op takes small, dense windows on up to two axes.
bool SuitsPoolingOp(const Sliding& s) {
  constexpr int64_t kMaxWindowElements = 256;
  return s.rank() <= 2 && std::ranges::max(s.dilations) == 1 && ElementCount(s.kernel) <= kMaxWindowElements;
}

ValueId PlanarMaxPool(const Call& call, const Sliding& s, ValueId x) {
  bool own_padding = true;
  for (size_t i = 0; i < s.rank(); ++i)
    own_padding &= s.SuitsEqualPads(i) && 2 * s.pads_before[i] <= s.kernel[i];
  if (!own_padding) x = Cover(call, s, x, Lowest(DType::kF32));
  if (!call.graph().status().ok()) return kNoValue;
  // A line is an image of one row.
  const auto planar = [&](const Shape& list, int64_t height) {
    return Joined(Shape(2 - s.rank(), height), list);
  };
  const Shape front = Sizes(call.shape(0), 0, 2);
  x = call.Reshape(x, Joined(front, planar(Sizes(call.graph().shape(x), 2, call.rank(0)), 1)));
  x = ops::MaxPool(call.graph(), x, planar(s.kernel, 1),
                   {planar(s.strides, 1), own_padding ? planar(s.pads_before, 0) : Shape{0, 0}});
  return call.Reshape(x, Joined(front, s.output));
}

// From row-major indices into the input to those whose spatial axes are in the opposite order.
Scalar ColumnMajor(Scalar index, const Shape& sizes) {
  Scalar spatial = index.Like(0);
  for (size_t i = sizes.size(); i-- > 0;) {
    const Scalar size = index.Like(static_cast<double>(sizes[i]));
    spatial = spatial * size + Apply(ScalarOp::kRem, index, size);
    index = index / size;
  }
  return index * static_cast<double>(ElementCount(sizes)) + spatial;
}

// One axis at a time: gathers the windows onto a new axis, and reduces that.
ValueIds GeneralMaxPool(const Call& call, const Sliding& s, ValueId x) {
  Graph& graph = call.graph();
  x = Cover(call, s, x, Lowest(DType::kF32));
  ValueId indices = kNoValue;
  if (call.Wants(1)) {
    const int64_t count = ElementCount(call.shape(0));
    indices =
        Cover(call, s, call.Reshape(ops::Iota(graph, {count}, 0), call.shape(0)), static_cast<double>(count));
  }
  for (int64_t axis = 2; axis < call.rank(0) && graph.status().ok(); ++axis) {
    const size_t i = axis - 2;
    Shape shape = graph.shape(x);
    shape[axis] = s.output[i];
    const ValueId taps = call.Map(
        {ops::Iota(graph, {s.kernel[i], 1}, 0), ops::Iota(graph, {s.output[i]}, 0)}, [&](const Scalars& n) {
          return n[0] * static_cast<double>(s.dilations[i]) + n[1] * static_cast<double>(s.strides[i]);
        });
    const ValueId windows = ops::Gather(graph, x, taps, axis);
    const ValueId max = ops::Reduce(graph, ops::kReduceMax, windows, {axis});
    x = call.Reshape(max, shape);
    if (call.Wants(1))
      indices = call.Reshape(
          ops::IndexOf(call.graph(), windows, max, ops::Gather(graph, indices, taps, axis), axis, false),
          shape);
  }
  if (call.Wants(1) && call.Int("storage_order") != 0)
    indices = call.Map({indices}, [&](const Scalars& n) { return ColumnMajor(n[0], s.input); });
  return {x, indices};
}

Lowered MaxPool(Call& call) {
  ASSIGN_OR_RETURN(const Sliding s, Slide(call));
  const ValueId x = call.Convert(call.input(0), DType::kF32);
  ValueIds outputs =
      SuitsPoolingOp(s) && !call.Wants(1) ? ValueIds{PlanarMaxPool(call, s, x)} : GeneralMaxPool(call, s, x);
  outputs[0] = call.Convert(outputs[0], call.dtype(0));
  return outputs;
}

// Adds each window into the padded image, and then cuts the padding.
Lowered Col2Im(Call& call) {
  ASSIGN_OR_RETURN(const Shape image, call.Integers(1, "the image's shape"));
  ASSIGN_OR_RETURN(const Shape block, call.Integers(2, "the block's shape"));
  const int64_t rank = std::ssize(image);
  const auto misfit = [&] {
    return Invalid("the input ", ToString(call.shape(0)), " is not the blocks ", ToString(block),
                   " of an image ", ToString(image));
  };
  const auto is_size = [](int64_t size) { return size >= 1 && size <= kMaxSetting; };
  if (call.rank(0) != 3 || rank < 1 || block.size() != image.size() ||
      !std::ranges::all_of(Joined(image, block), is_size))
    return misfit();
  ASSIGN_OR_RETURN(const Shape strides, List(call, "strides", Shape(rank, 1), 1));
  ASSIGN_OR_RETURN(const Shape dilations, List(call, "dilations", Shape(rank, 1), 1));
  ASSIGN_OR_RETURN(const Shape pads, List(call, "pads", Shape(2 * rank, 0), 0));
  Graph& graph = call.graph();
  Shape padded;
  ValueId places = ops::Fill(graph, {}, DType::kI64, 0);  // For each element of a block, and each block.
  for (int64_t i = 0; i < rank; ++i) {
    padded.push_back(pads[i] + image[i] + pads[rank + i]);
    const int64_t room = padded[i] - (block[i] - 1) * dilations[i] - 1;
    if (room < 0) return misfit();
    places = call.Map({places, ops::Iota(graph, Along(i, 2 * rank, block[i]), 0),
                       ops::Iota(graph, Along(i, rank, room / strides[i] + 1), 0)},
                      [&](const Scalars& n) {
                        return n[0] * static_cast<double>(padded[i]) +
                               n[1] * static_cast<double>(dilations[i]) +
                               n[2] * static_cast<double>(strides[i]);
                      });
  }
  RETURN_IF_ERROR(graph.status());
  RETURN_IF_ERROR(CheckStoredShape(padded));
  const Shape x = call.shape(0);
  const Shape front{x[0], x[1] / ElementCount(block)};
  if (x[1] % ElementCount(block) != 0 || x[2] != graph.type(places).size() / ElementCount(block))
    return misfit();
  const ValueId sums =
      ops::Scatter(graph, ops::Fill(graph, Joined(front, {ElementCount(padded)}), call.dtype(0), 0), places,
                   call.Reshape(call.input(0), Joined(front, graph.shape(places))), 2, ops::Combine::kAdd);
  return ValueIds{ops::Slice(graph, call.Reshape(sums, Joined(front, padded)),
                             Joined({0, 0}, Sizes(pads, 0, rank)), Joined(front, image))};
}

}  // namespace

#define SLUICE_WINDOW_ATTRIBUTES "auto_pad=NOTSET|SAME_UPPER|SAME_LOWER|VALID dilations:I pads:I strides:I "

std::vector<Operator> WindowOperators() {
  return {
      {"AveragePool", "x", AveragePool,
       SLUICE_WINDOW_ATTRIBUTES "kernel_shape:!I ceil_mode:i count_include_pad:i", 1, kWidens},
      {"Col2Im", "xee", Col2Im, "dilations:I pads:I strides:I"},
      {"Conv", "xw|w", Conv, SLUICE_WINDOW_ATTRIBUTES "kernel_shape:I group:i", 1, kWidens},
      {"ConvTranspose", "xw|w", ConvTranspose,
       SLUICE_WINDOW_ATTRIBUTES "kernel_shape:I group:i output_padding:I output_shape:I", 1, kWidens},
      {"MaxPool", "x", MaxPool, SLUICE_WINDOW_ATTRIBUTES "kernel_shape:!I ceil_mode:i storage_order:i", 2},
  };
}

}  // namespace sluice::onnx
