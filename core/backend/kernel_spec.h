// An op with its attributes and operand types: all that is needed to choose and prepare a kernel.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/backend/expr.h"
#include "core/backend/tensor_type.h"

namespace sluice {

// An op's compile-time parameters, by name. Reading one that is missing or of another kind is our bug.
class Attrs {
 public:
  using Value = std::variant<int64_t, double, std::vector<int64_t>, Expr>;
  using Map = std::map<std::string, Value, std::less<>>;

  Attrs() = default;
  Attrs(std::initializer_list<Map::value_type> values);

  Attrs& Set(const std::string& name, Value value);
  // A copy with one more attribute.
  Attrs With(const std::string& name, Value value) const;
  Attrs Without(std::initializer_list<std::string> names) const;

  bool Has(std::string_view name) const;
  int64_t Int(std::string_view name) const;
  double Float(std::string_view name) const;
  const std::vector<int64_t>& Ints(std::string_view name) const;
  // The attribute "expr".
  const Expr& expr() const;

  const Map& all() const { return values_; }
  bool operator==(const Attrs&) const = default;

 private:
  const Value& Find(std::string_view name) const;

  Map values_;
};

// core/ops/ops.h gives each op's operands and attributes.
struct KernelSpec {
  std::string op;
  Attrs attrs;
  std::vector<TensorType> inputs;
  std::vector<TensorType> outputs;
};

std::string ToString(const Attrs& attrs);
// Equal for equal specs and for no others, so it serves as a cache key.
std::string ToString(const KernelSpec& spec);

}  // namespace sluice
