#include "kernels/cuda/switches.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/status.h"

namespace sluice::cuda {
namespace {

constexpr char kVariable[] = "SLUICE_CUDA_DISABLE";
// In the order of Optimization.
constexpr std::string_view kNames[] = {"graphs", "collective_graphs", "tuning",      "epilogues",
                                       "chains", "fused_attention",   "wide_access", "kernel_cache"};

std::vector<std::string> GivenNames() {
  const char* setting = std::getenv(kVariable);
  std::vector<std::string> names =
      absl::StrSplit(setting == nullptr ? "" : setting, ',', absl::SkipWhitespace());
  for (std::string& name : names) absl::StripAsciiWhitespace(&name);
  return names;
}

bool IsGiven(std::string_view name) { return std::ranges::count(GivenNames(), name) > 0; }

}  // namespace

bool Enabled(Optimization optimization) { return !IsGiven(kNames[static_cast<size_t>(optimization)]); }

absl::Status CheckSwitches() {
  for (const std::string& name : GivenNames()) {
    if (std::ranges::count(kNames, name) == 0) {
      return Invalid(kVariable, " has \"", name,
                     "\", but may list only these, with commas between them: ", absl::StrJoin(kNames, ", "));
    }
  }
  return absl::OkStatus();
}

std::string DescribeSwitches() {
  std::vector<std::string_view> disabled;
  std::ranges::copy_if(kNames, std::back_inserter(disabled), IsGiven);
  return disabled.empty() ? absl::StrCat("nothing in ", kVariable)
                          : absl::StrCat(kVariable, "=", absl::StrJoin(disabled, ","));
}

}  // namespace sluice::cuda
