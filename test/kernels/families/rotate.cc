#include <complex>

#include "core/ops/ops.h"
#include "test/kernels/family.h"

namespace sluice::test {
namespace {

// As a product of complex numbers.
Arrays Rotate(const Arrays& inputs) {
  Array y = inputs[0];
  Shape pairs = y.shape;
  const int64_t half = pairs.back() /= 2;
  const Shape& table = inputs[1].shape;
  int64_t next = 0;
  ForEachIndex(pairs, [&](const Shape& index) {
    int64_t angle = 0;
    for (size_t axis = 0; axis < table.size(); ++axis)
      angle = angle * table[axis] + index[index.size() - table.size() + axis] % table[axis];
    double* const real = &y.values[next++ / half * 2 * half + index.back()];
    const std::complex<double> turned =
        std::complex(real[0], real[half]) * std::complex(inputs[1].values[angle], inputs[2].values[angle]);
    real[0] = turned.real();
    real[half] = turned.imag();
  });
  return {y};
}

class RotateCaseList : CaseList {
 public:
  std::vector<OpCase> Build() && {
    for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
      AddTurn("heads", dtype, {2, 5, 3, 32}, {5, 1, 16});
      AddTurn("positions_of_each_sample", dtype, {2, 3, 5, 6}, {2, 1, 5, 3});
    }
    AddTurn("one_row", DType::kF32, {8}, {4});
    AddTurn("many_blocks", DType::kBF16, {2, 3, 70, 16}, {70, 8});
    return std::move(cases_);
  }

 private:
  void AddTurn(std::string_view name, DType dtype, const Shape& x, const Shape& table) {
    Add(ops::kRotate, absl::StrCat(name, "_", NameOf(dtype)), {}, {Any(x, dtype), Any(table), Any(table)})
        .cuda_only = true;
  }
};

}  // namespace

Family RotateFamily() {
  return {{{&ops::kRotate, Rotate}}, [] { return RotateCaseList().Build(); }};
}

}  // namespace sluice::test
