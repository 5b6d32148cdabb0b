#include "kernels/cuda/libraries/attention_places.h"

#include <algorithm>

#include "kernels/cuda/runtime/launch.h"

namespace sluice::cuda {

Heads HeadsAt(std::span<void* const> operands, const HeadsPlace& place) {
  return {Operand<char>(operands, place.number, place.offset),
          {place.strides[0], place.strides[1], place.strides[2]}};
}

AttentionOperands OperandsOf(const AttentionPlaces& places, const KernelArgs& args) {
  using enum AttentionPlaces::Role;
  const AttentionGeometry geometry = AttentionGeometryOf(places.spec());
  const std::span<void* const> results = places.gradient() ? args.inputs : args.outputs;
  const ops::AttentionExtras& extras = places.extras();
  const HeadsPlace y = places.gradient() ? places.Input(kResult) : places.Output(0);
  return {.geometry = geometry,
          .format = FormatOf(places.spec().inputs[0].dtype),
          .row_tiles = CeilDiv(geometry.queries, kAttentionTile),
          // Even with no columns there are log sums to make.
          .column_tiles = std::max<int64_t>(CeilDiv(geometry.size, kAttentionTile), 1),
          .q = HeadsAt(args.inputs, places.Input(kQueries)),
          .k = HeadsAt(args.inputs, places.Input(kKeys)),
          .v = HeadsAt(args.inputs, places.Input(kValues)),
          .y = HeadsAt(results, y),
          .log_sums = Operand<float>(results, y.number + 1),
          .masks = {Operand<int64_t>(args.inputs, extras.query_segments),
                    Operand<int64_t>(args.inputs, extras.key_segments),
                    Operand<int64_t>(args.inputs, extras.offsets)},
          .step = Operand<int64_t>(args.inputs, extras.step)};
}

}  // namespace sluice::cuda
