// Fills a plain struct from a section of a job file, whose keys have its fields' names.
#pragma once

#include <string>
#include <string_view>
#include <type_traits>

#include "boost/pfr/core.hpp"
#include "boost/pfr/core_name.hpp"
#include "job/config/schema.h"

namespace sluice::config {

// One value of a key: the key itself, or an item of a list.
struct Item {
  const Section* section;
  const Field* field;
  int index = -1;

  // "beta2" stands for the second of "betas". There must be such a key.
  static Item Named(const Section& section, std::string_view name);

  // Also of a bool or an enum.
  double Number() const;
  int64_t WholeNumber() const;
  // Of a list.
  int size() const { return section->GetReflection()->FieldSize(*section, field); }
};

template <typename T>
void Assign(const Item& item, T& value) {
  if constexpr (std::is_floating_point_v<T>) {
    value = item.Number();
  } else if constexpr (std::is_scalar_v<T>) {
    value = static_cast<T>(item.WholeNumber());
  } else if constexpr (requires { value.has_value(); }) {
    if (ValueCount(*item.section, *item.field) > 0) Assign(item, value.emplace());
  } else if constexpr (std::is_same_v<T, std::string>) {
    value = ScalarText(*item.section, *item.field, item.index);
  } else {
    value.resize(item.size());
    for (int i = 0; i < item.size(); ++i) Assign({item.section, item.field, i}, value[i]);
  }
}

// An enum must have the numbers of the schema's.
template <typename Options>
Options Bind(const Section& section) {
  Options options;
  boost::pfr::for_each_field(options, [&](auto& value, size_t index) {
    Assign(Item::Named(section, boost::pfr::names_as_array<Options>()[index]), value);
  });
  return options;
}

}  // namespace sluice::config
