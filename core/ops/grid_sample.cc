#include <algorithm>
#include <numeric>

#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

using Mode = GridSampleOptions::Mode;

// Positions are computed in f32, and a channel's pixels are counted in 32 bits.
constexpr int64_t kMaxSampledSide = int64_t{1} << 24;
constexpr int64_t kMaxPixels = int64_t{1} << 30;

absl::Status CheckOptions(const GridSampleOptions& options, const TensorType& x) {
  const auto mode = static_cast<int64_t>(options.mode);
  const auto padding = static_cast<int64_t>(options.padding);
  if (mode > static_cast<int64_t>(Mode::kBicubic) ||
      padding > static_cast<int64_t>(GridSampleOptions::Padding::kReflection)) {
    return Invalid("GridSample has mode ", mode, " and padding ", padding, ", which must be enumerators");
  }
  if (options.mode == Mode::kBicubic && x.rank() == 5)
    return Invalid("GridSample input ", ToString(x.shape), " has 5 axes, but bicubic sampling needs 4");
  return absl::OkStatus();
}

absl::StatusOr<Types> InferGridSample(const KernelSpec& spec) {
  const TensorType& x = spec.inputs[0];
  const Shape& grid = spec.inputs[1].shape;
  RETURN_IF_ERROR(CheckFloatType("GridSample input", x));
  RETURN_IF_ERROR(CheckFloatType("GridSample grid", spec.inputs[1]));
  if (x.rank() != 4 && x.rank() != 5)
    return Invalid("GridSample input ", ToString(x.shape), " must be [N,C,H,W] or [N,C,D,H,W]");
  if (grid.size() != x.shape.size() || grid.back() != x.rank() - 2) {
    return Invalid("GridSample grid ", ToString(grid), " must be ",
                   x.rank() == 4 ? "[N,H,W,2]" : "[N,D,H,W,3]", " for the input ", ToString(x.shape));
  }
  if (grid[0] != x.shape[0]) {
    return Invalid("GridSample input ", ToString(x.shape), " and grid ", ToString(grid), " have batch sizes ",
                   x.shape[0], " and ", grid[0], ", which must be equal");
  }
  int64_t pixels = 1;
  for (int64_t axis = 2; axis < x.rank(); ++axis) {
    if (x.shape[axis] < 1 || x.shape[axis] > std::min(kMaxSampledSide, kMaxPixels / pixels)) {
      return Invalid("GridSample input ", ToString(x.shape),
                     " must have sides from 1 to 2^24, and at most 2^30 pixels in a channel");
    }
    pixels *= x.shape[axis];
  }
  RETURN_IF_ERROR(CheckOptions(spec.attrs.As<GridSampleOptions>(), x));
  Shape shape{x.shape[0], x.shape[1]};
  shape.insert(shape.end(), grid.begin() + 1, grid.end() - 1);
  if (std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies()) > 0x1p48)
    return Invalid("GridSample output ", ToString(shape), " has more than 2^48 elements");
  return Types{{x.dtype, shape}};
}

// Of something for x and something for the grid, those whose gradients the op gives.
template <typename T>
std::vector<T> ForGradients(const Attrs& attrs, const T& of_input, const T& of_grid) {
  std::vector<T> chosen;
  if (attrs.As<GridSampleAttrs>().input_grad) chosen.push_back(of_input);
  if (attrs.As<GridSampleAttrs>().grid_grad) chosen.push_back(of_grid);
  return chosen;
}

absl::StatusOr<Types> InferGridSampleGrad(const KernelSpec& spec) {
  const TensorType& x = spec.inputs[1];
  const TensorType& grid = spec.inputs[2];
  return ForGradients<TensorType>(spec.attrs, {x.dtype, x.shape}, {grid.dtype, grid.shape});
}

ValueIds GridSampleGradient(Graph& graph, const GradientRequest& request) {
  const Node& node = request.node;
  const ValueId grid = node.inputs[1];
  const bool of_input = request.wanted[0];
  const GridSampleOptions options = node.attrs.As<GridSampleOptions>();
  const bool of_grid = request.wanted[1] && options.mode != Mode::kNearest;
  ValueIds grads(2, kNoValue);
  if (of_input || of_grid) {
    const ValueIds results =
        graph.Add(kGridSampleGrad, {request.output_grads[0], node.inputs[0], grid},
                  GridSampleAttrs{options, of_input, of_grid}, of_input && of_grid ? 2 : 1);
    if (of_input) grads[0] = results.front();
    if (of_grid) grads[1] = results.back();
  }
  if (request.wanted[1] && !of_grid) grads[1] = Fill(graph, graph.shape(grid), graph.type(grid).dtype, 0);
  return grads;
}

// By samples, by channels, or by the grid's first axis.
Signatures GridSampleShardings(const KernelSpec& /*spec*/, const Parts& /*parts*/) {
  return {{{kSplitBatch, kSplitBatch}, {kSplitBatch}},
          {{Placement::Split(1), kBroadcast}, {Placement::Split(1)}},
          {{kBroadcast, Placement::Split(1)}, {Placement::Split(2)}}};
}

