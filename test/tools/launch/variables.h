#pragma once

#include <cstdlib>
#include <map>
#include <string>
#include <utility>

namespace sluice {

using Variables = std::map<std::string, std::string>;

// `base`, with `changes` added or put in place of its own.
inline Variables With(const Variables& base, Variables changes) {
  changes.insert(base.begin(), base.end());
  return changes;
}

// Sets environment variables for as long as it exists.
class ScopedVariables {
 public:
  explicit ScopedVariables(Variables variables) : variables_(std::move(variables)) {
    for (const auto& [name, value] : variables_) setenv(name.c_str(), value.c_str(), /*replace=*/1);
  }
  ScopedVariables(const ScopedVariables&) = delete;
  ScopedVariables& operator=(const ScopedVariables&) = delete;
  ~ScopedVariables() {
    for (const auto& [name, value] : variables_) unsetenv(name.c_str());
  }

 private:
  Variables variables_;
};

}  // namespace sluice
