#include <algorithm>
#include <cmath>
#include <limits>

#include "core/ops/build.h"
#include "core/ops/ops.h"
#include "test/kernels/family.h"

namespace sluice::test {
namespace {

using enum DType;
using ops::Combine;

Shape GatheredShape(Shape x, int64_t axis, const Shape& indices) {
  x.insert(x.erase(x.begin() + axis), indices.begin(), indices.end());
  return x;
}

// Calls `visit` in order with each position in gather(x, indices) whose index is in range, and its place in
// x.
void ForEachNamed(const Shape& x, const ops::GatherAttrs& attrs, const Array& indices,
                  const std::function<void(const Shape&, const Shape&)>& visit) {
  const int64_t axis = attrs.along.axis;
  const auto whole = static_cast<double>(attrs.places.value_or(x[axis]));
  const auto start = static_cast<double>(attrs.start);
  ForEachIndex(GatheredShape(x, axis, indices.shape), [&](const Shape& i) {
    const auto after = i.begin() + axis + std::ssize(indices.shape);
    const double index = indices[Shape(i.begin() + axis, after)];
    const double here = (index < 0 ? index + whole : index) - start;
    if (here < 0 || here >= static_cast<double>(x[axis])) return;
    Shape place(i.begin(), i.begin() + axis);
    place.push_back(static_cast<int64_t>(here));
    place.insert(place.end(), after, i.end());
    visit(i, place);
  });
}

Arrays Gather(const ops::GatherAttrs& attrs, const Arrays& inputs) {
  const Array& x = inputs[0];
  Array y(x.dtype, GatheredShape(x.shape, attrs.along.axis, inputs[1].shape));
  ForEachNamed(x.shape, attrs, inputs[1], [&](const Shape& i, const Shape& place) { y[i] = x[place]; });
  return {y};
}

double Combined(Combine combine, double a, double b) {
  if (combine == Combine::kAssign) return b;
  if (combine == Combine::kMul) return a * b;
  if (combine == Combine::kAdd || std::isnan(a) || std::isnan(b)) return a + b;
  return combine == Combine::kMax ? std::max(a, b) : std::min(a, b);
}

Arrays Scatter(const ops::ScatterAttrs& attrs, const Arrays& inputs) {
  const Array& updates = inputs.back();
  const auto combine = attrs.combine;
  Array y = inputs.size() == 3 ? inputs[0] : Array(updates.dtype, attrs.shape);
  ForEachNamed(y.shape, attrs.gather, inputs.end()[-2], [&](const Shape& i, const Shape& place) {
    y[place] = Combined(combine, y[place], updates[i]);
  });
  return {y};
}

Arrays TopK(const ops::TopKAttrs& attrs, const Arrays& inputs) {
  const Array& x = inputs[0];
  Shape shape = x.shape;
  const int64_t size = std::exchange(shape.back(), attrs.count);
  Array best(kI64, shape);
  const auto key = [&](int64_t i) {
    return std::pair(std::isnan(x.values[i]), std::isnan(x.values[i]) ? 0 : x.values[i]);
  };
  for (int64_t i = 0; i < std::ssize(x.values); ++i) {
    int64_t ahead = 0;
    for (int64_t j = i / size * size; j < (i / size + 1) * size; ++j)
      ahead += key(j) > key(i) || (key(j) == key(i) && j < i) ? 1 : 0;
    if (ahead < attrs.count) best.values[i / size * attrs.count + ahead] = static_cast<double>(i % size);
  }
  return {best};
}

Arrays LastEqual(const ops::PlacesAttrs& attrs, const Arrays& inputs) {
  const auto places = static_cast<double>(attrs.places);
  const std::vector<double>& indices = inputs[0].values;
  const auto place = [&](size_t i) { return indices[i] < 0 ? indices[i] + places : indices[i]; };
  Array last(kI64, inputs[0].shape, static_cast<double>(indices.size()));
  for (size_t i = 0; i < indices.size(); ++i) {
    for (size_t j = 0; j < indices.size() && place(i) >= 0 && place(i) < places; ++j) {
      if (place(j) == place(i)) last.values[i] = static_cast<double>(j);
    }
  }
  return {last};
}

Arrays CumSum(const ops::CumSumAttrs& attrs, const Arrays& inputs) {
  const Array& x = inputs[0];
  const int64_t axis = attrs.along.axis;
  const bool reverse = attrs.reverse;
  Array y = x;
  ForEachIndex(x.shape, [&](Shape i) {
    if (i[axis] == 0) return;
    if (reverse) i[axis] = x.shape[axis] - 1 - i[axis];
    Shape previous = i;
    previous[axis] += reverse ? 1 : -1;
    y[i] += y[previous];
  });
  return {y};
}

Arrays Concat(const ops::Along& attrs, const Arrays& inputs) {
  const int64_t axis = attrs.axis;
  Shape shape = inputs[0].shape;
  shape[axis] = 0;
  for (const Array& part : inputs) shape[axis] += part.shape[axis];
  return {Generate(inputs[0].dtype, shape, [&](Shape i) {
    auto part = inputs.begin();
    for (; i[axis] >= part->shape[axis]; ++part) i[axis] -= part->shape[axis];
    return (*part)[i];
  })};
}

class IndexingCaseList : CaseList {
 public:
  std::vector<OpCase> Build() && {
    AddGathers();
    AddScatters();
    AddCumSums();
    AddConcats();
    AddTopKs();
    for (const int64_t places : {3, 200})
      Add(ops::kLastEqual, absl::StrCat(places), ops::PlacesAttrs{places}, {Indices({9, 7}, places)})
          .cpu_only = true;
    return std::move(cases_);
  }

