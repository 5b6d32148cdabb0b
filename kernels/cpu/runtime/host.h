// What the operating system lets this process use.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace sluice::cpu {

// Both read /proc and /sys/fs/cgroup below `root`, and respect the limits of every enclosing control
// group, of version 1 or 2.

// The bytes that could be allocated without swapping.
int64_t AvailableHostBytes(const std::string& root = "");
// The CPU time granted, in cores, if it is limited.
std::optional<double> CpuQuota(const std::string& root = "");

}  // namespace sluice::cpu
