#include "kernels/cpu/runtime/host.h"

#include <algorithm>
#include <fstream>
#include <limits>
#include <string_view>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace sluice::cpu {
namespace {

// The number at word `index` of a file, counted from the word `key` if there is one.
std::optional<int64_t> ReadNumber(const std::string& path, int index = 0, std::string_view key = "") {
  std::ifstream file(path);
  std::string word;
  while (file >> word && !key.empty() && word != key) {
  }
  for (int i = 0; i < index; ++i) file >> word;
  int64_t number = 0;
  if (!file || !absl::SimpleAtoi(word, &number)) return std::nullopt;
  return number;
}

// The folders of this process's group and of all above it. Version 2 has no controller name.
std::vector<std::string> GroupFolders(const std::string& root, std::string_view controller) {
  std::vector<std::string> folders;
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const std::vector<std::string_view> controllers = absl::StrSplit(fields[1], ',');
    if (std::ranges::find(controllers, controller) == controllers.end()) continue;
    std::string folder = absl::StrCat(root, "/sys/fs/cgroup/", controller);
    for (const std::string_view part : absl::StrSplit(fields[2], '/')) {
      absl::StrAppend(&folder, part, "/");
      folders.push_back(folder);
    }
  }
  return folders;
}

}  // namespace

int64_t AvailableHostBytes(const std::string& root) {
  const std::optional<int64_t> kibibytes = ReadNumber(root + "/proc/meminfo", 1, "MemAvailable:");
  int64_t available = kibibytes ? *kibibytes * 1024 : std::numeric_limits<int64_t>::max();
  const auto apply = [&](std::string_view controller, const char* limit_file, const char* usage_file,
                         const std::string& prefix) {
    for (const std::string& folder : GroupFolders(root, controller)) {
      const std::optional<int64_t> limit = ReadNumber(folder + limit_file);
      if (!limit) continue;
      int64_t used = ReadNumber(folder + usage_file).value_or(0);
      // Cached files count as used, but give way.
      for (const char* cache : {"inactive_file", "active_file"}) {
        used -= ReadNumber(folder + "memory.stat", 1, prefix + cache).value_or(0);
      }
      available = std::min(available, *limit - std::clamp<int64_t>(used, 0, *limit));
    }
  };
  apply("", "memory.max", "memory.current", "");
  apply("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_");
  return available;
}

std::optional<double> CpuQuota(const std::string& root) {
  std::optional<double> least;
  const auto apply = [&](std::optional<int64_t> quota, std::optional<int64_t> period) {
    if (!quota || !period || *quota <= 0 || *period <= 0) return;
    const double cores = static_cast<double>(*quota) / static_cast<double>(*period);
    least = std::min(cores, least.value_or(cores));
  };
  for (const std::string& folder : GroupFolders(root, "")) {
    apply(ReadNumber(folder + "cpu.max"), ReadNumber(folder + "cpu.max", 1));
  }
  for (const std::string& folder : GroupFolders(root, "cpu")) {
    apply(ReadNumber(folder + "cpu.cfs_quota_us"), ReadNumber(folder + "cpu.cfs_period_us"));
  }
  return least;
}

}  // namespace sluice::cpu
