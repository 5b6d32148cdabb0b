#include "job/data/braces.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "core/base/status.h"

namespace sluice {
namespace {

using Names = std::vector<std::string>;

constexpr int64_t kMaxNames = 100'000;
constexpr int64_t kMaxBytes = 1 << 26;
constexpr size_t kMaxDepth = 32;

absl::Status CheckRoom(int64_t names, int64_t bytes) {
  if (names > kMaxNames) return Invalid("a pattern may stand for at most ", kMaxNames, " names");
  if (bytes > kMaxBytes) return Invalid("a pattern's names may have at most ", kMaxBytes, " bytes in all");
  return absl::OkStatus();
}

int64_t BytesOf(const Names& names) {
  int64_t bytes = 0;
  for (const std::string& name : names) bytes += std::ssize(name);
  return bytes;
}

// Follows each of `heads` with each of `tails`.
absl::Status Multiply(Names& heads, const Names& tails) {
  RETURN_IF_ERROR(CheckRoom(std::ssize(heads) * std::ssize(tails),
                            BytesOf(heads) * std::ssize(tails) + BytesOf(tails) * std::ssize(heads)));
  Names products;
  products.reserve(heads.size() * tails.size());
  for (std::string& head : heads) {
    for (size_t i = 0; i + 1 < tails.size(); ++i) products.push_back(head + tails[i]);
    products.push_back(std::move(head) + tails.back());
  }
  heads = std::move(products);
  return absl::OkStatus();
}

struct Range {
  int64_t first = 0;
  int64_t last = 0;
  int64_t step = 1;
  int width = 0;  // To pad numbers to.
  bool letters = false;
};

bool ParseDigits(std::string_view text, int64_t& number) {
  constexpr size_t kMaxDigits = 18;
  return text.size() <= kMaxDigits && std::ranges::all_of(text, absl::ascii_isdigit) &&
         absl::SimpleAtoi(text, &number);
}

std::optional<Range> ParseRange(std::string_view text) {
  const std::vector<std::string_view> parts = absl::StrSplit(text, absl::MaxSplits("..", 2));
  Range range;
  if (parts.size() < 2 || (parts.size() == 3 && (!ParseDigits(parts[2], range.step) || range.step == 0))) {
    return std::nullopt;
  }
  const std::string_view first = parts[0];
  const std::string_view last = parts[1];
  if (ParseDigits(first, range.first) && ParseDigits(last, range.last)) {
    const auto padded = [](std::string_view digits) { return digits.size() > 1 && digits[0] == '0'; };
    if (padded(first) || padded(last)) range.width = static_cast<int>(std::max(first.size(), last.size()));
    return range;
  }
  const auto both = [&](auto is) {
    return first.size() == 1 && last.size() == 1 && is(first[0]) && is(last[0]);
  };
  if (!both(absl::ascii_islower) && !both(absl::ascii_isupper)) return std::nullopt;
  return Range{.first = static_cast<uint8_t>(first[0]),
               .last = static_cast<uint8_t>(last[0]),
               .step = range.step,
               .letters = true};
}

absl::StatusOr<Names> ExpandRange(const Range& range) {
  const int64_t count = std::abs(range.last - range.first) / range.step + 1;
  RETURN_IF_ERROR(CheckRoom(count, 0));
  Names names(count);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t value = range.first + (range.last < range.first ? -i : i) * range.step;
    names[i] = range.letters ? std::string(1, static_cast<char>(value))
                             : absl::StrFormat("%0*d", range.width, value);
  }
  return names;
}

class Expander {
 public:
  explicit Expander(std::string_view pattern) : pattern_(pattern) {}

  absl::Status FindGroups() {
    std::vector<std::vector<size_t>> open;
    for (size_t at = 0; at < pattern_.size(); ++at) {
      const char letter = pattern_[at];
      if (letter == '{') open.emplace_back();
      if (open.size() > kMaxDepth) return Invalid("a pattern's braces may nest at most ", kMaxDepth, " deep");
      if (open.empty() || (letter != '{' && letter != ',' && letter != '}')) continue;
      std::vector<size_t>& marks = open.back();
      marks.push_back(at);
      if (letter != '}') continue;
      const size_t start = marks[0];
      if (marks.size() > 2 || ParseRange(Text(start + 1, at))) groups_[start] = std::move(marks);
      open.pop_back();
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Names> Expand(size_t begin, size_t end) const {
    Names names = {""};
    while (true) {
      const auto group = groups_.lower_bound(begin);
      const size_t plain_end = group == groups_.end() ? end : std::min(group->first, end);
      RETURN_IF_ERROR(Multiply(names, {std::string(Text(begin, plain_end))}));
      if (plain_end == end) return names;
      ASSIGN_OR_RETURN(const Names choices, ExpandGroup(group->second));
      RETURN_IF_ERROR(Multiply(names, choices));
      begin = group->second.back() + 1;
    }
  }

 private:
  std::string_view Text(size_t begin, size_t end) const { return pattern_.substr(begin, end - begin); }

  absl::StatusOr<Names> ExpandGroup(const std::vector<size_t>& marks) const {
    if (marks.size() == 2) return ExpandRange(*ParseRange(Text(marks[0] + 1, marks[1])));
    Names choices;
    int64_t bytes = 0;
    for (size_t i = 0; i + 1 < marks.size(); ++i) {
      ASSIGN_OR_RETURN(const Names more, Expand(marks[i] + 1, marks[i + 1]));
      bytes += BytesOf(more);
      RETURN_IF_ERROR(CheckRoom(std::ssize(choices) + std::ssize(more), bytes));
      choices.insert(choices.end(), more.begin(), more.end());
    }
    return choices;
  }

  std::string_view pattern_;
  // By where it begins, the places of a list's or a range's two braces, and of its own commas between them.
  std::map<size_t, std::vector<size_t>> groups_;
};

}  // namespace

absl::StatusOr<Names> ExpandBraces(std::string_view pattern) {
  // The system would end a path there, and unlike names would open one file.
  if (pattern.find('\0') != std::string_view::npos) return Invalid("a pattern may have no zero byte");
  Expander expander(pattern);
  RETURN_IF_ERROR(expander.FindGroups());
  return expander.Expand(0, pattern.size());
}

}  // namespace sluice
