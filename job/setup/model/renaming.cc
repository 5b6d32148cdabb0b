#include "job/setup/model/renaming.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <ranges>
#include <set>
#include <string_view>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "core/base/status.h"

namespace sluice {
namespace {

bool IsNumber(char letter) { return letter == '#' || letter == '$'; }

std::optional<std::string> Rewrite(std::string_view name, std::string_view from, std::string_view to,
                                   int64_t shift) {
  std::vector<int64_t> numbers;
  for (const char letter : from) {
    if (!IsNumber(letter)) {
      if (!absl::ConsumePrefix(&name, {&letter, 1})) return std::nullopt;
      continue;
    }
    const std::string_view digits = name.substr(0, name.find_first_not_of("0123456789"));
    int number = 0;
    if (!absl::SimpleAtoi(digits, &number)) return std::nullopt;
    numbers.push_back(number + (letter == '$' ? shift : 0));
    name.remove_prefix(digits.size());
  }
  std::string rewritten;
  for (size_t next = 0; const char letter : to)
    rewritten += IsNumber(letter) ? absl::StrCat(numbers[next++]) : std::string(1, letter);
  return rewritten.append(name);
}

std::optional<std::string> OurName(const std::string& theirs, std::span<const Renaming> rules) {
  for (const Renaming& rule : rules) {
    if (std::optional<std::string> ours = Rewrite(theirs, rule.theirs, rule.ours, 1)) return ours;
  }
  return std::nullopt;
}

std::vector<std::string> TheirNames(const std::string& ours, std::span<const Renaming> rules) {
  std::vector<std::string> names;
  for (const Renaming& rule : rules) {
    if (const std::optional<std::string> theirs = Rewrite(ours, rule.ours, rule.theirs, -1))
      names.push_back(*theirs);
  }
  return names;
}

absl::StatusOr<Tensor> Join(const Tensors& weights, const std::vector<std::string>& parts) {
  for (const std::string& part : parts) {
    if (!weights.contains(part)) return Invalid("the weights do not fit the model; ", part, " is missing");
  }
  const Tensor& first = weights.at(parts[0]);
  if (parts.size() == 1 || first.size() == 0 || first.shape().empty()) return first;
  Shape shape = first.shape();
  shape[0] *= std::ssize(parts);
  Tensor whole(first.dtype(), shape);
  for (int64_t i = 0; i < std::ssize(parts); ++i) {
    const Tensor part = weights.at(parts[i]).Cast(first.dtype());
    if (part.shape() != first.shape()) {
      return Invalid("the weights do not fit the model; ", parts[i], " is ", ToString(part.shape()), ", but ",
                     parts[0], " is ", ToString(first.shape()));
    }
    std::memcpy(static_cast<char*>(whole.data()) + i * part.bytes(), part.data(), part.bytes());
  }
  return whole;
}

Tensor PartOf(const Tensor& whole, int64_t index, int64_t parts) {
  if (parts == 1) return whole;
  Shape shape = whole.shape();
  shape[0] /= parts;
  Tensor part(whole.dtype(), shape);
  std::memcpy(part.data(), static_cast<const char*>(whole.data()) + index * part.bytes(), part.bytes());
  return part;
}

}  // namespace

std::string Unwrapped(const std::string& name) {
  std::string_view rest = name;
  while (absl::ConsumePrefix(&rest, "module.") || absl::ConsumePrefix(&rest, "_orig_mod.")) {
  }
  return std::string(rest);
}

bool HasNameThatBegins(const Tensors& weights, std::string_view start) {
  return std::ranges::any_of(std::views::keys(weights),
                             [&](const std::string& name) { return Unwrapped(name).starts_with(start); });
}

absl::StatusOr<Tensors> ToOurNames(const Tensors& weights, std::span<const Renaming> rules) {
  Tensors theirs;
  for (const auto& [name, tensor] : weights) {
    if (!theirs.emplace(Unwrapped(name), tensor).second)
      return Invalid("the weights hold ", Unwrapped(name), " twice, with different prefixes");
  }
  Tensors ours;
  std::set<std::string> used;
  for (const auto& [name, tensor] : theirs) {
    if (used.contains(name)) continue;
    const std::optional<std::string> own = OurName(name, rules);
    const std::vector<std::string> parts = own ? TheirNames(*own, rules) : std::vector<std::string>();
    if (std::ranges::count(parts, name) == 0 || theirs.contains(*own)) {
      ours[name] = tensor;
      continue;
    }
    ASSIGN_OR_RETURN(ours[*own], Join(theirs, parts));
    used.insert(parts.begin(), parts.end());
  }
  return ours;
}

Tensors ToTheirNames(const Tensors& weights, std::span<const Renaming> rules) {
  Tensors theirs;
  for (const auto& [name, tensor] : weights) {
    const std::vector<std::string> parts = TheirNames(name, rules);
    if (parts.empty()) theirs[name] = tensor;
    for (int64_t i = 0; i < std::ssize(parts); ++i) theirs[parts[i]] = PartOf(tensor, i, std::ssize(parts));
  }
  return theirs;
}

}  // namespace sluice
