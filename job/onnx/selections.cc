// Operators whose results' sizes depend on values. They are computed on the host, so those must be known.
#include <algorithm>
#include <array>

#include "job/onnx/call.h"

namespace sluice::onnx {
namespace {

constexpr std::string_view kDecidesSize = "its input, whose values decide the size of its result,";

// The row-major places of the elements of input `i` that are not 0.
absl::StatusOr<Shape> TruePlaces(const Call& call, size_t i) {
  ASSIGN_OR_RETURN(const Tensor given, call.Values(i, kDecidesSize));
  const Tensor flags = given.Cast(DType::kBool);
  Shape places;
  for (int64_t place = 0; const bool flag : flags.values<bool>()) {
    if (flag) places.push_back(place);
    ++place;
  }
  return places;
}

Lowered NonZero(Call& call) {
  ASSIGN_OR_RETURN(Shape places, TruePlaces(call, 0));
  const Shape shape = call.shape(0);
  const Tensor indices(DType::kI64, {call.rank(0), std::ssize(places)});
  for (size_t axis = shape.size(); axis-- > 0;) {
    for (size_t i = 0; i < places.size(); ++i) {
      indices.values<int64_t>()[axis * places.size() + i] = places[i] % shape[axis];
      places[i] /= shape[axis];
    }
  }
  return ValueIds{call.Constant(indices)};
}

Lowered Compress(Call& call) {
  const bool flat = !call.Has("axis");
  ASSIGN_OR_RETURN(const int64_t axis, flat ? 0 : call.Axis(call.Int("axis")));
  const int64_t size = flat ? ElementCount(call.shape(0)) : call.shape(0)[axis];
  ASSIGN_OR_RETURN(const Shape places, TruePlaces(call, 1));
  if (call.rank(1) != 1 || (!places.empty() && places.back() >= size))
    return Invalid("the condition ", ToString(call.shape(1)), " must be a vector that chooses among ", size,
                   " elements");
  const ValueId x = flat ? call.Reshape(call.input(0), {size}) : call.input(0);
  return ValueIds{
      ops::Gather(call.graph(), x, call.Constant(Tensor::Of({std::ssize(places)}, places)), axis)};
}

struct Rectangle {
  Rectangle(const float* box, bool centred) {
    for (const size_t i : {0, 1}) {
      low[i] = centred ? box[i] - box[i + 2] / 2 : std::min(box[i], box[i + 2]);
      high[i] = centred ? box[i] + box[i + 2] / 2 : std::max(box[i], box[i + 2]);
    }
  }

  float Area() const { return (high[0] - low[0]) * (high[1] - low[1]); }

  // By more than this share of their union.
  bool Overlaps(const Rectangle& other, float share) const {
    float common = 1;
    for (const size_t i : {0, 1})
      common *= std::max(std::min(high[i], other.high[i]) - std::max(low[i], other.low[i]), 0.0F);
    return common > 0 && common / (Area() + other.Area() - common) > share;
  }

  std::array<float, 2> low{};
  std::array<float, 2> high{};
};

// The boxes whose scores are above `least`, from the best on.
Shape Candidates(std::span<const float> scores, double least) {
  Shape boxes;
  for (int64_t box = 0; box < std::ssize(scores); ++box) {
    if (scores[box] > least) boxes.push_back(box);
  }
  std::ranges::stable_sort(boxes, std::greater(), [&](int64_t box) { return scores[box]; });
  return boxes;
}

Lowered NonMaxSuppression(Call& call) {
  const Shape shape = call.shape(1);
  if (shape.size() != 3 || call.shape(0) != Shape{shape[0], shape[2], 4})
    return Invalid("the boxes are ", ToString(call.shape(0)), " and the scores ", ToString(shape),
                   ", but must be [N,boxes,4] and [N,classes,boxes]");
  ASSIGN_OR_RETURN(const Tensor boxes, call.Values(0, kDecidesSize));
  ASSIGN_OR_RETURN(const Tensor scores, call.Values(1, kDecidesSize));
  ASSIGN_OR_RETURN(const double most, call.Number(2, "the most boxes of a class", 0));
  ASSIGN_OR_RETURN(const double share, call.Number(3, "the overlap's threshold", 0));
  ASSIGN_OR_RETURN(const double least, call.Number(4, "the scores' threshold", Lowest(DType::kF32)));
  const bool centred = call.Int("center_point_box") != 0;
  Shape chosen;
  for (int64_t row = 0; shape[2] > 0 && row < shape[0] * shape[1]; ++row) {
    const int64_t sample = row / shape[1];
    std::vector<Rectangle> kept;
    for (const int64_t box : Candidates(scores.values<float>().subspan(row * shape[2], shape[2]), least)) {
      if (static_cast<double>(kept.size()) >= most) break;
      const Rectangle own(&boxes.values<float>()[(sample * shape[2] + box) * 4], centred);
      if (std::ranges::any_of(
              kept, [&](const Rectangle& better) { return better.Overlaps(own, static_cast<float>(share)); }))
        continue;
      kept.push_back(own);
      chosen.insert(chosen.end(), {sample, row % shape[1], box});
    }
  }
  return ValueIds{call.Constant(Tensor::Of({std::ssize(chosen) / 3, 3}, chosen))};
}

}  // namespace

std::vector<Operator> SelectionOperators() {
  return {
      {"Compress", "xs", Compress, "axis:i"},
      {"NonMaxSuppression", "ss|eee", NonMaxSuppression, "center_point_box:i", 1, kWidens},
      {"NonZero", "s", NonZero},
  };
}

}  // namespace sluice::onnx
