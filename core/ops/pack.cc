#include "core/ops/rules.h"

namespace sluice::ops {

// It reads the weight in the layout that its consumer would have read.
const OpDef kPack{.name = "pack",
                  .attrs = &kAttrsType<PackAttrs>,
                  .infer = InferFromShapeAttr,
                  .layouts = [](KernelSpec& /*spec*/, const Target& /*target*/) {}};

}  // namespace sluice::ops
