#include "job/data/image/transforms/vector/loops.h"
#include "kernels/cpu/runtime/isa.h"

namespace sluice::image {

const PixelLoops& ChosenPixelLoops() {
  const absl::StatusOr<const cpu::VectorCode*> code = cpu::ChooseVectorCode();
  return code.ok() && *code != cpu::SupportedVectorCode().front() ? avx2::kPixelLoops : baseline::kPixelLoops;
}

}  // namespace sluice::image
