#include "job/nn/sampling.h"

#include "core/ops/build.h"
#include "job/record/recorder.h"

namespace sluice::nn {

Value GridSample(Value x, Value grid, const GridSampleOptions& options, Caller caller) {
  Recorder& recorder = Recorder::At(x, caller);
  return recorder.Wrap(ops::GridSample(recorder.graph(), recorder.Id(x), recorder.Id(grid), options));
}

Value AffineGrid(Value theta, const Shape& size, bool align_corners, Caller caller) {
  Recorder& recorder = Recorder::At(theta, caller);
  return recorder.Wrap(ops::AffineGrid(recorder.graph(), recorder.Id(theta), size, align_corners));
}

}  // namespace sluice::nn
