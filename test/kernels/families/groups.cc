#include <cmath>

#include "core/ops/build.h"
#include "core/ops/ops.h"
#include "test/kernels/family.h"

namespace sluice::test {
namespace {

using enum DType;
using ops::Formula;
using ops::Scalars;

Arrays Group(const ops::GroupAttrs& attrs, const Arrays& inputs) {
  const int64_t each = std::ssize(inputs) / attrs.members;
  Arrays outputs;
  for (auto first = inputs.begin(); first != inputs.end(); first += each) {
    // In these cases the first input is never the one that is broadcast.
    const Shape& shape = first->shape;
    Shape axes(shape.size());
    for (size_t axis = 0; axis < axes.size(); ++axis) axes[axis] = static_cast<int64_t>(axis);
    for (const Array& y :
         Reference(ops::kElementwise, ops::ElementwiseAttrs{attrs.expr, shape}, {first, first + each}))
      outputs.push_back(attrs.summed ? Reference(ops::kReduceSum, ops::ReduceAttrs{axes}, {y})[0] : y);
  }
  return outputs;
}

class GroupCaseList : CaseList {
 public:
  std::vector<OpCase> Build() && {
    // With ragged ends, nothing, and more than a GPU's block takes.
    const std::vector<Shape> shapes{{3, 5}, {0, 2}, {4099}, {}, {8, 2, 3, 3}, {0}};
    AddGroup("adam", shapes, {kF32, kF32, kF32}, /*scalars=*/2, [](ExprBuilder&, const Scalars& x) {
      const Scalar mean = x[1] * 0.875 + x[2] * x[3];
      return Scalars{x[0] - x[4] * mean / Apply(ScalarOp::kSqrt, x[2] * x[2] + 1), mean};
    });
    for (const DType dtype : {kF16, kBF16}) {
      AddGroup(absl::StrCat("to_", NameOf(dtype)), shapes, {kF32}, 0,
               [dtype](ExprBuilder&, const Scalars& x) { return Scalars{Cast(x[0], dtype)}; });
    }
    const Formula sums = [](ExprBuilder&, const Scalars& x) {
      const Scalar wide = Cast(x[0], kF32);
      return Scalars{wide * wide, Apply(ScalarOp::kAbs, wide * x[1])};
    };
    AddGroup("sums", shapes, {kBF16}, 1, sums).attrs.As<ops::GroupAttrs>().summed = true;
    AddGroup("sums_of_one", {{9001}}, {kF32}, 1, sums).attrs.As<ops::GroupAttrs>().summed = true;
    OpCase& not_finite = AddGroup("sums_not_finite", {{9}, {5}, {7}}, {kF32}, 1, sums);
    not_finite.attrs.As<ops::GroupAttrs>().summed = true;
    not_finite.inputs[0].values[8] = INFINITY;
    not_finite.inputs[4].values[2] = NAN;
    AddGroup("scalars", {{}, {1}, {1, 1}}, {kI64}, 0,
             [](ExprBuilder&, const Scalars& x) { return Scalars{x[0] + 1}; });
    // More than one launch's arguments hold.
    AddGroup("many", std::vector<Shape>(131, {5}), {kF16}, 14, [](ExprBuilder&, const Scalars& x) {
      Scalar product = Cast(x[0], kF32);
      for (size_t i = 1; i < x.size(); ++i) product = product * x[i];
      return Scalars{product};
    });
    return std::move(cases_);
  }

 private:
  // Each member has an input of each of `dtypes`, and then some f32 scalars.
  OpCase& AddGroup(std::string_view name, const std::vector<Shape>& shapes, const std::vector<DType>& dtypes,
                   int scalars, const Formula& formula) {
    Arrays inputs;
    for (const Shape& shape : shapes) {
      for (const DType dtype : dtypes) inputs.push_back(Any(shape, dtype));
      for (int i = 0; i < scalars; ++i) inputs.push_back(Positive({}));
    }
    ExprBuilder builder;
    Scalars operands(dtypes.size() + scalars);
    for (int i = 0; i < std::ssize(operands); ++i) operands[i] = builder.Input(i, inputs[i].dtype);
    const Expr expr = builder.Finish(formula(builder, operands));
    return Add(ops::kElementwiseGroup, name, ops::GroupAttrs{expr, std::ssize(shapes)}, std::move(inputs));
  }
};

}  // namespace

Family GroupFamily() {
  return {{{&ops::kElementwiseGroup, Group}}, [] { return GroupCaseList().Build(); }};
}

}  // namespace sluice::test
