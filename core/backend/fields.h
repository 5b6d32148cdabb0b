// Encoding, printing and searching a plain struct, all derived from its declaration.
//
// A field is a number, an enum, a vector, array or optional of those, or such a struct in turn.
#pragma once

#include <bit>
#include <charconv>
#include <cstdint>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <type_traits>
#include <typeinfo>
#include <vector>

#include "boost/pfr/core.hpp"
#include "boost/pfr/core_name.hpp"

namespace sluice::fields {

using Words = std::vector<int64_t>;

template <typename T>
concept List = std::ranges::range<T>;
template <typename T>
concept Optional = std::is_same_v<T, std::optional<typename T::value_type>>;
template <typename T>
concept Struct = std::is_aggregate_v<T> && !List<T>;

template <typename T>
void Encode(const T& value, Words& words) {
  if constexpr (Struct<T>) {
    boost::pfr::for_each_field(value, [&](const auto& field) { Encode(field, words); });
  } else if constexpr (List<T>) {
    words.push_back(std::ssize(value));
    for (const auto& item : value) Encode(item, words);
  } else if constexpr (Optional<T>) {
    words.push_back(value.has_value());
    if (value) Encode(*value, words);
  } else if constexpr (std::is_floating_point_v<T>) {
    words.push_back(std::bit_cast<int64_t>(double{value}));
  } else {
    words.push_back(static_cast<int64_t>(value));
  }
}

// Equal for equal values and for no others.
template <typename T>
Words Encoded(const T& value) {
  Words words;
  Encode(value, words);
  return words;
}

// Takes its words from the front.
template <typename T>
void Decode(std::span<const int64_t>& words, T& value) {
  if constexpr (Struct<T>) {
    boost::pfr::for_each_field(value, [&](auto& field) { Decode(words, field); });
  } else {
    const int64_t word = words.front();
    words = words.subspan(1);
    if constexpr (List<T>) {
      if constexpr (requires { value.resize(0); }) value.resize(word);
      for (auto& item : value) Decode(words, item);
    } else if constexpr (Optional<T>) {
      if (word != 0) Decode(words, value.emplace());
    } else if constexpr (std::is_floating_point_v<T>) {
      value = static_cast<T>(std::bit_cast<double>(word));
    } else {
      value = static_cast<T>(word);
    }
  }
}

template <typename T>
T Decoded(std::span<const int64_t> words) {
  T value{};
  Decode(words, value);
  return value;
}

template <typename T>
std::string Print(const T& value);

template <typename T>
inline const T kDefaults{};

// "eps=1e-05 relu", of the fields that differ from their defaults.
template <Struct T>
std::string PrintFields(const T& value) {
  std::string text;
  boost::pfr::for_each_field(value, [&]<typename Field, typename Index>(const Field& field, Index) {
    if (Encoded(field) == Encoded(boost::pfr::get<Index::value>(kDefaults<T>))) return;
    text.append(text.empty() ? "" : " ").append(boost::pfr::get_name<Index::value, T>());
    if constexpr (std::is_same_v<Field, bool>) {
      if (field) return;
    }
    text.append("=").append(Print(field));
  });
  return text;
}

template <typename T>
std::string Print(const T& value) {
  if constexpr (List<T>) {
    std::string text;
    for (const auto& item : value) text.append(text.empty() ? "" : ",").append(Print(item));
    return "[" + text + "]";
  } else if constexpr (Optional<T>) {
    return value ? Print(*value) : "none";
  } else if constexpr (Struct<T> && requires { ToString(value); }) {
    return ToString(value);
  } else if constexpr (Struct<T>) {
    return "{" + PrintFields(value) + "}";
  } else if constexpr (std::is_floating_point_v<T>) {
    char digits[32];  // The fewest that tell it from every other.
    return {digits, std::to_chars(digits, std::end(digits), value).ptr};
  } else if constexpr (requires { NameOf(value); }) {
    return std::string(NameOf(value));
  } else {
    return std::to_string(static_cast<int64_t>(value));
  }
}

// `value` itself, or the first struct of that type among its fields and theirs, or null.
template <Struct T>
void* Find(T& value, const std::type_info& type) {
  void* found = type == typeid(T) ? &value : nullptr;
  boost::pfr::for_each_field(value, [&]<typename Field>(Field& field) {
    if constexpr (Struct<Field>) found = found != nullptr ? found : Find(field, type);
  });
  return found;
}

}  // namespace sluice::fields
