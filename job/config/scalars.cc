#include "job/config/scalars.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"

namespace sluice {
namespace {

// Past this a double no longer tells whole numbers apart.
constexpr double kLargestExact = 0x1p53;

std::string WithoutSeparators(std::string_view text) { return absl::StrReplaceAll(text, {{"_", ""}}); }

// Insertions, deletions, changes and swaps of neighbours.
size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector distance(a.size() + 1, std::vector<size_t>(b.size() + 1));
  for (size_t i = 0; i <= a.size(); ++i) {
    for (size_t j = 0; j <= b.size(); ++j) {
      size_t& best = distance[i][j] = i + j;
      if (i == 0 || j == 0) continue;
      best = std::min({distance[i - 1][j] + 1, distance[i][j - 1] + 1,
                       distance[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        best = std::min(best, distance[i - 2][j - 2] + 1);
      }
    }
  }
  return distance.back().back();
}

template <typename Float>
std::string Shortest(Float number) {
  std::array<char, 400> text{};  // The smallest double has 324 decimals.
  return {text.data(), std::to_chars(text.begin(), text.end(), number, std::chars_format::fixed).ptr};
}

}  // namespace

std::optional<double> ParseNumber(std::string_view text) {
  double number = 0;
  if (!absl::SimpleAtod(WithoutSeparators(text), &number) || !std::isfinite(number)) return std::nullopt;
  return number;
}

std::optional<int64_t> ParseWholeNumber(std::string_view text) {
  if (int64_t whole = 0; absl::SimpleAtoi(WithoutSeparators(text), &whole)) return whole;
  const std::optional<double> number = ParseNumber(text);
  if (!number || std::abs(*number) > kLargestExact || *number != std::trunc(*number)) return std::nullopt;
  return static_cast<int64_t>(*number);
}

std::optional<int64_t> ParseByteCount(std::string_view text) {
  constexpr std::string_view kPrefixes = "kmgtp";
  const std::string lower = absl::AsciiStrToLower(text);
  const size_t prefix = lower.find_first_of(kPrefixes);
  if (prefix == std::string::npos)
    return ParseWholeNumber(text.substr(0, text.size() - lower.ends_with('b')));
  const std::string unit = lower.substr(prefix + 1);
  const std::optional<double> amount = ParseNumber(text.substr(0, prefix));
  if (!amount || (unit != "b" && unit != "ib" && unit != "i")) return std::nullopt;
  const double bytes = *amount * std::pow(unit == "b" ? 1000 : 1024, kPrefixes.find(lower[prefix]) + 1);
  if (std::abs(bytes) > kLargestExact) return std::nullopt;
  return std::llround(bytes);
}

std::optional<bool> ParseBool(std::string_view text) {
  const std::string lower = absl::AsciiStrToLower(text);
  if (lower == "true" || lower == "yes" || lower == "on") return true;
  if (lower == "false" || lower == "no" || lower == "off") return false;
  return std::nullopt;
}

std::string FormatNumber(double number) { return Shortest(number); }

std::string FormatNumber(float number) { return Shortest(number); }

std::string NormalizeName(std::string_view name) {
  return absl::StrReplaceAll(absl::AsciiStrToLower(absl::StripAsciiWhitespace(name)), {{"-", "_"}});
}

std::optional<std::string> ClosestName(std::string_view misspelt, const std::vector<std::string>& names) {
  constexpr size_t kLongest = 64;
  const std::string given = NormalizeName(misspelt.substr(0, kLongest));
  std::optional<std::string> closest;
  size_t least = std::max<size_t>(given.size() / 3, 1) + 1;
  for (const std::string& name : names) {
    const std::string known = NormalizeName(name);
    size_t distance = EditDistance(given, known);
    // "batch_size" for "batch", "warmup" for "warmup_steps".
    if (std::min(given.size(), known.size()) >= 4 &&
        (absl::StrContains(given, known) || absl::StrContains(known, given))) {
      distance = std::min<size_t>(distance, 2);
    }
    if (distance < least) {
      least = distance;
      closest = name;
    }
  }
  return closest;
}

}  // namespace sluice
