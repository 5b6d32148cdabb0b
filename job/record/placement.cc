#include "job/placement.h"

#include "core/ops/collectives.h"
#include "job/record/subject.h"

namespace sluice {
namespace {

Value Pinned(Recorder& recorder, Value x, MeshAxis over, Placement placement) {
  return recorder.Wrap(ops::Pin(recorder.graph(), recorder.Id(x),
                                {over == MeshAxis::kData ? kDataAxis : kTensorAxis, placement}));
}

}  // namespace

Value Split(Value x, int64_t axis, MeshAxis over, Caller caller) {
  const Subject subject({x, caller});
  return Pinned(subject.recorder, x, over, Placement::Split(subject.Axis(axis)));
}

Value Replicate(Value x, MeshAxis over, Caller caller) {
  return Pinned(Recorder::At(x, caller), x, over, Placement::Broadcast());
}

Value OnStage(Value x, int stage, Caller caller) {
  constexpr int kMaxStages = 1 << 16;
  Recorder& recorder = Recorder::At(x, caller);
  const ValueId input = recorder.Id(x);
  if (stage < 0 || stage >= kMaxStages)
    return recorder.Refuse("OnStage's stage is ", stage, ", but must be from 0 to ", kMaxStages - 1);
  return recorder.Wrap(recorder.graph().Add(ops::kOnStage, {input}, ops::StageAttrs{stage}));
}

}  // namespace sluice
