// Every op as core/ops/ops.h words it, in double precision and with no regard for speed or layout.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <string_view>
#include <vector>

#include "core/backend/kernel_spec.h"
#include "core/ops/ops.h"

namespace sluice::test {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

// A row-major tensor of any element type.
struct Array {
  Array() = default;
  Array(DType dtype, Shape shape, double value = 0)
      : dtype(dtype), shape(std::move(shape)), values(ElementCount(this->shape), value) {}

  // `index` broadcasts as in NumPy.
  int64_t OffsetOf(const Shape& index) const;
  double& operator[](const Shape& index) { return values[OffsetOf(index)]; }
  double operator[](const Shape& index) const { return values[OffsetOf(index)]; }

  DType dtype = DType::kF32;
  Shape shape;
  std::vector<double> values;
};
using Arrays = std::vector<Array>;

// The nearest f16 or bf16, with ties to even. For any other type, `value` itself. References need not round
// their outputs: Compare allows for that.
double RoundTo(DType dtype, double value);

// In row-major order.
void ForEachIndex(const Shape& shape, const std::function<void(const Shape&)>& visit);
Array Generate(DType dtype, const Shape& shape, const std::function<double(const Shape&)>& value);

// The op's outputs on one rank. Their shapes owe nothing to the op's shape rule.
Arrays Reference(const OpDef& op, const Attrs& attrs, const Arrays& inputs);

// One op's reference, which takes the op's attributes or a trait of them.
class OpReference {
 public:
  template <typename Own>
  OpReference(Arrays (*compute)(const Own&, const Arrays&))  // NOLINT(google-explicit-constructor)
      : compute_([compute](const Attrs& attrs, const Arrays& inputs) {
          return compute(attrs.As<Own>(), inputs);
        }) {}

  // For an op that has none.
  OpReference(Arrays (*compute)(const Arrays&))  // NOLINT(google-explicit-constructor)
      : compute_([compute](const Attrs& /*attrs*/, const Arrays& inputs) { return compute(inputs); }) {}

  Arrays operator()(const Attrs& attrs, const Arrays& inputs) const { return compute_(attrs, inputs); }

 private:
  std::function<Arrays(const Attrs&, const Arrays&)> compute_;
};

}  // namespace sluice::test
