// What launchers and ranks share about the environment variables that describe a job.
#pragma once

#include <cstdlib>
#include <string_view>

namespace sluice {

inline constexpr int kMaxPort = 65535;

// Empty if it is not set.
inline std::string_view LaunchVariable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace sluice
