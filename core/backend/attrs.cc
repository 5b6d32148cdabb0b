#include "core/backend/kernel_spec.h"

#include <glog/logging.h>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace sluice {

Attrs::Attrs(std::initializer_list<Map::value_type> values) : values_(values) {}

Attrs& Attrs::Set(const std::string& name, Value value) {
  values_[name] = std::move(value);
  return *this;
}

Attrs Attrs::With(const std::string& name, Value value) const {
  return Attrs(*this).Set(name, std::move(value));
}

const Attrs::Value& Attrs::Find(std::string_view name) const {
  const auto found = values_.find(name);
  CHECK(found != values_.end()) << "no attribute " << name << " in " << ToString(*this);
  return found->second;
}

Attrs Attrs::Without(std::initializer_list<std::string> names) const {
  Attrs rest = *this;
  for (const std::string& name : names) rest.values_.erase(name);
  return rest;
}

bool Attrs::Has(std::string_view name) const { return values_.contains(name); }
int64_t Attrs::Int(std::string_view name) const { return std::get<int64_t>(Find(name)); }
double Attrs::Float(std::string_view name) const { return std::get<double>(Find(name)); }
const std::vector<int64_t>& Attrs::Ints(std::string_view name) const {
  return std::get<std::vector<int64_t>>(Find(name));
}
const Expr& Attrs::expr() const { return std::get<Expr>(Find("expr")); }

std::string ToString(const Attrs& attrs) {
  struct Printer {
    std::string operator()(int64_t value) const { return absl::StrCat(value); }
    std::string operator()(double value) const { return absl::StrFormat("%.15g", value); }
    std::string operator()(const std::vector<int64_t>& value) const { return ToString(value); }
    std::string operator()(const Expr& value) const { return ToString(value); }
  };
  return absl::StrJoin(attrs.all(), " ", [](std::string* out, const auto& attr) {
    absl::StrAppend(out, attr.first, "=", std::visit(Printer{}, attr.second));
  });
}

std::string ToString(const KernelSpec& spec) {
  const auto type = [](std::string* out, const TensorType& value) { out->append(ToString(value)); };
  return absl::StrCat(spec.op, "(", absl::StrJoin(spec.inputs, ", ", type), ") -> ",
                      absl::StrJoin(spec.outputs, ", ", type), " ", ToString(spec.attrs));
}

}  // namespace sluice
