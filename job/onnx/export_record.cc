// Reads the metadata of PyTorch's newer exporter, whose values are the text that Python prints.
#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "job/onnx/stored.h"

namespace sluice::onnx {
namespace {

template <typename Part>
std::string_view MetadataOf(const Part& part, std::string_view key) {
  const auto found = std::ranges::find(part.metadata_props(), key, &file::Entry::key);
  return found == part.metadata_props().end() ? std::string_view() : found->value();
}

// From "['', 'fc', 'linear']".
std::vector<std::string> QuotedIn(std::string_view text) {
  std::vector<std::string> quoted;
  for (bool inside = false; const std::string_view piece : absl::StrSplit(text, '\'')) {
    if (std::exchange(inside, !inside)) quoted.emplace_back(piece);
  }
  return quoted;
}

}  // namespace

ExportRecord ReadExportRecord(const file::Graph& graph) {
  ExportRecord record;
  for (const auto* ports : {&graph.input(), &graph.value_info()}) {
    for (const file::Port& port : *ports) {
      const std::string_view kind = MetadataOf(port, "pkg.torch.export.graph_signature.InputSpec.kind");
      if (!kind.empty()) record.is_parameter[port.name()] = kind == "PARAMETER";
      const std::string_view sources = MetadataOf(port, "pkg.onnxscript.optimizer.folded_from");
      if (!sources.empty()) record.folded_from[port.name()] = QuotedIn(sources);
    }
  }
  // A line for each tensor: "p_fc_weight: PARAMETER target='fc.weight'".
  for (const std::string_view line :
       absl::StrSplit(MetadataOf(graph, "pkg.torch.export.ExportedProgram.graph_signature"), '\n')) {
    if (!absl::StrContains(line, ": PARAMETER target=")) continue;
    for (const std::string& name : QuotedIn(line)) record.arguments[name] = line.substr(0, line.find(':'));
  }
  return record;
}

NodeSource ReadNodeSource(const file::Node& node) {
  NodeSource source;
  // The modules from the outermost in, and then the call's own name.
  const std::vector<std::string> scopes = QuotedIn(MetadataOf(node, "pkg.torch.onnx.name_scopes"));
  if (scopes.size() >= 2) source.module = scopes.end()[-2];
  // "%linear : [num_users=1] = call_function[target=...](args = (%x, %p_fc_weight), kwargs = {})"
  for (const std::string_view word :
       absl::StrSplit(MetadataOf(node, "pkg.torch.onnx.fx_node"), absl::ByAnyChar(" ,()[]{}"))) {
    if (word.starts_with('%')) source.arguments.emplace(word.substr(1));
  }
  return source;
}

}  // namespace sluice::onnx
