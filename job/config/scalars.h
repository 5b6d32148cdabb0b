// Numbers, flags and names as people write them. Each parser gives nothing for a text that is not its kind.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace sluice {

// Finite and decimal: "1e-3", ".5", "1_000".
std::optional<double> ParseNumber(std::string_view text);
// Also "1e3" and "64.0".
std::optional<int64_t> ParseWholeNumber(std::string_view text);
// "8GiB" (powers of 1024), "1.5 GB" (powers of 1000), or a bare count.
std::optional<int64_t> ParseByteCount(std::string_view text);
// true, yes, on, and their opposites, in any case.
std::optional<bool> ParseBool(std::string_view text);

// The shortest text that gives the same number back. It has no exponent, which YAML 1.1 readers misread.
std::string FormatNumber(double number);
std::string FormatNumber(float number);

// Trimmed and in lower case, with "_" for "-".
std::string NormalizeName(std::string_view name);
// The name of which `misspelt` is most likely a typo, if any is close.
std::optional<std::string> ClosestName(std::string_view misspelt, const std::vector<std::string>& names);

}  // namespace sluice
