#include <algorithm>
#include <cmath>
#include <limits>

#include "core/ops/ops.h"
#include "core/sampling_options.h"
#include "test/kernels/family.h"

namespace sluice::test {
namespace {

Shape NearestSource(const ops::UpsampleAttrs& attrs, Shape index, const Shape& source) {
  for (const auto& [axis, step] : {std::pair{2, attrs.step_y}, std::pair{3, attrs.step_x}}) {
    const float position = static_cast<float>(index[axis]) * step;
    index[axis] = std::min(static_cast<int64_t>(std::floor(position)), source[axis] - 1);
  }
  return index;
}

Arrays Upsample(const ops::UpsampleAttrs& attrs, const Arrays& inputs) {
  Array y(inputs[0].dtype, attrs.shape);
  ForEachIndex(y.shape, [&](const Shape& i) { y[i] = inputs[0][NearestSource(attrs, i, inputs[0].shape)]; });
  return {y};
}

Arrays UpsampleGrad(const ops::UpsampleAttrs& attrs, const Arrays& inputs) {
  Array dx(inputs[0].dtype, attrs.shape);
  ForEachIndex(inputs[0].shape,
               [&](const Shape& i) { dx[NearestSource(attrs, i, dx.shape)] += inputs[0][i]; });
  return {dx};
}

using Mode = GridSampleOptions::Mode;
using Padding = GridSampleOptions::Padding;

// Keys' convolution kernel, or the triangle.
double WeightAt(Mode mode, double distance) {
  constexpr double kA = -0.75;
  const double d = std::abs(distance);
  if (mode == Mode::kBilinear) return 1 - d;
  return d <= 1 ? (kA + 2) * d * d * d - (kA + 3) * d * d + 1 : kA * (d * d * d - 5 * d * d + 8 * d - 4);
}

struct Tap {
  int64_t pixel;  // -1 outside.
  double weight;
};

// One axis of an image, as PyTorch's documentation describes it.
class Axis {
 public:
  Axis(const ops::GridSampleAttrs& attrs, int64_t size)
      : mode_(attrs.options.mode),
        padding_(attrs.options.padding),
        last_(static_cast<double>(size - 1)),
        low_(attrs.options.align_corners ? 0 : -0.5),
        span_(last_ - 2 * low_) {}

  std::vector<Tap> TapsAt(double coordinate) const {
    if (padding_ == Padding::kReflection) coordinate = std::fmod(coordinate, 4);
    if (std::isnan(coordinate)) return {{-1, coordinate}};
    double position =
        std::abs(coordinate) > 1e30 ? std::copysign(1e9, coordinate) : low_ + (coordinate + 1) / 2 * span_;
    if (mode_ != Mode::kBicubic) position = Padded(position);
    if (mode_ == Mode::kNearest) return {TapOf(std::nearbyint(position), 1)};
    std::vector<Tap> taps;
    const int reach = mode_ == Mode::kBicubic ? 2 : 1;
    for (int step = 1 - reach; step <= reach; ++step) {
      const double pixel = std::floor(position) + step;
      taps.push_back(
          TapOf(mode_ == Mode::kBicubic ? Padded(pixel) : pixel, WeightAt(mode_, pixel - position)));
    }
    return taps;
  }

 private:
  double Padded(double position) const {
    if (padding_ == Padding::kZeros) return position;
    if (padding_ == Padding::kReflection && span_ > 0)
      position = low_ + std::abs(std::remainder(position - low_, 2 * span_));
    return std::clamp(position, 0.0, last_);
  }
  Tap TapOf(double pixel, double weight) const {
    return {pixel >= 0 && pixel <= last_ ? static_cast<int64_t>(pixel) : -1, weight};
  }

  Mode mode_;
  Padding padding_;
  double last_;
  double low_;
  double span_;
};

std::vector<Tap> TapsAt(const ops::GridSampleAttrs& attrs, const Shape& image,
                        const std::vector<double>& point) {
  std::vector<Tap> taps{{0, 1}};
  for (size_t axis = 2; axis < image.size(); ++axis) {
    const std::vector<Tap> along = Axis(attrs, image[axis]).TapsAt(point[image.size() - 1 - axis]);
    for (const Tap& outer : std::exchange(taps, {})) {
      for (const Tap& inner : along) {
        const bool inside = outer.pixel >= 0 && inner.pixel >= 0;
        taps.push_back({inside ? outer.pixel * image[axis] + inner.pixel : -1, outer.weight * inner.weight});
      }
    }
  }
  return taps;
}

// The points of all samples in one sequence, and where their channels lie in x and in y.
class Points {
 public:
  Points(const Array& x, const Array& grid)
      : x_(x),
        grid_(grid),
        pixels_(ElementCount({x.shape.begin() + 2, x.shape.end()})),
        each_(ElementCount({grid.shape.begin() + 1, grid.shape.end() - 1})) {}

