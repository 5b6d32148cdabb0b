// All that a template can call.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "job/data/text/template/object.h"

namespace sluice::jinja {

struct Builtin {
  enum class Kind : uint8_t { kFilter, kTest, kMethod, kFunction };
  static constexpr size_t kMostParameters = 3;
  // In the order of the parameters. One that was left out is undefined.
  using Arguments = std::array<Object, kMostParameters>;

  std::string_view name;
  std::array<std::string_view, kMostParameters> parameters;
  // `self` is what a filter, test or method applies to.
  Object (*call)(const Object& self, const Arguments& arguments);
};

// Throws an Error that names one that is not supported.
const Builtin& FindBuiltin(Builtin::Kind kind, std::string_view name);
bool IsFunction(std::string_view name);

}  // namespace sluice::jinja
