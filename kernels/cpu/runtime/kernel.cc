#include "kernels/cpu/runtime/kernel.h"
#include <map>

namespace sluice::cpu {
namespace {

std::map<const OpDef*, KernelFactory*>& Factories() {
  static auto* const factories = new std::map<const OpDef*, KernelFactory*>;
  return *factories;
}

}  // namespace

Range AlignedShare(int64_t total, int64_t unit, int64_t parts, int64_t index) {
  const Range units = ShareOf(CeilDiv(total, unit), parts, index);
  const int64_t begin = std::min(units.begin * unit, total);
  return {begin, std::min(units.size * unit, total - begin)};
}

void Context::Parallel(int parts, absl::FunctionRef<void(int)> run) const {
  if (parts == 1) {
    run(0);
    return;
  }
  // Always the whole team, since OpenMP ends the threads that a smaller one leaves out.
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int part = 0; part < parts; ++part) run(part);
}

KernelEntry::KernelEntry(const OpDef& op, KernelFactory* make) { Factories()[&op] = make; }

std::unique_ptr<CpuKernel> MakeKernel(const KernelSpec& spec, const Context& context) {
  const auto found = Factories().find(spec.op);
  return found == Factories().end() ? nullptr : found->second(spec, context);
}

}  // namespace sluice::cpu