  int64_t count() const { return grid_.shape[0] * each_; }
  std::vector<double> Coordinates(int64_t point) const {
    const auto first = grid_.values.begin() + point * grid_.shape.back();
    return {first, first + grid_.shape.back()};
  }
  int64_t InX(int64_t point, int64_t channel) const { return Plane(point, channel) * pixels_; }
  int64_t InY(int64_t point, int64_t channel) const { return Plane(point, channel) * each_ + point % each_; }
  double Sample(int64_t point, int64_t channel, const std::vector<Tap>& taps) const {
    double sum = 0;
    for (const Tap& tap : taps)
      sum += tap.weight * (tap.pixel < 0 ? 0 : x_.values[InX(point, channel) + tap.pixel]);
    return sum;
  }

 private:
  int64_t Plane(int64_t point, int64_t channel) const { return point / each_ * x_.shape[1] + channel; }

  const Array& x_;
  const Array& grid_;
  int64_t pixels_;
  int64_t each_;
};

Shape SampledShape(const Shape& x, const Shape& grid) {
  Shape shape{x[0], x[1]};
  shape.insert(shape.end(), grid.begin() + 1, grid.end() - 1);
  return shape;
}

Arrays GridSample(const ops::GridSampleAttrs& attrs, const Arrays& inputs) {
  const Array& x = inputs[0];
  const Points points(x, inputs[1]);
  Array y(x.dtype, SampledShape(x.shape, inputs[1].shape));
  for (int64_t point = 0; point < points.count(); ++point) {
    const std::vector<Tap> taps = TapsAt(attrs, x.shape, points.Coordinates(point));
    for (int64_t c = 0; c < x.shape[1]; ++c) y.values[points.InY(point, c)] = points.Sample(point, c, taps);
  }
  return {y};
}

// The grid's gradient is a difference quotient, so no formula for it is shared with the kernels. It looks
// forward, as they do from a pixel's centre.
Arrays GridSampleGrad(const ops::GridSampleAttrs& attrs, const Arrays& inputs) {
  constexpr double kStep = 0x1p-28;
  const Array& dy = inputs[0];
  const Array& x = inputs[1];
  const Points points(x, inputs[2]);
  Array dx(x.dtype, x.shape);
  Array dgrid(inputs[2].dtype, inputs[2].shape);
  for (int64_t point = 0; point < points.count(); ++point) {
    const std::vector<double> coordinates = points.Coordinates(point);
    const std::vector<Tap> taps = TapsAt(attrs, x.shape, coordinates);
    for (int64_t c = 0; c < x.shape[1]; ++c) {
      for (const Tap& tap : taps) {
        if (tap.pixel >= 0)
          dx.values[points.InX(point, c) + tap.pixel] += tap.weight * dy.values[points.InY(point, c)];
      }
    }
    for (size_t axis = 0; attrs.grid_grad && axis < coordinates.size(); ++axis) {
      std::vector<double> moved = coordinates;
      moved[axis] += kStep;
      const std::vector<Tap> moved_taps = TapsAt(attrs, x.shape, moved);
      for (int64_t c = 0; c < x.shape[1]; ++c) {
        const double change = points.Sample(point, c, moved_taps) - points.Sample(point, c, taps);
        dgrid.values[point * coordinates.size() + axis] += dy.values[points.InY(point, c)] * change / kStep;
      }
    }
  }
  Arrays results;
  if (attrs.input_grad) results.push_back(dx);
  if (attrs.grid_grad) results.push_back(dgrid);
  return results;
}

constexpr std::pair<Mode, const char*> kModes[] = {
    {Mode::kBilinear, "bilinear"}, {Mode::kNearest, "nearest"}, {Mode::kBicubic, "bicubic"}};
constexpr std::pair<Padding, const char*> kPaddings[] = {
    {Padding::kZeros, "zeros"}, {Padding::kBorder, "border"}, {Padding::kReflection, "reflection"}};

struct Sampling {
  GridSampleOptions options;
  bool channels_last = false;
  bool planar_grid = false;
  bool input_grad = true;
  bool grid_grad = true;
  bool large = false;
  bool smooth = true;
};

class SamplingCaseList : CaseList {
 public:
  std::vector<OpCase> Build() && {
    AddUpsampling();
    AddEveryOption();
    AddGridShapes();
    AddGridTypes();
    return std::move(cases_);
  }

