#include "core/ops/norm.h"

#include <cmath>
#include <span>

#include "test/kernels/family.h"

namespace sluice::test {
namespace {

using enum DType;
using RowView = std::span<const double>;

// Calls `visit` with each row's first element, its xhat, and what its deviations were divided by.
void ForEachRow(const ops::RowNormAttrs& attrs, const Array& x,
                const std::function<void(size_t, RowView, double)>& visit) {
  const auto width = static_cast<size_t>(x.shape.back());
  const auto n = static_cast<double>(width);
  for (size_t first = 0; first < x.values.size(); first += width) {
    const RowView row = RowView(x.values).subspan(first, width);
    double sum = 0;
    for (const double value : row) sum += value;
    const double mean = attrs.centered ? sum / n : 0;
    double squares = 0;
    for (const double value : row) squares += (value - mean) * (value - mean);
    const double deviation = std::sqrt(squares / n + attrs.eps);
    std::vector<double> xhat(width);
    for (size_t i = 0; i < width; ++i) xhat[i] = (row[i] - mean) / deviation;
    visit(first, xhat, deviation);
  }
}

Arrays Norm(const ops::RowNormAttrs& attrs, const Arrays& inputs) {
  Array y = inputs[0];
  ForEachRow(attrs, inputs[0], [&](size_t first, RowView xhat, double /*deviation*/) {
    for (size_t i = 0; i < xhat.size(); ++i)
      y.values[first + i] = xhat[i] * inputs[1].values[i] + inputs[2].values[i];
  });
  return {y};
}

Arrays NormGrad(const ops::RowNormAttrs& attrs, const Arrays& inputs) {
  const std::vector<double>& gamma = inputs[2].values;
  Array dx = inputs[1];
  Array dgamma(kF32, inputs[2].shape);
  Array dbeta = dgamma;
  ForEachRow(attrs, inputs[1], [&](size_t first, RowView xhat, double deviation) {
    const RowView dy = RowView(inputs[0].values).subspan(first, xhat.size());
    double through_mean = 0;
    double through_variance = 0;
    for (size_t i = 0; i < xhat.size(); ++i) {
      dgamma.values[i] += dy[i] * xhat[i];
      dbeta.values[i] += dy[i];
      through_mean += attrs.centered ? dy[i] * gamma[i] : 0;
      through_variance += dy[i] * gamma[i] * xhat[i];
    }
    for (size_t i = 0; i < xhat.size(); ++i) {
      const double shared = (through_mean + xhat[i] * through_variance) / static_cast<double>(xhat.size());
      dx.values[first + i] = (dy[i] * gamma[i] - shared) / deviation;
    }
  });
  return {dx, dgamma, dbeta};
}

class NormCaseList : CaseList {
 public:
  std::vector<OpCase> Build() && {
    for (const bool centered : {false, true}) {
      centered_ = centered;
      AddBoth("sequences", Any({4, 3, 20}));
      AddBoth("odd", Any({6, 37}));
      AddBoth("f16", Any({5, 24}, kF16));
      AddBoth("bf16", Any({3, 2, 19}, kBF16));
      AddBoth("constant", Array(kF32, {2, 7}, centered != 0 ? 0.75 : 0));
    }
    AddBoth("one_row", Any({9}));
    AddBoth("no_rows", Any({2, 0, 5}));
    AddBoth("no_columns", Any({3, 0}));
    AddBoth("far_from_zero", RandomArray(random_, {3, 300}, kF32, 9999, 10001), /*smooth=*/false);
    AddBoth("nan", Values(kF32, {2, 3}, {1, NAN, 2, 3, 4, 7}), /*smooth=*/false);
    AddBoth("wide", Any({5, 4100}), true, /*large=*/true);
    AddBoth("wide_bf16", Any({2, 8216}, kBF16), true, /*large=*/true);
    AddBoth("wide_odd", Any({3, 1031}), true, /*large=*/true);
    AddBoth("two_warps", Any({7, 600}), true, /*large=*/true);
    AddBoth("rows_in_turn", Any({267, 513}, kF16), true, /*large=*/true);
    AddBoth("many_rows", Any({2100, 12}), true, /*large=*/true);
    return std::move(cases_);
  }

 private:
  void AddBoth(std::string_view name, const Array& x, bool smooth = true, bool large = false) {
    const std::string full = absl::StrCat(centered_ ? "layer_" : "rms_", name);
    const ops::RowNormAttrs attrs{1e-3, centered_};
    const Array gamma = Any({x.shape.back()});
    OpCase& forward = Add(ops::kRowNorm, full, attrs, {x, gamma, Any(gamma.shape)});
    forward.smooth = smooth;
    forward.large = large;
    Add(ops::kRowNormGrad, full, attrs, {Any(x.shape, x.dtype), x, gamma}).large = large;
  }

  bool centered_ = false;
};

}  // namespace

Family NormFamily() {
  return {{{&ops::kRowNorm, Norm}, {&ops::kRowNormGrad, NormGrad}}, [] { return NormCaseList().Build(); }};
}

}  // namespace sluice::test
