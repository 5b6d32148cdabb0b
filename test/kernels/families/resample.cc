// Resampling by tables.
#include <algorithm>
#include <ranges>

#include "core/graph/graph.h"
#include "core/ops/ops.h"
#include "test/kernels/family.h"

namespace sluice::test {
namespace {

Arrays Resampled(const Arrays& inputs) {
  const Array& x = inputs[0];
  const Array& rows = inputs[1];
  const Array& columns = inputs[2];
  return {Generate(x.dtype, {x.shape[0], x.shape[1], rows.shape[0], columns.shape[0]}, [&](const Shape& i) {
    double sum = 0;
    ForEachIndex({rows.shape[1] - 1, columns.shape[1] - 1}, [&](const Shape& tap) {
      const double weight = rows[{i[2], 1 + tap[0]}] * columns[{i[3], 1 + tap[1]}];
      const Shape source{i[0], i[1], static_cast<int64_t>(rows[{i[2], 0}]) + tap[0],
                         static_cast<int64_t>(columns[{i[3], 0}]) + tap[1]};
      if (weight != 0) sum += weight * x[source];
    });
    return sum;
  })};
}

class ResampleCaseList : CaseList {
 public:
  std::vector<OpCase> Build() && {
    AddBoth("larger", Any({2, 8, 3, 4}), 7, 9, 2);
    AddBoth("smaller", Any({3, 5, 9, 8}), 4, 3, 4);
    AddBoth("one_tap", Any({2, 3, 2, 5}), 3, 4, 1);
    AddBoth("five_taps", Any({1, 20, 6, 7}), 2, 5, 5);
    AddBoth("f16", Any({2, 16, 3, 3}, DType::kF16), 5, 4, 2);
    AddBoth("bf16", Any({2, 7, 4, 3}, DType::kBF16), 2, 6, 3);
    AddBoth("no_samples", Any({0, 4, 3, 3}), 2, 2, 2);
    AddBuilt();
    return std::move(cases_);
  }

 private:
  // With some weights of 0.
  Array Table(int64_t results, int64_t sources, int64_t taps) {
    Array table = Any({results, 1 + taps});
    for (int64_t i = 0; i < results; ++i) {
      table[{i, 0}] = static_cast<double>(random_() % (sources - taps + 1));
      if (i % 3 == 1) table[{i, 1 + i % taps}] = 0;
    }
    return table;
  }

  // With the builder's tables, which the gradient needs.
  void AddBuilt() {
    Arrays inputs{Any({2, 3, 4, 3})};
    Graph graph;
    ops::Resample(graph, graph.NewValue({DType::kF32, inputs[0].shape}),
                  {{{0, 0.5}, {2, 0.25}}, {}, {{2, 1}, {2, 1}}},
                  {{{0, 1}}, {{0, 0.5}, {1, 0.5}}, {{1, 2}}, {{2, -1}}});
    for (const ValueId table : graph.nodes[0].inputs | std::views::drop(1)) {
      const Tensor values = std::ranges::find(graph.constants, table, &GraphConstant::value)->tensor;
      inputs.push_back(Values(DType::kF32, values.shape(),
                              {values.values<float>().begin(), values.values<float>().end()}));
    }
    Add(ops::kResample, "built", {}, inputs);
  }

  void AddBoth(std::string_view name, const Array& x, int64_t height, int64_t width, int64_t taps) {
    const Arrays inputs{x, Table(height, x.shape[2], taps), Table(width, x.shape[3], taps),
                        Table(x.shape[2], height, 1), Table(x.shape[3], width, 1)};
    // These are not each other's transposes.
    Add(ops::kResample, name, {}, inputs).smooth = false;
    OpCase& last = Add(ops::kResample, absl::StrCat(name, "_channels_last"), {}, inputs);
    last.smooth = false;
    last.layouts = {Layout::ChannelsLast(4)};
  }
};

}  // namespace

Family ResampleFamily() {
  return {{{&ops::kResample, Resampled}}, [] { return ResampleCaseList().Build(); }};
}

}  // namespace sluice::test