// An operand that every rank has whole gets a term of its gradient from each.
Signatures GradShardings(const KernelSpec& spec, const Parts& parts) {
  Signatures signatures;
  const auto of_gradient = [](Placement operand) { return operand.broadcast() ? kPartial : operand; };
  for (const Signature& forward : GridSampleShardings(spec, parts)) {
    const Placement x = forward.inputs[0];
    const Placement grid = forward.inputs[1];
    const Signature signature{{forward.outputs[0], x, grid},
                              ForGradients(spec.attrs, of_gradient(x), of_gradient(grid))};
    // Terms that were rounded to 16 bits would not add up to the sum in f32.
    bool exact = true;
    for (size_t i = 0; i < spec.outputs.size(); ++i)
      exact = exact && (!signature.outputs[i].partial() || spec.outputs[i].dtype == DType::kF32);
    if (exact) signatures.push_back(signature);
  }
  return signatures;
}

// The kernels take images and grids with their channels or coordinates either first or last.
void AcceptLayouts(Types& inputs) {
  const size_t rank = inputs[0].shape.size();
  const Layout planar_grid = rank == 4 ? Layout({0, 3, 1, 2}) : Layout({0, 4, 1, 2, 3});
  for (TensorType& input : inputs) {
    if (input.layout != (&input == &inputs.back() ? planar_grid : Layout::ChannelsLast(rank)))
      input.layout = Layout();
  }
}

void GridSampleLayouts(KernelSpec& spec, const Target& /*target*/) {
  AcceptLayouts(spec.inputs);
  spec.outputs[0].layout = spec.inputs[0].layout;
}

void GradLayouts(KernelSpec& spec, const Target& /*target*/) {
  AcceptLayouts(spec.inputs);
  spec.outputs = ForGradients(spec.attrs, spec.inputs[1], spec.inputs[2]);
}

absl::Status CheckAffine(const TensorType& theta, const Shape& size) {
  RETURN_IF_ERROR(CheckFloatType("AffineGrid theta", theta));
  if ((size.size() != 4 && size.size() != 5) || std::ranges::min(size) < 0)
    return Invalid("AffineGrid size ", ToString(size), " must be [N,C,H,W] or [N,C,D,H,W], none negative");
  const int64_t rank = std::ssize(size) - 2;
  const Shape wanted{size[0], rank, rank + 1};
  if (theta.shape == wanted) return absl::OkStatus();
  return Invalid("AffineGrid theta ", ToString(theta.shape), " must be ", ToString(wanted), " for the size ",
                 ToString(size));
}

}  // namespace

const OpDef kGridSample{.name = "grid_sample",
                        .attrs = &kAttrsType<GridSampleAttrs>,
                        .infer = InferGridSample,
                        .gradient = GridSampleGradient,
                        .signatures = GridSampleShardings,
                        .layouts = GridSampleLayouts};
const OpDef kGridSampleGrad{.name = "grid_sample_grad",
                            .attrs = &kAttrsType<GridSampleAttrs>,
                            .infer = InferGridSampleGrad,
                            .signatures = GradShardings,
                            .layouts = GradLayouts};

ValueId GridSample(Graph& graph, ValueId x, ValueId grid, const GridSampleOptions& options) {
  return graph.Add(kGridSample, {x, grid}, GridSampleAttrs{options});
}

// The grid is a sum of one small term for each axis, so only the last addition, and two reductions of its
// gradient, pass over all of it. Each coordinate is a plane, which keeps those loops long.
ValueId AffineGrid(Graph& graph, ValueId theta, const Shape& size, bool align_corners) {
  const TensorType type = graph.type(theta);
  graph.Fail(CheckAffine(type, size));
  if (!graph.status().ok()) return kNoValue;
  const int64_t rank = type.shape[1];
  const ValueId matrices = Convert(graph, theta, DType::kF32);
  const auto column = [&](int64_t index) {
    Shape shape{size[0], rank};
    shape.resize(size.size(), 1);
    return Reshape(graph, Slice(graph, matrices, {0, 0, index}, {size[0], rank, 1}), shape);
  };

  ValueId sum = column(rank);
  for (int64_t axis = 2; axis < std::ssize(size); ++axis) {
    Shape line(size.size(), 1);
    line[axis] = size[axis];
    const auto last = static_cast<double>(size[axis] - 1);
    const ValueId centres = Map(graph, {Iota(graph, line, axis)}, [&](const Scalars& index) {
      return (Cast(index[0], DType::kF32) * 2 - last) / std::max(align_corners ? last : last + 1, 1.0);
    });
    sum = Map(graph, ScalarOp::kAdd, {sum, Map(graph, ScalarOp::kMul, {column(rank + 1 - axis), centres})});
  }
  return Transpose(graph, Convert(graph, sum, type.dtype),
                   Layout::ChannelsLast(size.size()).Order(size.size()));
}

}  // namespace sluice::ops
