#include "core/ops/build.h"
#include "job/ops.h"
#include "job/record/recorder.h"

namespace sluice {

Value RandomUniform(const Scope& scope, const Shape& shape) {
  Recorder& recorder = Recorder::At(scope);
  return recorder.Wrap(recorder.Uniform(shape));
}

Value RandomNormal(const Scope& scope, const Shape& shape) {
  Recorder& recorder = Recorder::At(scope);
  const Recorder::Draw draw = recorder.NextDraw();
  return recorder.Wrap(ops::Random(recorder.graph(), shape, draw.key, /*normal=*/true, draw.step));
}

Value RandomIntegers(const Scope& scope, const Shape& shape, int64_t count) {
  constexpr int64_t kMostCount = 1 << 24;  // The steps of a uniform f32.
  Recorder& recorder = Recorder::At(scope);
  if (count < 1 || count > kMostCount)
    return recorder.Refuse("RandomIntegers' count is ", count, ", but must be from 1 to 2^24");
  return recorder.Wrap(ops::Map(recorder.graph(), {recorder.Uniform(shape)}, [&](const ops::Scalars& x) {
    const Scalar drawn = Cast(x[0] * static_cast<double>(count), DType::kI64);
    return Apply(ScalarOp::kMin, drawn, drawn.Like(static_cast<double>(count - 1)));
  }));
}

}  // namespace sluice
