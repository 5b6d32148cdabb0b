#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>

#include "core/ops/ops.h"
#include "test/kernels/family.h"

namespace sluice::test {
namespace {

// Any inputs after the first two are added.
Arrays MatMul(const ops::MatMulAttrs& attrs, const Arrays& inputs) {
  const size_t batch_axes = inputs[0].shape.size() - 2;
  const auto operand = [&](size_t i, bool transposed) {
    Shape order = Layout().Order(batch_axes + 2);
    std::swap(order[batch_axes], order.back());
    return transposed ? Reference(ops::kTranspose, ops::TransposeAttrs{order}, {inputs[i]})[0] : inputs[i];
  };
  const Array a = operand(0, attrs.transposes.a);
  const Array b = operand(1, attrs.transposes.b);
  const bool relu = attrs.epilogue.relu;
  const int64_t rows = a.shape[batch_axes];
  const int64_t depth = a.shape.back();
  const int64_t columns = b.shape.back();
  Shape shape = a.shape;
  shape.back() = columns;
  int64_t next = 0;
  Arrays results{Generate(attrs.rounding.f32_result ? DType::kF32 : a.dtype, shape, [&](const Shape& index) {
    const int64_t row = next++ / columns;  // Over the whole batch.
    double sum = 0;
    for (int64_t k = 0; k < depth; ++k)
      sum += a.values[row * depth + k] * b.values[(row / rows * depth + k) * columns + index.back()];
    for (size_t i = 2; i < inputs.size(); ++i) sum += inputs[i][index];
    return relu && sum < 0 ? 0 : sum;
  })};
  if (attrs.epilogue.keeps_sum) results.push_back(results[0]);
  if (attrs.epilogue.gelu) {
    for (double& x : results[0].values)
      x *= (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
  }
  if (attrs.epilogue.sums) {
    const Array& summed = inputs[*attrs.epilogue.sums];
    Array sums(results[0].dtype, {summed.shape[1]});
    ForEachIndex(summed.shape, [&](const Shape& index) { sums[index] += summed[index]; });
    results.push_back(sums);
  }
  return results;
}

Arrays GroupedMatMul(const ops::GroupedMatMulAttrs& attrs, const Arrays& inputs) {
  const int64_t members = attrs.members;
  Arrays results;
  for (int64_t member = 0; member < members; ++member) {
    Arrays own;
    for (int64_t i = member; i < std::ssize(inputs); i += members) own.push_back(inputs[i]);
    results.push_back(MatMul({attrs.transposes}, own)[0]);
  }
  return results;
}

// Calls visit(row, matrix) for each row that chooses one.
void ForEachChoice(const Array& choices, int64_t matrices,
                   const std::function<void(int64_t, int64_t)>& visit) {
  const int64_t each = matrices / choices.shape[0];
  int64_t row = 0;
  ForEachIndex(choices.shape, [&](const Shape& index) {
    const auto choice = static_cast<int64_t>(choices[index]);
    if (choice >= 0 && choice < each) visit(row, index[0] * each + choice);
    ++row;
  });
}

Arrays RoutedMatMul(const ops::RoutedMatMulAttrs& attrs, const Arrays& inputs) {
  const Array& x = inputs[0];
  const Array& w = inputs[1];
  Shape shape = x.shape;
  const int64_t depth = std::exchange(shape.back(), w.shape[attrs.transposes.b ? 1 : 2]);
  Array y(attrs.rounding.f32_result ? DType::kF32 : x.dtype, shape);
  ForEachChoice(inputs[2], w.shape[0], [&](int64_t row, int64_t matrix) {
    ForEachIndex({shape.back(), depth}, [&](const Shape& at) {
      y.values[row * shape.back() + at[0]] +=
          x.values[row * depth + at[1]] *
          (attrs.transposes.b ? w[{matrix, at[0], at[1]}] : w[{matrix, at[1], at[0]}]);
    });
  });
  return {y};
}

Arrays RoutedOuterProducts(const ops::RoutedMatMulAttrs& attrs, const Arrays& inputs) {
  const Shape& shape = attrs.shape;
  Array sums(attrs.rounding.f32_result ? DType::kF32 : inputs[0].dtype, shape);
  ForEachChoice(inputs[2], shape[0], [&](int64_t row, int64_t matrix) {
    ForEachIndex({shape[1], shape[2]}, [&](const Shape& at) {
      sums[{matrix, at[0], at[1]}] +=
          inputs[0].values[row * shape[1] + at[0]] * inputs[1].values[row * shape[2] + at[1]];
    });
  });
  return {sums};
}

struct Sizes {
  int64_t rows;
  int64_t depth;
  int64_t columns;

  std::string Name() const { return absl::StrCat(rows, "x", depth, "x", columns); }
};

// Two bits: for a, and for b.
ops::Transposes Transposes(int64_t flags) { return {flags / 2 != 0, flags % 2 != 0}; }

class ProductCaseList : CaseList {
 public:
  std::vector<OpCase> Build() && {
    AddMatMuls();
    AddBatches();
    AddGroups();
    AddLongGroups();
    AddRoutes();
    return std::move(cases_);
  }

 private:
  Arrays Operands(const Shape& batch, const Sizes& sizes, int64_t flags, DType dtype = DType::kF32) {
    const auto matrices = [&](int64_t rows, int64_t columns, bool transposed) {
      Shape shape = batch;
      shape.insert(shape.end(), {transposed ? columns : rows, transposed ? rows : columns});
      return Any(shape, dtype);
    };
    return {matrices(sizes.rows, sizes.depth, flags / 2 != 0),
            matrices(sizes.depth, sizes.columns, flags % 2 != 0)};
  }

  void AddMatMuls() {
    for (const Sizes& sizes : {Sizes{1, 1, 1}, Sizes{7, 5, 3}, Sizes{13, 70, 37}, Sizes{4, 0, 3},
                               Sizes{2, 1100, 210}, Sizes{530, 33, 65}}) {
      for (const int64_t flags : {0, 1, 2, 3})
        Add(ops::kMatMul, absl::StrCat(sizes.Name(), "_", flags), ops::MatMulAttrs{Transposes(flags)},
            Operands({}, sizes, flags));
    }
  }

  OpCase& AddBatch(std::string_view name, const Shape& batch, const Sizes& sizes, int64_t flags) {
    return Add(ops::kMatMul, absl::StrCat("batch_", name, "_", flags), ops::MatMulAttrs{Transposes(flags)},
               Operands(batch, sizes, flags));
  }

  void AddBatches() {
    for (const int64_t flags : {0, 1, 2, 3}) {
      AddBatch("of_two_axes", {2, 3}, {7, 5, 19}, flags);
      AddBatch("by_columns", {3}, {4, 6, 5}, flags).layouts = {Layout({0, 2, 1}), Layout({0, 2, 1})};
    }
    // As attention's queries and keys are, when the heads have been split off.
    AddBatch("of_heads", {2, 3}, {5, 4, 6}, 0).layouts = {Layout({0, 2, 1, 3}), Layout({0, 3, 1, 2})};
    AddBatch("of_one", {1}, {3, 4, 5}, 0);
    AddBatch("of_none", {0}, {3, 4, 5}, 0);
    AddBatch("without_terms", {2}, {3, 0, 5}, 0);
    AddBatch("across_threads", {7}, {49, 32, 49}, 1).large = true;
  }

  OpCase& AddGroup(std::string_view name, const std::vector<Sizes>& members, bool bias, int64_t flags,
                   DType dtype = DType::kF32) {
    const size_t count = members.size();
    Arrays inputs((bias ? 3 : 2) * count);
    for (size_t i = 0; i < count; ++i) {
      const Arrays operands = Operands({}, members[i], flags, dtype);
      inputs[i] = operands[0];
      inputs[count + i] = operands[1];
      if (bias) inputs[2 * count + i] = Any({members[i].columns}, dtype);
    }
    return Add(ops::kGroupedMatMul, absl::StrCat(name, bias ? "_bias_" : "_", NameOf(dtype), "_", flags),
               ops::GroupedMatMulAttrs{std::ssize(members), bias, Transposes(flags)}, std::move(inputs));
  }

  void AddGroups() {
    const std::vector<Sizes> mixed{{7, 5, 3},   {0, 4, 2}, {1, 1, 1},  {3, 0, 5},
                                   {66, 18, 9}, {2, 3, 0}, {4, 17, 70}};
    // Each of the three sizes is cut into blocks, and the largest members are shared by threads.
    const std::vector<Sizes> blocked{{270, 20, 19}, {3, 2, 1}, {9, 530, 17}, {2, 40, 300}};
    for (const int64_t flags : {0, 1, 2, 3}) {
      for (const bool bias : {false, true}) AddGroup("mixed", mixed, bias, flags);
      AddGroup("blocked", blocked, flags % 2 == 0, flags).large = true;
    }
    for (const DType dtype : {DType::kF16, DType::kBF16}) {
      AddGroup("mixed", mixed, true, 0, dtype);
      AddGroup("mixed", mixed, false, 3, dtype);
      AddGroup("blocked", blocked, true, dtype == DType::kF16 ? 1 : 2, dtype).large = true;
    }
    // A GPU's tensor cores take these.
    for (const int64_t flags : {0, 1, 2}) {
      for (const DType dtype : {DType::kF16, DType::kBF16})
        AddGroup("aligned", {{16, 24, 8}, {8, 8, 40}, {136, 72, 16}}, dtype == DType::kF16, flags, dtype);
    }
    // With row counts [3,0,5,0]: the products, and their weights' gradients, two of which have no terms.
    AddGroup("empty_rows", {{3, 4, 6}, {0, 4, 6}, {5, 4, 6}, {0, 4, 6}}, true, 0);
    AddGroup("empty_sums", {{4, 3, 6}, {4, 0, 6}, {4, 5, 6}, {4, 0, 6}}, false, 2);
    AddGroup("only_empty_sums", {{4, 0, 6}}, false, 2);
  }

  // Each of the `groups` has three matrices.
  void AddRouted(std::string_view name, int64_t groups, const Sizes& sizes, Range chosen,
                 DType dtype = DType::kF32, bool f32_result = false) {
    const Array choices =
        RandomArray(random_, {groups, sizes.rows}, DType::kI64, static_cast<double>(chosen.begin),
                    static_cast<double>(chosen.begin + chosen.size));
    const Array x = Any({groups, sizes.rows, sizes.depth}, dtype);
    const ops::Rounding rounding{.f32_result = f32_result};
    const std::string full = absl::StrCat(name, "_", NameOf(dtype), f32_result ? "_to_f32" : "");
    const Shape matrices{3 * groups, sizes.depth, sizes.columns};
    const bool large = sizes.depth > 100;
    Add(ops::kRoutedMatMul, full, ops::RoutedMatMulAttrs{{}, rounding, groups},
        {x, Any(matrices, dtype), choices})
        .large = large;
    Add(ops::kRoutedMatMul, full + "_transposed", ops::RoutedMatMulAttrs{{.b = true}, rounding, groups},
        {x, Any({3 * groups, sizes.columns, sizes.depth}, dtype), choices})
        .large = large;
    Add(ops::kRoutedOuterProducts, full, ops::RoutedMatMulAttrs{{}, rounding, groups, matrices},
        {x, Any({groups, sizes.rows, sizes.columns}, dtype), choices})
        .large = large;
  }

  void AddRoutes() {
    AddRouted("groups", 2, {11, 6, 5}, {-1, 5});
    AddRouted("all_choose_one", 1, {70, 9, 67}, {1, 1});
    AddRouted("none_chooses", 1, {4, 3, 2}, {3, 1});
    AddRouted("no_rows", 1, {0, 3, 2}, {0, 3});
    AddRouted("blocked", 1, {600, 264, 272}, {0, 2});
    for (const DType dtype : {DType::kF16, DType::kBF16}) {
      for (const bool f32_result : {false, true})
        AddRouted("groups", 3, {19, 24, 8}, {-1, 5}, dtype, f32_result);
      AddRouted("ragged", 1, {150, 37, 131}, {0, 3}, dtype);
    }
  }

  // A GPU takes 128 members in a launch.
  void AddLongGroups() {
    for (const int64_t count : {128, 129, 2000}) {
      std::vector<Sizes> members;
      members.reserve(count);
      for (int64_t i = 0; i < count; ++i) members.push_back({1 + i % 3, 1 + i % 2, 1 + i % 5});
      OpCase& entry = AddGroup(absl::StrCat(count, "_members"), members, true, 0);
      entry.large = true;
      // Where a result is one element, nothing else gives the tolerance a scale, so its terms must not
      // cancel.
      for (Array& input : entry.inputs) input = Positive(input.shape);
    }
  }
};

}  // namespace

Family ProductFamily() {
  return {{{&ops::kMatMul, MatMul},
           {&ops::kGroupedMatMul, GroupedMatMul},
           {&ops::kRoutedMatMul, RoutedMatMul},
           {&ops::kRoutedOuterProducts, RoutedOuterProducts}},
          [] { return ProductCaseList().Build(); }};
}

}  // namespace sluice::test
