// Patterns such as train-{000..127}.tar.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace sluice {

// The names that a pattern stands for, in a shell's order: {a,b}, which may nest; {8..10}, {08..10} and
// {0..10..2}; {a..f}. Any other brace stands for itself. Errors are Invalid, and lack the pattern.
absl::StatusOr<std::vector<std::string>> ExpandBraces(std::string_view pattern);

}  // namespace sluice