 private:
  void AddTopKs() {
    Array odd = Any({3, 21});
    for (const size_t i : {0, 7, 30}) odd.values[i] = NAN;
    for (const size_t i : {3, 4, 50}) odd.values[i] = -HUGE_VAL;
    Add(ops::kTopK, "all", ops::TopKAttrs{21}, {odd}).cpu_only = true;
    Add(ops::kTopK, "few", ops::TopKAttrs{5}, {Any({7, 9, 300})}).cpu_only = true;
    Add(ops::kTopK, "ties", ops::TopKAttrs{9}, {Indices({4, 40}, 3)}).cpu_only = true;
  }

  // From either end of an axis, with repeats, and a few beyond it.
  Array Indices(const Shape& shape, int64_t size) {
    return RandomArray(random_, shape, kI64, static_cast<double>(-size - 1), static_cast<double>(size + 1));
  }

  // With the scatter that is its gradient.
  void AddGather(std::string_view name, const Array& x, int64_t axis, const Array& indices,
                 const Layout& layout = {}, const Layout& gathered_layout = {}) {
    Add(ops::kGather, name, ops::GatherAttrs{{axis}}, {x, indices}).layouts = {layout};
    if (x.dtype != kF32) return;
    Add(ops::kScatter, absl::StrCat("into_zeros_", name), ops::ScatterAttrs{{{axis}}, Combine::kAdd, x.shape},
        {indices, Any(GatheredShape(x.shape, axis, indices.shape))})
        .layouts = {{}, gathered_layout};
  }

  void AddGathers() {
    AddGather("embedding", Any({11, 8}), 0, Indices({5, 3}, 11));
    for (const DType dtype : {kF32, kI64, kBF16, kBool}) {
      AddGather(absl::StrCat("innermost_", NameOf(dtype)), Any({3, 2, 7}, dtype), 2, Indices({9}, 7));
    }
    AddGather("aligned_u8", Any({3, 5, 12}, kU8), 1, Indices({4}, 5));
    AddGather("scalar_index", Any({3, 4, 5}), 1, Values(kI64, {}, {-1}), Layout({2, 0, 1}), Layout({1, 0}));
    AddGather("windows", Any({2, 3, 6, 5}), 2, Indices({4, 3}, 6), last_, Layout::ChannelsLast(5));
    AddGather("channels", Any({2, 5, 3, 4}), 1, Indices({3, 2}, 5), last_, Layout({2, 0, 4, 3, 1}));
    AddGather("extreme_indices", Any({3}), 0, Values(kI64, {6}, {-0x1p63, 0x1p62, 3, -4, -3, 2}));
    AddGather("from_nothing", Any({2, 0, 3}), 1, Indices({2}, 0));
    AddGather("no_indices", Any({2, 4, 3}), 1, Indices({0}, 4));
    AddGather("many_slices", Any({7, 41, 50}), 1, Indices({73}, 41));
    AddGather("long_slices", Any({2, 12301}), 0, Values(kI64, {3}, {1, 2, 1}));

    const ops::GatherAttrs held{.places = 11, .start = 4};
    const Array tokens = Values(kI64, {9}, {3, 4, 8, 9, -2, -3, -7, -8, -0x1p63});
    Add(ops::kGather, "some_places", held, {Any({5, 4}), tokens});
    Add(ops::kScatter, "some_places", ops::ScatterAttrs{held, Combine::kAdd},
        {Any({5, 4}), tokens, Any({9, 4})})
        .smooth = false;
  }

