// Group norm and its gradient.
#include <cmath>

#include "core/ops/norm.h"
#include "test/kernels/family.h"

namespace sluice::test {
namespace {

// The mean of `value` over each element's group, as a function of that element's index.
std::function<double(const Shape&)> GroupMeans(const ops::GroupNormAttrs& attrs, const Shape& shape,
                                               const std::function<double(const Shape&)>& value) {
  const auto group_of = [width = shape[1] / attrs.groups](const Shape& i) {
    return Shape{i[0], i[1] / width};
  };
  Array means(DType::kF64, {shape[0], attrs.groups});
  const int64_t count = ElementCount({shape.begin() + 1, shape.end()}) / attrs.groups;
  ForEachIndex(shape, [&](const Shape& i) { means[group_of(i)] += value(i) / static_cast<double>(count); });
  return [=](const Shape& i) { return means[group_of(i)]; };
}

struct Standardized {
  Standardized(const ops::GroupNormAttrs& attrs, const Array& x) {
    const auto mean = GroupMeans(attrs, x.shape, [&](const Shape& i) { return x[i]; });
    const auto variance =
        GroupMeans(attrs, x.shape, [&](const Shape& i) { return std::pow(x[i] - mean(i), 2); });
    deviation =
        Generate(x.dtype, x.shape, [&](const Shape& i) { return std::sqrt(variance(i) + attrs.eps); });
    xhat = Generate(x.dtype, x.shape, [&](const Shape& i) { return (x[i] - mean(i)) / deviation[i]; });
  }

  Array deviation;
  Array xhat;
};

Arrays GroupNorm(const ops::GroupNormAttrs& attrs, const Arrays& inputs) {
  const Array xhat = Standardized(attrs, inputs[0]).xhat;
  return {Generate(xhat.dtype, xhat.shape, [&](const Shape& i) {
    return xhat[i] * inputs[1].values[i[1]] + inputs[2].values[i[1]];
  })};
}

Arrays GroupNormGrad(const ops::GroupNormAttrs& attrs, const Arrays& inputs) {
  const Array& dy = inputs[0];
  const Standardized x(attrs, inputs[1]);
  const auto dxhat = [&](const Shape& i) { return dy[i] * inputs[2].values[i[1]]; };
  const auto mean = GroupMeans(attrs, dy.shape, dxhat);
  const auto projection = GroupMeans(attrs, dy.shape, [&](const Shape& i) { return dxhat(i) * x.xhat[i]; });
  Array dgamma(DType::kF32, {dy.shape[0], dy.shape[1]});
  Array dbeta = dgamma;
  ForEachIndex(dy.shape, [&](const Shape& i) {
    dgamma[{i[0], i[1]}] += dy[i] * x.xhat[i];
    dbeta[{i[0], i[1]}] += dy[i];
  });
  return {Generate(dy.dtype, dy.shape,
                   [&](const Shape& i) {
                     return (dxhat(i) - mean(i) - x.xhat[i] * projection(i)) / x.deviation[i];
                   }),
          dgamma, dbeta};
}

class GroupNormCaseList : CaseList {
 public:
  std::vector<OpCase> Build() && {
    AddPair("image", Any({3, 16, 3, 2}), 2);
    AddPair("odd", Any({2, 21, 5}), 7);
    AddPair("instances", Any({2, 17, 2, 3}), 17);
    AddPair("matrix", Any({5, 20}), 1);
    AddPair("f16", Any({2, 32, 3, 3}, DType::kF16), 2);
    AddPair("bf16", Any({2, 24, 7}, DType::kBF16), 3);
    AddPair("odd_bf16", Any({2, 18, 7}, DType::kBF16), 3);
    AddPair("no_samples", Any({0, 16, 3}), 4);
    AddPair("no_pixels", Any({2, 16, 0}), 4);
    AddPair("far_from_zero", RandomArray(random_, {2, 16, 40}, DType::kF32, 9999, 10001), 2,
            /*smooth=*/false);
    AddPair("many_pixels", Any({3, 24, 23, 19}), 2);
    AddPair("one_large_sample", Any({1, 24, 37, 29}), 3);
    AddPair("wide_group", Any({2, 2102, 3}), 2);
    return std::move(cases_);
  }

 private:
  void AddPair(std::string_view name, const Array& x, int64_t groups, bool smooth = true) {
    const ops::GroupNormAttrs attrs{groups, 1e-3};
    const Array gamma = Any({x.shape[1]});
    Add(ops::kGroupNorm, name, attrs, {x, gamma, Any(gamma.shape)}).smooth = smooth;
    Add(ops::kGroupNormGrad, name, attrs, {Any(x.shape, x.dtype), x, gamma});
  }
};

}  // namespace

Family GroupNormFamily() {
  return {{{&ops::kGroupNorm, GroupNorm}, {&ops::kGroupNormGrad, GroupNormGrad}},
          [] { return GroupNormCaseList().Build(); }};
}

}  // namespace sluice::test
