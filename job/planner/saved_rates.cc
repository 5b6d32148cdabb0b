// The file has a line "name: number" for each rate that it knows. People may edit it, to plan for a machine
// that they do not have.
#include <algorithm>
#include <cmath>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "core/base/cache_folder.h"
#include "core/base/status.h"
#include "job/io/file_system.h"
#include "job/planner/calibration.h"

namespace sluice {
namespace {

constexpr int64_t kMaxFileBytes = 1 << 16;

struct SavedRate {
  std::string_view name;
  double lowest;
  double highest;
  double* real = nullptr;
  int* whole = nullptr;

  double value() const { return real != nullptr ? *real : *whole; }
};

std::vector<SavedRate> EntriesOf(Rates& rates) {
  constexpr double kFastest = 1e21;
  return {{"flops_per_second", 1, kFastest, &rates.flops_per_second},
          {"half_flops_per_second", 1, kFastest, &rates.half_flops_per_second},
          {"bytes_per_second", 1, kFastest, &rates.bytes_per_second},
          {"kernel_seconds", 0, 60, &rates.kernel_seconds},
          {"within_host_bytes_per_second", 1, kFastest, &rates.within_host.bytes_per_second},
          {"within_host_seconds", 0, 60, &rates.within_host.seconds},
          {"between_hosts_bytes_per_second", 1, kFastest, &rates.between_hosts.bytes_per_second},
          {"between_hosts_seconds", 0, 60, &rates.between_hosts.seconds},
          {"ranks_per_host", 1, 1 << 16, nullptr, &rates.ranks_per_host}};
}

absl::StatusOr<std::string> PathOf(const std::string& device_key) {
  const std::optional<std::string> folder = CacheFolder();
  if (!folder) return Invalid("there is no folder to keep the rates in; set SLUICE_CACHE or HOME");
  return absl::StrCat(*folder, "/rates/", device_key, ".txt");
}

absl::Status ParseLine(std::string_view line, Rates& rates) {
  const std::pair<std::string_view, std::string_view> halves = absl::StrSplit(line, absl::MaxSplits(':', 1));
  const std::vector<SavedRate> entries = EntriesOf(rates);
  const auto entry = std::ranges::find(entries, absl::StripAsciiWhitespace(halves.first), &SavedRate::name);
  if (entry == entries.end()) return Invalid("this line does not name a rate");
  double value = 0;
  if (!absl::SimpleAtod(halves.second, &value) || !(value >= entry->lowest && value <= entry->highest) ||
      (entry->whole != nullptr && value != std::floor(value))) {
    return Invalid(entry->name, " must be a ", entry->whole != nullptr ? "whole " : "", "number from ",
                   entry->lowest, " to ", entry->highest);
  }
  if (entry->real != nullptr) *entry->real = value;
  if (entry->whole != nullptr) *entry->whole = static_cast<int>(value);
  return absl::OkStatus();
}

absl::StatusOr<Rates> Read(const std::string& path, Rates rates) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path, kMaxFileBytes));
  int number = 0;
  bool any = false;
  for (const std::string_view whole_line : absl::StrSplit(text, '\n')) {
    ++number;
    const std::string_view line = absl::StripAsciiWhitespace(whole_line.substr(0, whole_line.find('#')));
    if (line.empty()) continue;
    RETURN_IF_ERROR(Annotate(absl::StrCat(path, ":", number), ParseLine(line, rates)));
    any = true;
  }
  if (!any) return Invalid(path, " has no rates");
  return rates;
}

}  // namespace

KnownRates LoadRates(const std::string& device_key, const Rates& built_in) {
  const absl::StatusOr<std::string> path = PathOf(device_key);
  if (std::error_code unseen; !path.ok() || !std::filesystem::exists(*path, unseen)) return {built_in};
  const absl::StatusOr<Rates> saved = Read(*path, built_in);
  if (saved.ok()) return {*saved, absl::StrCat("the planner uses the calibrated rates in ", *path)};
  return {built_in, absl::StrCat("warning: ", saved.status().message(),
                                 "; the planner uses its built-in rates until `sluice doctor --calibrate` "
                                 "replaces that file")};
}

absl::StatusOr<std::string> SaveRates(const std::string& device_key, const std::string& device,
                                      const Rates& rates, const Rates& built_in) {
  ASSIGN_OR_RETURN(std::string path, PathOf(device_key));
  Rates known = rates;
  Rates usual = built_in;
  const std::vector<SavedRate> defaults = EntriesOf(usual);
  std::string text = absl::StrCat("# Measured by `sluice doctor --calibrate` on ", device,
                                  ".\n# A line that is commented out shows the built-in value.\n");
  for (size_t i = 0; const SavedRate& entry : EntriesOf(known)) {
    absl::StrAppendFormat(&text, "%s%s: %g\n", entry.value() == defaults[i++].value() ? "# " : "", entry.name,
                          entry.value());
  }
  RETURN_IF_ERROR(FileSystem::Local().CreateFolder(std::filesystem::path(path).parent_path()));
  RETURN_IF_ERROR(ReplaceFile(path, text));
  return path;
}

}  // namespace sluice
