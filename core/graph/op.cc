#include "core/graph/op.h"

#include <map>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "glog/logging.h"

namespace sluice {
namespace {

std::map<std::string_view, const OpDef*>& OpsByName() {
  static auto* const ops = new std::map<std::string_view, const OpDef*>;
  return *ops;
}

}  // namespace

OpDef::Listing::Listing(const OpDef* op) {
  CHECK(OpsByName().emplace(op->name, op).second) << "two ops are named " << op->name;
}

const OpDef* FindOp(std::string_view name) {
  const auto found = OpsByName().find(name);
  return found == OpsByName().end() ? nullptr : found->second;
}

std::vector<const OpDef*> AllOps() {
  const auto ops = std::views::values(OpsByName());
  return {ops.begin(), ops.end()};
}

std::string ToString(const KernelSpec& spec) {
  const auto type = [](std::string* out, const TensorType& value) { out->append(ToString(value)); };
  return absl::StrCat(spec.op->name, "(", absl::StrJoin(spec.inputs, ", ", type), ") -> ",
                      absl::StrJoin(spec.outputs, ", ", type), " ", ToString(spec.attrs));
}

}  // namespace sluice
