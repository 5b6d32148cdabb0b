#include "kernels/cpu/runtime/kernel.h"
#include <bit>
#include <map>

#include "core/ops/ops.h"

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

// Parts of half a millisecond or more cost little when one thread must run them all.
Context Context::For(const KernelSpec& spec) const {
  constexpr double kPartFlops = 1e8;
  constexpr double kPartElements = 1 << 18;
  constexpr double kMostParts = 64;
  if (!team || spec.op == &ops::kElementwise) return {code, team.value_or(threads), team};
  const int64_t elements = std::max(spec.outputs[0].size(), spec.inputs.empty() ? 0 : spec.inputs[0].size());
  const double parts = spec.op->flops != nullptr ? spec.op->flops(spec) / kPartFlops
                                                 : static_cast<double>(elements) / kPartElements;
  return {code, static_cast<int>(std::bit_ceil(static_cast<unsigned>(std::clamp(parts, 1.0, kMostParts)))),
          team};
}

void Context::Parallel(int parts, absl::FunctionRef<void(int)> run) const {
  if (parts == 1) {
    run(0);
    return;
  }
  // Always the whole team, since OpenMP ends the threads that a smaller one leaves out.
#pragma omp parallel for num_threads(team.value_or(threads)) schedule(static, 1)
  for (int part = 0; part < parts; ++part) run(part);
}

KernelEntry::KernelEntry(const OpDef& op, KernelFactory* make) { Factories()[&op] = make; }

std::unique_ptr<CpuKernel> MakeKernel(const KernelSpec& spec, const Context& context) {
  const auto found = Factories().find(spec.op);
  return found == Factories().end() ? nullptr : found->second(spec, context.For(spec));
}

}  // namespace sluice::cpu
