#include "kernels/cpu/runtime/streaming.h"

namespace sluice::cpu {

absl::Status StreamingKernel::Launch(Stream& /*stream*/, const KernelArgs& args) {
  Begin(args);
  // Threads share few cache lines, and no short one.
  const int64_t grain = RoundUp(4 * kCacheLine, unit());
  context().Parallel(parts_, [&](int part) {
    BeginPart(args, part);
    Run(args, part, AlignedShare(size_, grain, parts_, part));
  });
  End(args);
  return absl::OkStatus();
}

}  // namespace sluice::cpu
