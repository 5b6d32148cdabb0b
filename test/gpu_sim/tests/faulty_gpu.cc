// Gives test/kernels/cuda_test.cc a simulated GPU that goes wrong as a real one can, for cases_test.py.
// A variable's value names the op that has its fault.
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <fstream>
#include <map>

#include "core/base/status.h"
#include "core/graph/op.h"
#include "test/gpu_sim/forwarding.h"
#include "test/gpu_sim/simulation.h"

namespace sluice::gpu_sim {
namespace {

extern Simulation simulation;

bool IsPlanted(const char* variable, const KernelSpec& spec) {
  const char* op = std::getenv(variable);
  return op != nullptr && spec.op->name == op;
}

// Says which process hangs, so that the test need not wait to find out.
[[noreturn]] void Hang() {
  std::ofstream(std::getenv("HUNG_PROCESS_FILE")) << getpid();
  while (true) pause();
}

class FaultyDevice final : public ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  absl::StatusOr<Memory> Allocate(int64_t bytes, MemoryKind kind) override {
    ASSIGN_OR_RETURN(Memory memory, ForwardingDevice::Allocate(bytes, kind));
    sizes_[memory.get()] = bytes;
    return memory;
  }

  absl::StatusOr<std::unique_ptr<Kernel>> Prepare(const KernelSpec& spec, Stream& stream) override {
    ASSIGN_OR_RETURN(auto kernel, ForwardingDevice::Prepare(spec, stream));
    const auto launch = [this, spec](Kernel& real, Stream& stream, const KernelArgs& args) {
      if (IsPlanted("CRASH", spec)) std::raise(SIGSEGV);
      if (IsPlanted("HANG", spec)) Hang();
      if (IsPlanted("WRONG_RESULT", spec)) return absl::OkStatus();
      // As a sanitizer would see a kernel that reads one byte too many: only at the end of an allocation.
      const bool seen = IsPlanted("OVERRUN", spec) && sizes_[args.inputs[0]] == spec.inputs[0].bytes();
      if (seen || IsPlanted("STICKY_ERROR", spec)) simulation.Wreck();
      return real.Launch(stream, args);
    };
    return std::make_unique<WrappedKernel>(std::move(kernel), launch);
  }

 private:
  std::map<const void*, int64_t> sizes_;
};

// Before the tests are listed, since there are none without a GPU.
Simulation simulation({.wrap_device = [](std::unique_ptr<Device> real) {
  return std::make_unique<FaultyDevice>(std::move(real));
}});

}  // namespace
}  // namespace sluice::gpu_sim