 private:
  void AddUpsampling() {
    const auto add = [&](std::string_view name, const Shape& x, const Shape& size, float step_y, float step_x,
                         DType dtype = DType::kF32) {
      const Shape y{x[0], x[1], size[0], size[1]};
      const Attrs steps = ops::UpsampleAttrs{.step_y = step_y, .step_x = step_x};
      for (const Layout& layout : {Layout(), Layout::ChannelsLast(4)}) {
        const std::string full_name = absl::StrCat(name, layout.row_major() ? "_planar" : "_channels_last");
        Add(ops::kUpsample, full_name, steps.WithShape(y), {Any(x, dtype)}).layouts = {layout};
        Add(ops::kUpsampleGrad, full_name, steps.WithShape(x), {Any(y, dtype)}).layouts = {layout};
      }
    };
    add("twice_wide", {2, 8, 3, 12}, {6, 24}, 0.5F, 0.5F);
    add("twice_ragged", {3, 5, 4, 7}, {8, 14}, 0.5F, 0.5F);
    add("twice_threaded", {3, 20, 9, 20}, {18, 40}, 0.5F, 0.5F);
    add("twice_in_size_only", {2, 4, 4, 4}, {8, 8}, 1 / 2.1F, 1 / 2.1F);
    add("twice_in_height_only", {1, 1, 3, 5}, {6, 15}, 0.5F, 1 / 3.0F);
    add("up_and_down", {2, 3, 3, 11}, {37, 4}, 3 / 37.0F, 11 / 4.0F);
    add("down_and_up", {2, 4, 10, 1}, {3, 5}, 1 / 0.35F, 1 / 5.0F);
    add("twice_three_channels", {2, 3, 2, 9}, {4, 18}, 0.5F, 0.5F);
    for (const DType dtype : {DType::kF16, DType::kBF16}) {
      const std::string type(NameOf(dtype));
      add("twice_wide_" + type, {2, 16, 3, 24}, {6, 48}, 0.5F, 0.5F, dtype);
      add("twice_ragged_" + type, {2, 3, 4, 12}, {8, 24}, 0.5F, 0.5F, dtype);
      // Each gradient has hundreds of terms, which 16 bits could not add up.
      add("by_twenty_" + type, {1, 8, 1, 2}, {20, 40}, 0.05F, 0.05F, dtype);
    }
  }

  // Odd multiples of 2^-10, which every product with a small size keeps exact and off the pixels' centres and
  // edges. There nearest jumps and the others have kinks.
  Array Grid(const Shape& shape, double reach) {
    Array grid = RandomArray(random_, shape, DType::kF32, -reach, reach);
    for (double& value : grid.values) value = (2 * std::floor(value * 512) + 1) / 1024;
    return grid;
  }

  // The op and its gradient.
  void AddSampling(const std::string& name, const Sampling& how, const Array& x, const Array& grid) {
    const Layout image = how.channels_last ? Layout::ChannelsLast(x.shape.size()) : Layout();
    const Layout planar = x.shape.size() == 4 ? Layout({0, 3, 1, 2}) : Layout({0, 4, 1, 2, 3});
    const auto add = [&](const OpDef& op, const Attrs& own, const Arrays& inputs) {
      OpCase& entry = Add(op, name, own, inputs);
      entry.layouts.assign(inputs.size(), image);
      entry.layouts.back() = how.planar_grid ? planar : Layout();
      entry.large = how.large;
      entry.smooth = how.smooth;
    };
    add(ops::kGridSample, ops::GridSampleAttrs{how.options}, {x, grid});
    const bool grid_grad = how.grid_grad && how.options.mode != Mode::kNearest;
    add(ops::kGridSampleGrad, ops::GridSampleAttrs{how.options, how.input_grad, grid_grad},
        {Any(SampledShape(x.shape, grid.shape), x.dtype), x, grid});
  }

  void AddEveryOption() {
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    constexpr double kHuge = 3e38F;
    const Array wild = Values(DType::kF32, {1, 2, 4, 2},
                              {kInfinity, 0.3125, -kInfinity, 0.3125, 0.3125, kHuge, -kHuge, -kInfinity, NAN,
                               0.3125, 0.3125, NAN, 0.3125, -0.3125, NAN, kInfinity});
    for (const auto& [mode, mode_name] : kModes) {
      for (const auto& [padding, padding_name] : kPaddings) {
        for (const bool aligned : {false, true}) {
          const std::string name = absl::StrCat(mode_name, "_", padding_name, aligned ? "_aligned" : "");
          const GridSampleOptions options{mode, padding, aligned};
          AddSampling(name, {.options = options, .channels_last = aligned}, Any({2, 3, 2, 5}),
                      Grid({2, 3, 7, 2}, aligned ? 6 : 2));
          AddSampling(name + "_far_outside", {.options = options}, Any({1, 1, 13, 22}),
                      Grid({1, 6, 9, 2}, 3));
          if (mode != Mode::kBicubic) {
            AddSampling(name + "_volume",
                        {.options = options, .channels_last = !aligned, .planar_grid = aligned},
                        Any({2, 2, 3, 2, 4}), Grid({2, 2, 3, 3, 3}, 1.5));
          }
          // A difference quotient cannot move the huge coordinates.
          AddSampling(name + "_not_finite", {.options = options, .grid_grad = false, .smooth = false},
                      Any({1, 1, aligned ? 1 : 3, 4}), wild);
        }
      }
    }
  }

