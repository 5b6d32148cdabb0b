// RoiAlign: each bin of a region is pooled from bilinear samples of the image.
#include <algorithm>
#include <cmath>

#include "job/onnx/call.h"

namespace sluice::onnx {
namespace {

constexpr int64_t kMostSamplesInBin = 1 << 10;  // Along one axis.

// Where the samples lie along one axis of the image. Each is [regions,bins,samples] with further axes of size
// 1, so that the two axes' broadcast to [regions,rows,columns,samples down,samples across,1].
struct BinSamples {
  ValueIds places;   // The two neighbours,
  ValueIds weights;  // and their shares, which are 0 outside the image.
  ValueId counts = kNoValue;
  ValueId used = kNoValue;  // The regions may differ in their counts.
};

class RegionAxis {
 public:
  // `axis` is 0 for the rows.
  RegionAxis(const Call& call, int64_t axis)
      : call_(call), axis_(axis), bins_(call.Int(axis == 0 ? "output_height" : "output_width", 1)) {}

  absl::StatusOr<BinSamples> Sample() const {
    Graph& graph = call_.graph();
    ASSIGN_OR_RETURN(const int64_t most, MostSamples());
    const auto corner = [&](int64_t column) {
      return call_.Reshape(ops::Part(graph, call_.input(1), 1, column, 1), Along(0, 6, call_.shape(1)[0]));
    };
    const ValueIds operands{corner(1 - axis_), corner(3 - axis_),
                            ops::Iota(graph, Along(1 + axis_, 6, bins_), 0),
                            ops::Iota(graph, Along(3 + axis_, 6, most), 0)};
    const ValueIds all =
        ops::MapMany(graph, operands, [&](ExprBuilder&, const Scalars& x) { return Place(x); });
    const ValueId counts =
        call_.Map({operands[0], operands[1]}, [&](const Scalars& x) { return Count(BinSize(x)); });
    return BinSamples{{all[0], all[1]}, {all[2], all[3]}, counts, all[4]};
  }

 private:
  bool centred() const { return call_.Text("coordinate_transformation_mode") == "half_pixel"; }
  double scale() const { return call_.Float("spatial_scale", 1); }

  Scalar BinSize(const Scalars& ends) const {
    const Scalar size = ends[1] * scale() - ends[0] * scale();
    return (centred() ? size : Apply(ScalarOp::kMax, size, size.Like(1))) / static_cast<double>(bins_);
  }

  Scalar Count(Scalar bin_size) const {
    const int64_t ratio = call_.Int("sampling_ratio");
    if (ratio > 0) return bin_size.Like(static_cast<double>(ratio));
    return Apply(ScalarOp::kRelu, -Apply(ScalarOp::kFloor, -bin_size));
  }

  absl::StatusOr<int64_t> MostSamples() const {
    auto most = static_cast<double>(call_.Int("sampling_ratio"));
    if (most <= 0) {
      ASSIGN_OR_RETURN(const Tensor regions, call_.Values(1, "with a sampling_ratio of 0, the regions"));
      most = 1;
      for (int64_t first = 1 - axis_; first < regions.size(); first += 4) {
        // With one to spare for the rounding.
        const double size =
            (regions.At(first + 2) - regions.At(first)) * scale() / static_cast<double>(bins_);
        most = std::max(most, std::ceil(size * (1 + 1e-4)));
      }
    }
    if (most > kMostSamplesInBin)
      return Invalid("a bin has ", most, " samples along an axis, but may have at most ", kMostSamplesInBin);
    return static_cast<int64_t>(most);
  }

