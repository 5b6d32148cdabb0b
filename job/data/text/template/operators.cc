#include "job/data/text/template/operators.h"

#include <algorithm>
#include <compare>
#include <cstring>

#include "job/data/text/template/characters.h"

namespace sluice::jinja {
namespace {

bool IsSequence(const Object& value) {
  return value.is(Object::Kind::kList) || value.is(Object::Kind::kTuple);
}

// Python's have no limit, so what does not fit is refused.
Object Narrowed(__int128 value) {
  if (value != static_cast<int64_t>(value)) Throw("an integer has more than 64 bits");
  return Object::Integer(static_cast<int64_t>(value));
}

__int128 Wide(const Object& value) { return value.integer(); }

__int128 FlooredQuotient(const Object& left, const Object& right) {
  const __int128 dividend = Wide(left);
  const __int128 divisor = Wide(right);
  if (divisor == 0) Throw("it divides by zero");
  return dividend / divisor - static_cast<int>(dividend % divisor != 0 && (dividend < 0) != (divisor < 0));
}

Object Concatenated(const Object& left, const Object& right) {
  std::string text = Printed(left);
  Print(right, text);
  return Object::String(text);
}

Object Added(const Object& left, const Object& right) {
  if (left.is_integral() && right.is_integral()) return Narrowed(Wide(left) + Wide(right));
  if (left.kind() != right.kind() || (!left.is(Object::Kind::kString) && !IsSequence(left)))
    Throw("cannot add ", left.Description(), " and ", right.Description());
  if (!IsSequence(left)) return Concatenated(left, right);
  Object::Items items = left.items();
  items.insert(items.end(), right.items().begin(), right.items().end());
  return Object::List(std::move(items), left.kind());
}

std::partial_ordering Order(const Object& left, const Object& right) {
  if (left.is_integral() && right.is_integral()) return left.integer() <=> right.integer();
  if (left.is_number()) return left.number() <=> right.number();
  SpendBytes(left.string().size());
  return left.string() <=> right.string();
}

bool Holds(const Object& whole, const Object& part) {
  if (whole.is(Object::Kind::kString)) return Search(whole.string(), part.string()) != std::string_view::npos;
  if (whole.is(Object::Kind::kDict))
    return part.is(Object::Kind::kString) && whole.Member(part.string()).defined();
  const Object list = whole.Iterated();
  return std::ranges::find(list.items(), part) != list.items().end();
}

// Where each character begins, and then the end.
std::vector<uint32_t> CharacterStarts(std::string_view text) {
  SpendBytes(text.size() * sizeof(uint32_t));
  std::vector<uint32_t> starts;
  for (uint32_t at = 0; at <= text.size(); ++at) {
    if (at == text.size() || !ContinuesCharacter(text[at])) starts.push_back(at);
  }
  return starts;
}

// The places that a slice takes, of `size`.
template <typename Take>
void ForEachPlace(int64_t size, const Object& start, const Object& stop, const Object& step, Take take) {
  const int64_t stride = step.given() ? std::clamp(step.integer(), -size - 1, size + 1) : 1;
  if (stride == 0) Throw("a slice's step is 0");
  const int64_t low = stride > 0 ? 0 : -1;
  const int64_t high = low + size;
  const auto place = [&](const Object& bound, int64_t otherwise) {
    return bound.given() ? std::clamp(bound.integer() + (bound.integer() < 0 ? size : 0), low, high)
                         : otherwise;
  };
  const int64_t end = place(stop, stride > 0 ? high : low);
  for (int64_t at = place(start, stride > 0 ? low : high); stride > 0 ? at < end : at > end; at += stride)
    take(at);
}

// Jinja would give the method itself.
void RefuseDictMethod(const Object& value, std::string_view name) {
  if (value.is(Object::Kind::kDict) &&
      (name == "items" || name == "keys" || name == "values" || name == "get"))
    Throw("the method \"", name, "\" is supported only in a call");
}

}  // namespace

BinaryOperator FindOperator(std::string_view symbol) {
  using In = const Object&;
  static constexpr std::pair<std::string_view, BinaryOperator> kOperators[] = {
      {"+", Added},
      {"~", Concatenated},
      {"-", [](In a, In b) { return Narrowed(Wide(a) - Wide(b)); }},
      {"*", [](In a, In b) { return Narrowed(Wide(a) * Wide(b)); }},
      {"//", [](In a, In b) { return Narrowed(FlooredQuotient(a, b)); }},
      {"%", [](In a, In b) { return Narrowed(Wide(a) - FlooredQuotient(a, b) * Wide(b)); }},
      {"==", [](In a, In b) { return Object::Bool(a == b); }},
      {"!=", [](In a, In b) { return Object::Bool(a != b); }},
      {"<", [](In a, In b) { return Object::Bool(Order(a, b) < 0); }},
      {"<=", [](In a, In b) { return Object::Bool(Order(a, b) <= 0); }},
      {">", [](In a, In b) { return Object::Bool(Order(a, b) > 0); }},
      {">=", [](In a, In b) { return Object::Bool(Order(a, b) >= 0); }},
      {"in", [](In a, In b) { return Object::Bool(Holds(b, a)); }},
      {"not in", [](In a, In b) { return Object::Bool(!Holds(b, a)); }}};
  for (const auto& [name, apply] : kOperators) {
    if (name == symbol) return apply;
  }
  return nullptr;
}

Object Attribute(const Object& value, std::string_view name) {
  if (!value.defined()) Throw("cannot take \"", name, "\" of ", value.Description());
  RefuseDictMethod(value, name);
  return value.Member(name);
}

Object Subscript(const Object& value, const Object& key) {
  if (!value.defined()) Throw("cannot take an item of ", value.Description());
  if (key.is(Object::Kind::kString)) {
    Object member = value.Member(key.string());
    if (!member.defined()) RefuseDictMethod(value, key.string());
    return member;
  }
  if (!key.is_integral()) return {};
  if (value.is(Object::Kind::kString)) {
    const Object character =
        Slice(value, key, key.integer() == -1 ? Object() : Added(key, Object::Integer(1)), {});
    if (character.IsTrue()) return character;
  } else if (IsSequence(value)) {
    const int64_t size = std::ssize(value.items());
    if (key.integer() >= -size && key.integer() < size) return value.items()[(key.integer() + size) % size];
  }
  return Object::Undefined(absl::StrCat("item ", key.integer()));
}

Object Slice(const Object& value, const Object& start, const Object& stop, const Object& step) {
  if (IsSequence(value)) {
    Object::Items items;
    ForEachPlace(std::ssize(value.items()), start, stop, step,
                 [&](int64_t at) { items.push_back(value.items()[at]); });
    return Object::List(std::move(items), value.kind());
  }
  const std::string& text = value.string();
  const std::vector<uint32_t> starts = CharacterStarts(text);
  std::string taken;
  ForEachPlace(std::ssize(starts) - 1, start, stop, step,
               [&](int64_t at) { taken.append(text, starts[at], starts[at + 1] - starts[at]); });
  return Object::String(taken);
}

size_t Search(std::string_view text, std::string_view part, size_t from) {
  const auto* found =
      static_cast<const char*>(memmem(text.data() + from, text.size() - from, part.data(), part.size()));
  const size_t at = found == nullptr ? text.size() : found - text.data();
  SpendBytes(at - from + part.size());
  return found == nullptr ? std::string_view::npos : at;
}

}  // namespace sluice::jinja
