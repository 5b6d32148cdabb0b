#include <algorithm>
#include <cmath>

#include "core/ops/ops.h"
#include "test/kernels/family.h"

namespace sluice::test {
namespace {

Shape NearestSource(const Attrs& attrs, Shape index, const Shape& source) {
  for (const auto& [axis, name] : {std::pair{2, "step_y"}, std::pair{3, "step_x"}}) {
    const float position = static_cast<float>(index[axis]) * static_cast<float>(attrs.Float(name));
    index[axis] = std::min(static_cast<int64_t>(std::floor(position)), source[axis] - 1);
  }
  return index;
}

Arrays Upsample(const Attrs& attrs, const Arrays& inputs) {
  Array y(DType::kF32, attrs.Ints("shape"));
  ForEachIndex(y.shape, [&](const Shape& i) { y[i] = inputs[0][NearestSource(attrs, i, inputs[0].shape)]; });
  return {y};
}

Arrays UpsampleGrad(const Attrs& attrs, const Arrays& inputs) {
  Array dx(DType::kF32, attrs.Ints("shape"));
  ForEachIndex(inputs[0].shape,
               [&](const Shape& i) { dx[NearestSource(attrs, i, dx.shape)] += inputs[0][i]; });
  return {dx};
}

class Cases : CaseList {
 public:
  std::vector<OpCase> Build() && {
    AddUpsampling();
    return std::move(cases_);
  }

 private:
  void AddUpsampling() {
    const auto add = [&](std::string_view name, const Shape& x, const Shape& size, float step_y,
                         float step_x) {
      const Shape y{x[0], x[1], size[0], size[1]};
      const Attrs steps{{"step_y", double{step_y}}, {"step_x", double{step_x}}};
      for (const Layout& layout : {Layout(), Layout::ChannelsLast(4)}) {
        const std::string full_name = absl::StrCat(name, layout.row_major() ? "_planar" : "_channels_last");
        Add(ops::kUpsample, full_name, steps.With("shape", y), {Any(x)}).layouts = {layout};
        Add(ops::kUpsampleGrad, full_name, steps.With("shape", x), {Any(y)}).layouts = {layout};
      }
    };
    add("twice_wide", {2, 8, 3, 12}, {6, 24}, 0.5F, 0.5F);
    add("twice_ragged", {3, 5, 4, 7}, {8, 14}, 0.5F, 0.5F);
    add("twice_threaded", {3, 20, 9, 20}, {18, 40}, 0.5F, 0.5F);
    add("twice_in_size_only", {2, 4, 4, 4}, {8, 8}, 1 / 2.1F, 1 / 2.1F);
    add("twice_in_height_only", {1, 1, 3, 5}, {6, 15}, 0.5F, 1 / 3.0F);
    add("up_and_down", {2, 3, 3, 11}, {37, 4}, 3 / 37.0F, 11 / 4.0F);
    add("down_and_up", {2, 4, 10, 1}, {3, 5}, 1 / 0.35F, 1 / 5.0F);
  }
};

}  // namespace

Family SamplingFamily() {
  return {{{&ops::kUpsample, Upsample}, {&ops::kUpsampleGrad, UpsampleGrad}}, [] { return Cases().Build(); }};
}

}  // namespace sluice::test
