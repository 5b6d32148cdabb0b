// Refuses to train a file that may not be the model which was exported.
#include <algorithm>
#include <iterator>

#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "core/base/status.h"
#include "job/onnx/network.h"

namespace sluice::onnx {
namespace {

using Names = std::set<std::string>;

constexpr std::string_view kRecipe =
    ", so training would give another model than PyTorch's; export the model again with sluice.export";

Names Without(const Names& names, const Names& others) {
  Names rest;
  std::ranges::set_difference(names, others, std::inserter(rest, rest.end()));
  return rest;
}

std::string SomeOf(const Names& names) {
  return absl::StrCat("\"", *names.begin(), "\"",
                      names.size() > 1 ? absl::StrCat(" and ", names.size() - 1, " more") : "");
}

// In YAML, the shell patterns that match just these names.
std::string PatternsFor(const Names& names) {
  const auto print = [](std::string* out, const std::string& name) {
    const std::string pattern =
        absl::StrReplaceAll(name, {{"\\", "\\\\"}, {"*", "\\*"}, {"?", "\\?"}, {"[", "\\["}});
    absl::StrAppend(out, "\"", absl::StrReplaceAll(absl::Utf8SafeCHexEscape(pattern), {{"\\'", "'"}}), "\"");
  };
  return absl::StrCat("[", absl::StrJoin(names, ", ", print), "]");
}

}  // namespace

absl::Status CheckTrainable(const Network& network, const Names& frozen) {
  if (network.own && network.own->outputs.empty())
    return Invalid("sluice.export was given training=False, so the file has no graph to train");
  if (!network.lost.empty() && !std::ranges::includes(frozen, network.parameters)) {
    return Invalid("the exporter's optimiser has merged, folded or removed the parameter ",
                   SomeOf(network.lost), kRecipe);
  }
  if (const Names folded = Without(network.folded, frozen); !folded.empty()) {
    return Invalid("the exporter has computed the initialiser ", SomeOf(folded),
                   " from the model's tensors, which folds batch norm away and splits tied weights", kRecipe);
  }
  const Names undeclared = Without(network.undeclared, frozen);
  if (undeclared.empty()) return absl::OkStatus();
  const std::string patterns = PatternsFor(undeclared);
  return Invalid("the file does not say what trains: ", SomeOf(undeclared),
                 " could be either a buffer or a parameter. Add these lines to the job's `model`, then keep "
                 "only the buffers in "
                 "`freeze` and only the parameters in `onnx.train` (in C++: JobBuilder::Freeze, and the "
                 "second argument of OnnxModel::Load):\n  freeze: ",
                 patterns, "\n  onnx:\n    train: ", patterns);
}

}  // namespace sluice::onnx
