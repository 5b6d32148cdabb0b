#pragma once

#include <cstdlib>
#include <optional>
#include <string>
#include <utility>

namespace sluice {

// Where results that are dear to make are kept between runs, as the set-up scripts keep their own. The folder
// may not exist yet.
inline std::optional<std::string> CacheFolder() {
  const std::pair<const char*, const char*> homes[] = {
      {"SLUICE_CACHE", ""}, {"XDG_CACHE_HOME", "/sluice"}, {"HOME", "/.cache/sluice"}};
  for (const auto& [variable, below] : homes) {
    const char* home = std::getenv(variable);
    if (home != nullptr && *home != '\0') return std::string(home) + below;
  }
  return std::nullopt;
}

}  // namespace sluice