  // From the region's ends, the bin and the sample.
  Scalars Place(const Scalars& x) const {
    using enum ScalarOp;
    const auto size = static_cast<double>(call_.shape(0)[2 + axis_]);
    const Scalar bin = BinSize(x);
    const Scalar sample = Cast(x[3], DType::kF32);
    const Scalar used = sample < Count(bin);
    const Scalar position = x[0] * scale() - (centred() ? 0.5 : 0) + Cast(x[2], DType::kF32) * bin +
                            (sample + 0.5) * bin / Apply(kMax, Count(bin), bin.Like(1));
    const Scalar counts = Cast(
        Select(position < -1, -1 <= position, Select(position <= size, used, position <= size)), DType::kF32);
    const Scalar inside = Apply(kMin, Apply(kRelu, position), position.Like(size - 1));
    const Scalar low = Apply(kFloor, inside);
    return {Cast(low, DType::kI64), Cast(Apply(kMin, low + 1, low.Like(size - 1)), DType::kI64),
            (1 - (inside - low)) * counts, (inside - low) * counts, used};
  }

  const Call& call_;
  int64_t axis_;
  int64_t bins_;
};

Lowered RoiAlign(Call& call) {
  const Shape image = call.shape(0);
  const int64_t regions = call.rank(2) == 1 ? call.shape(2)[0] : -1;
  if (image.size() != 4 || call.shape(1) != Shape{regions, 4} || image[2] * image[3] == 0) {
    return Invalid("the inputs are ", ToString(image), ", ", ToString(call.shape(1)), " and ",
                   ToString(call.shape(2)), ", but must be [N,C,H,W], [regions,4] and [regions]");
  }
  Graph& graph = call.graph();
  RETURN_IF_ERROR(call.CheckIndices(2, {image[0]}));
  ASSIGN_OR_RETURN(const BinSamples rows, RegionAxis(call, 0).Sample());
  ASSIGN_OR_RETURN(const BinSamples columns, RegionAxis(call, 1).Sample());
  const ValueId pixels = call.Reshape(ops::Transpose(graph, call.input(0), {0, 2, 3, 1}),
                                      {image[0] * image[2] * image[3], image[1]});
  const ValueId samples = call.Reshape(call.input(2), Along(0, 6, regions));
  // ONNX's maximum is of the weighted neighbours, not of their sums.
  const bool averages = call.Text("mode") == "avg";
  ValueId pooled = kNoValue;
  for (const size_t corner : {0, 1, 2, 3}) {
    const ValueId places =
        call.Map({samples, rows.places[corner / 2], columns.places[corner % 2]}, [&](const Scalars& n) {
          return (n[0] * static_cast<double>(image[2]) + n[1]) * static_cast<double>(image[3]) + n[2];
        });
    RETURN_IF_ERROR(graph.status());
    const ValueId neighbours =
        ops::Gather(graph, pixels, call.Reshape(places, Sizes(graph.shape(places), 0, 5)), 0);
    const ValueId weights =
        ops::Map(graph, ScalarOp::kMul, {rows.weights[corner / 2], columns.weights[corner % 2]});
    pooled = call.Map({neighbours, weights, pooled}, [&](const Scalars& x) {
      return corner == 0 ? x[0] * x[1] : Apply(averages ? ScalarOp::kAdd : ScalarOp::kMax, x[2], x[0] * x[1]);
    });
  }
  if (!averages) {
    pooled = call.Map({pooled, rows.used, columns.used}, [](const Scalars& x) {
      return Select(Select(x[1], x[2], x[1]), x[0], x[0].Like(Lowest(DType::kF32)));
    });
  }
  pooled = ops::Reduce(graph, averages ? ops::kReduceSum : ops::kReduceMax, pooled, {3, 4});
  pooled = call.Map({pooled, rows.counts, columns.counts}, [&](const Scalars& x) {
    const Scalar count = x[1] * x[2];
    return averages ? x[0] / Apply(ScalarOp::kMax, count, count.Like(1)) : Select(count == 0, count, x[0]);
  });
  const Shape bins{regions, call.Int("output_height", 1), call.Int("output_width", 1), image[1]};
  return ValueIds{ops::Transpose(graph, call.Reshape(pooled, bins), {0, 3, 1, 2})};
}

}  // namespace

std::vector<Operator> RegionOperators() {
  return {{"RoiAlign", "xnn", RoiAlign,
           "coordinate_transformation_mode=half_pixel|output_half_pixel mode=avg|max output_height:i "
           "output_width:i "
           "sampling_ratio:i spatial_scale:f",
           1, kWidens}};
}

}  // namespace sluice::onnx