  void AddScatters() {
    constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
    const std::pair<const char*, Combine> combines[] = {{"assign", Combine::kAssign},
                                                        {"add", Combine::kAdd},
                                                        {"mul", Combine::kMul},
                                                        {"max", Combine::kMax},
                                                        {"min", Combine::kMin}};
    for (const auto& named : combines) {
      const auto add = [&](std::string_view name, int64_t axis, Arrays inputs) -> OpCase& {
        return Add(ops::kScatter, absl::StrCat(named.first, "_", name),
                   ops::ScatterAttrs{{{axis}}, named.second}, std::move(inputs));
      };
      add("rows", 2, {Any({2, 9, 4, 3}), Indices({3, 2}, 4), Any({2, 9, 3, 2, 3})}).layouts = {last_};
      add("i64", 1, {Any({3, 5}, kI64), Indices({8}, 5), Any({3, 8}, kI64)});
      const Array indices = Values(kI64, {5}, {0, 0, 1, 1, 1});
      add("zeros", 0, {Values(kF32, {3}, {2, 3, 4}), indices, Values(kF32, {5}, {0, 5, 0, -1, 0})});
      add("nan", 0, {Values(kF32, {3}, {kNan, 3, 4}), indices, Values(kF32, {5}, {1, 5, 2, kNan, 7})});
    }
    const ops::ScatterAttrs assign{.combine = Combine::kAssign};
    Add(ops::kScatter, "scalar_index", assign, {Any({4, 3}), Values(kI64, {}, {2}), Any({3})});
    Add(ops::kScatter, "many_slices", assign, {Any({200, 70}), Indices({160}, 200), Any({160, 70})});
    Add(ops::kScatter, "many_indices", assign, {Any({900}), Indices({4500}, 900), Any({4500})}).large = true;
    Add(ops::kScatter, "long_slices", assign, {Any({3, 6200}), Values(kI64, {2}, {2, -1}), Any({2, 6200})});
  }

  void AddCumSums() {
    for (const bool reverse : {false, true}) {
      const auto add = [&](std::string_view name, const Array& x, int64_t axis) -> OpCase& {
        return Add(ops::kCumSum, absl::StrCat(name, reverse ? "_reverse" : ""),
                   ops::CumSumAttrs{{axis}, reverse}, {x});
      };
      add("rows", Any({3, 7}), 1);
      add("image", Any({2, 3, 70, 2}), 2).layouts = {last_};
      add("i64", Any({37, 5}, kI64), 0);
      add("long", Positive({12007}), 0);
      add("wide", Any({13, 1901}), 0);
    }
  }

  void AddConcats() {
    const auto add = [&](std::string_view name, DType dtype, Shape shape, int64_t axis,
                         const Shape& sizes) -> OpCase& {
      Arrays parts;
      for (const int64_t size : sizes) {
        shape[axis] = size;
        parts.push_back(Any(shape, dtype));
      }
      return Add(ops::kConcat, name, ops::Along{axis}, std::move(parts));
    };
    for (const DType dtype : {kF32, kI64, kF16, kBool})
      add(NameOf(dtype), dtype, {3, 0, 4}, 1, {0, 2, 0, 1, 5});
    add("stacked_innermost", kF32, {5, 3, 0}, 2, {1, 1, 1});
    add("channels", kF32, {2, 0, 3, 5}, 1, {8, 4, 3}).layouts = {{}, last_};
    add("hundreds", kI32, {2, 0}, 1, Shape(300, 1));
    add("large", kF32, {101, 0}, 1, {130, 3, 121});
  }

  Layout last_ = Layout::ChannelsLast(4);
};

}  // namespace

Family IndexingFamily() {
  return {{{&ops::kGather, Gather},
           {&ops::kScatter, Scatter},
           {&ops::kLastEqual, LastEqual},
           {&ops::kTopK, TopK},
           {&ops::kCumSum, CumSum},
           {&ops::kConcat, Concat}},
          [] { return IndexingCaseList().Build(); }};
}

}  // namespace sluice::test
