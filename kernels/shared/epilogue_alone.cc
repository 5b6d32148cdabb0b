#include "kernels/shared/epilogue_alone.h"

#include "core/ops/build.h"
#include "core/ops/ops.h"

namespace sluice {

KernelSpec EpilogueAlone(const KernelSpec& product) {
  const auto& epilogue = product.attrs.As<ops::Epilogue>();
  const TensorType& y = product.outputs[0];
  KernelSpec spec{.op = &ops::kElementwise, .inputs = {y}, .outputs = product.outputs};
  spec.inputs.insert(spec.inputs.end(), product.inputs.begin() + 2, product.inputs.end());
  if (spec.inputs.size() > 1) spec.inputs[1].shape.resize(y.rank() - 1, 1);
  ExprBuilder builder;
  const auto term = [&](int number) {
    return Cast(builder.Input(number, spec.inputs[number].dtype), DType::kF32);
  };
  Scalar sum = term(0);
  for (int number = 1; number < std::ssize(spec.inputs); ++number) sum = sum + term(number);
  const Scalar activated = epilogue.relu   ? Apply(ScalarOp::kRelu, sum)
                           : epilogue.gelu ? ops::Gelu(sum, /*approximate=*/true)
                                           : sum;
  std::vector<Scalar> results{Cast(activated, y.dtype)};
  if (epilogue.keeps_sum) results.push_back(Cast(sum, y.dtype));
  spec.attrs = ops::ElementwiseAttrs{builder.Finish(results), y.shape};
  return spec;
}

}  // namespace sluice
