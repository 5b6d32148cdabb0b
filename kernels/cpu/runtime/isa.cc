#include "kernels/cpu/runtime/isa.h"

#include <algorithm>
#include <cstdlib>
#include <iterator>

#include "absl/strings/match.h"
#include "core/base/status.h"

namespace sluice::cpu {

SLUICE_DECLARE_VECTOR_CODE(baseline);
SLUICE_DECLARE_VECTOR_CODE(avx2);
SLUICE_DECLARE_VECTOR_CODE(avx512);

namespace {
constexpr const VectorCode* kAll[] = {&baseline::kVectorCode, &avx2::kVectorCode, &avx512::kVectorCode};
}  // namespace

std::vector<const VectorCode*> SupportedVectorCode() {
  const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq");
  return {kAll, kAll + 1 + static_cast<int>(has_avx2) + static_cast<int>(has_avx512)};
}

absl::StatusOr<const VectorCode*> ChooseVectorCode() {
  const std::vector<const VectorCode*> supported = SupportedVectorCode();
  const char* cap = std::getenv("SLUICE_CPU_ISA");
  if (cap == nullptr || *cap == '\0') return supported.back();
  for (size_t i = 0; i < std::size(kAll); ++i) {
    if (absl::EqualsIgnoreCase(cap, kAll[i]->name)) return supported[std::min(i, supported.size() - 1)];
  }
  return Invalid("SLUICE_CPU_ISA is \"", cap, "\"; it must be baseline, avx2 or avx512");
}

}  // namespace sluice::cpu