  void AddGridShapes() {
    const GridSampleOptions cubic{Mode::kBicubic, Padding::kReflection};
    for (const bool last : {false, true}) {
      const auto add = [&](std::string_view name, Sampling how, const Shape& x, const Shape& grid) {
        how.channels_last = last;
        AddSampling(absl::StrCat(name, last ? "_channels_last" : "_planar"), how, Any(x), Grid(grid, 1.25));
      };
      add("one_channel", {.planar_grid = last}, {3, 1, 5, 6}, {3, 11, 13, 2});
      add("two_narrow_blocks", {.planar_grid = !last}, {1, 7, 5, 3}, {1, 3, 6, 2});
      add("three_wide_blocks", {}, {2, 38, 3, 5}, {2, 2, 5, 2});
      add("only_input", {.grid_grad = false}, {2, 4, 3, 3}, {2, 2, 2, 2});
      add("only_grid", {.options = cubic, .input_grad = false}, {2, 16, 3, 3}, {2, 2, 2, 2});
      add("one_pixel", {.options = cubic, .grid_grad = false}, {2, 2, 1, 1}, {2, 2, 2, 2});
      add("sparse", {}, {2, 18, 9, 10}, {2, 2, 3, 2});
      add("sparse_one_channel", {}, {2, 1, 9, 10}, {2, 1, 5, 2});
      add("threads_share_a_sample", {.large = true}, {1, 19, 12, 13}, {1, 20, 21, 2});
      add("threads_share_the_last_sample", {.large = true}, {4, 3, 17, 17}, {4, 40, 40, 2});
      add("threads_share_a_sparse_grid", {.large = true}, {1, 9, 50, 50}, {1, 15, 20, 2});
    }
    AddSampling("no_points", {}, Any({2, 2, 3, 3}), Grid({2, 0, 2, 2}, 1));
    AddSampling("no_channels", {}, Any({2, 0, 3, 3}), Grid({2, 2, 2, 2}, 1));
    // What is outside is 0, not 0 times a pixel.
    AddSampling("infinite_pixels", {.smooth = false}, Array(DType::kF32, {1, 2, 2, 2}, INFINITY),
                Array(DType::kF32, {1, 1, 2, 2}, 5));

    // The sums of the image's gradient must cope with any magnitude in each sample.
    const double scales[] = {1e-30, 1e30, INFINITY};
    for (size_t i = 0; i < std::size(scales); ++i) {
      AddSampling(absl::StrCat("extreme_", i), {.grid_grad = false}, Any({1, 2, 4, 4}),
                  Grid({1, 3, 3, 2}, 0.7));
      std::vector<double>& dy = cases_.back().inputs[0].values;
      for (size_t k = 0; k < (std::isinf(scales[i]) ? 1 : dy.size()); ++k)
        dy[k] = static_cast<float>(dy[k] * scales[i]);
    }
  }

  void AddGridTypes() {
    for (const DType dtype : {DType::kF16, DType::kBF16}) {
      const std::string type(NameOf(dtype));
      for (const int64_t channels : {1, 21}) {
        for (const bool last : {false, true}) {
          Array grid = Grid({2, 9, 9, 2}, 1.25);
          if (last) {
            // Odd multiples of 2^-7, which both types hold.
            for (double& value : grid.values) value = (2 * std::floor(value * 64) + 1) / 128;
            grid.dtype = dtype;
          }
          AddSampling(absl::StrCat(type, "_by_", channels, last ? "_channels_last" : "_planar_f32_grid"),
                      {.channels_last = last, .smooth = false}, Any({2, channels, 3, 3}, dtype), grid);
        }
      }
    }
  }
};

}  // namespace

Family SamplingFamily() {
  return {{{&ops::kUpsample, Upsample},
           {&ops::kUpsampleGrad, UpsampleGrad},
           {&ops::kGridSample, GridSample},
           {&ops::kGridSampleGrad, GridSampleGrad}},
          [] { return SamplingCaseList().Build(); }};
}

}  // namespace sluice::test
