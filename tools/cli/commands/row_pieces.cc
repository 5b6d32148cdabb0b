#include "tools/cli/commands/row_pieces.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "core/backend/host_tensor.h"
#include "core/base/status.h"
#include "core/graph/graph.h"
#include "core/graph/signatures.h"
#include "core/ops/ops.h"
#include "job/record/recorder.h"

namespace sluice {
namespace {

// For a piece's activations. Larger pieces are no faster.
constexpr int64_t kMostPieceBytes = int64_t{256} << 20;
// With one row, an exporter's reshapes and squeezes may mean something else.
constexpr int64_t kLeastRows = 2;

absl::StatusOr<Graph> Record(JobSpec spec, const RowPieces& pieces, int64_t rows) {
  spec.predicts = true;
  StepKind kind{Mode::kEvaluate};
  for (const InputSpec& input : spec.inputs) {
    Shape& shape = kind.shapes[input.name] = input.shape;
    if (pieces.cut.contains(input.name)) shape[0] = rows;
  }
  ASSIGN_OR_RETURN(Graph graph, Recorder::Record(spec, kind, Strategy()));
  // The verdict on the indices covers all rows, but each piece has its own.
  if (!graph.index_rules.empty()) graph.outputs.pop_back();
  return graph;
}

// The most that values which follow from the inputs take at one time.
int64_t ActivationBytes(const Graph& graph) {
  const std::vector<std::vector<int>> consumers = graph.Consumers();
  std::vector<bool> active(graph.value_count());
  std::vector<int64_t> freed_after(graph.nodes.size());
  int64_t bytes = 0;
  const auto add = [&](ValueId value) {
    active[value] = true;
    const std::vector<int>& readers = consumers[value];
    if (readers.empty()) return;
    bytes += graph.type(value).bytes();
    if (std::ranges::min(readers) != Graph::kResult)
      freed_after[std::ranges::max(readers)] += graph.type(value).bytes();
  };
  for (const GraphInput& input : graph.inputs) add(input.value);
  int64_t most = bytes;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    const Node& node = graph.nodes[i];
    if (std::ranges::any_of(node.inputs, [&](ValueId value) { return active[value]; }))
      std::ranges::for_each(node.outputs, add);
    most = std::max(most, bytes);
    bytes -= freed_after[i];
  }
  return most;
}

int64_t BytesForPiece(const JobSpec& spec, const Graph& graph) {
  if (!spec.memory_limit) return kMostPieceBytes;
  // Weights may be packed into a second copy, and the plan has two slots at each end, and workspace.
  int64_t spare = *spec.memory_limit;
  for (const Variable& variable : graph.variables) spare -= 2 * graph.type(variable.value).bytes();
  return std::min(spare / 4, kMostPieceBytes);
}

// Shows that a graph's rows are independent, by the ops' rules for sharding: it gives each row a rank of its
// own, and finds no need for a collective. The graph of a piece must be the same but for its sizes, since a
// model may have worked the number of rows into its arithmetic.
class RowCheck {
 public:
  RowCheck(const Graph& whole, const Graph& piece, const RowPieces& pieces)
      : whole_(whole), piece_(piece), pieces_(pieces), placements_(whole.value_count()) {}

  bool Holds() {
    if (whole_.value_count() != piece_.value_count() || whole_.nodes.size() != piece_.nodes.size() ||
        whole_.constants.size() != piece_.constants.size() ||
        whole_.ResultValues() != piece_.ResultValues()) {
      return false;
    }
    for (const Variable& variable : whole_.variables) placements_[variable.value] = Placement::Broadcast();
    for (const GraphInput& input : whole_.inputs)
      placements_[input.value] =
          pieces_.cut.contains(input.name) ? Placement::Split(0) : Placement::Broadcast();
    for (size_t i = 0; i < whole_.constants.size(); ++i) {
      if (Same(whole_.constants[i], piece_.constants[i]))
        placements_[whole_.constants[i].value] = Placement::Broadcast();
    }
    for (size_t i = 0; i < whole_.nodes.size(); ++i) {
      if (Same(whole_.nodes[i], piece_.nodes[i])) Place(whole_.nodes[i]);
    }
    return std::ranges::all_of(whole_.outputs, [&](const GraphOutput& output) {
      return placements_[output.value] == Placement::Split(0) &&
             whole_.shape(output.value)[0] == pieces_.all_rows &&
             piece_.shape(output.value)[0] == pieces_.rows;
    });
  }

 private:
  static bool Same(const GraphConstant& a, const GraphConstant& b) {
    return a.value == b.value && a.tensor.dtype() == b.tensor.dtype() && SameValues(a.tensor, b.tensor);
  }

  static bool Same(const Node& a, const Node& b) {
    return a.op == b.op && a.inputs == b.inputs && a.outputs == b.outputs &&
           a.attrs.WithShape(Shape()) == b.attrs.WithShape(Shape());
  }

  void Place(const Node& node) {
    std::vector<Placement> inputs;
    for (const ValueId input : node.inputs) {
      if (!placements_[input]) return;
      inputs.push_back(*placements_[input]);
    }
    const auto split = std::ranges::find_if(inputs, &Placement::split);
    if (split == inputs.end()) return PlaceUniform(node);
    if (node.op->signatures == nullptr) return;
    const KernelSpec spec = whole_.SpecOf(node);
    for (const Signature& given : node.op->signatures(spec, {static_cast<int>(pieces_.all_rows)})) {
      const std::optional<Signature> signature =
          Refined(*node.op, spec, given, split - inputs.begin(), *split, pieces_.all_rows);
      if (!signature || signature->inputs != inputs ||
          !std::ranges::all_of(signature->outputs, &Placement::split))
        continue;
      for (size_t i = 0; i < node.outputs.size(); ++i) placements_[node.outputs[i]] = signature->outputs[i];
      return;
    }
  }

  // A node that reads no row gives the same in each piece, or spreads that over the rows.
  void PlaceUniform(const Node& node) {
    for (const ValueId output : node.outputs) {
      Shape shape = piece_.shape(output);
      if (shape == whole_.shape(output)) {
        placements_[output] = Placement::Broadcast();
      } else if (node.op == &ops::kElementwise && !shape.empty() &&
                 std::exchange(shape[0], pieces_.all_rows) == pieces_.rows && shape == whole_.shape(output)) {
        placements_[output] = Placement::Split(0);
      }
    }
  }

  const Graph& whole_;
  const Graph& piece_;
  const RowPieces& pieces_;
  // Nothing for a value that a piece would get wrong. That matters only if an output needs it.
  std::vector<std::optional<Placement>> placements_;
};

}  // namespace

std::optional<RowPieces> RowPieces::Of(const JobSpec& spec) {
  RowPieces pieces;
  for (const InputSpec& input : spec.inputs) {
    if (!input.shape.empty()) pieces.all_rows = std::max(pieces.all_rows, input.shape[0]);
  }
  if (spec.finish || pieces.all_rows <= kLeastRows || !std::in_range<int>(pieces.all_rows))
    return std::nullopt;
  for (const InputSpec& input : spec.inputs) {
    if (!input.shape.empty() && input.shape[0] == pieces.all_rows) pieces.cut.insert(input.name);
  }
  // Any fault in the model is reported when it is compiled.
  const absl::StatusOr<Graph> whole = Record(spec, pieces, pieces.all_rows);
  // One more input keys random numbers, which differ from call to call.
  if (!whole.ok() || whole->inputs.size() > spec.inputs.size()) return std::nullopt;
  const int64_t row_bytes = ActivationBytes(*whole) / pieces.all_rows + 1;
  const int64_t most_rows = std::max(BytesForPiece(spec, *whole) / row_bytes, kLeastRows);
  if (most_rows >= pieces.all_rows) return std::nullopt;
  pieces.rows = CeilDiv(pieces.all_rows, CeilDiv(pieces.all_rows, most_rows));
  const absl::StatusOr<Graph> piece = Record(spec, pieces, pieces.rows);
  if (!piece.ok() || !RowCheck(*whole, *piece, pieces).Holds()) return std::nullopt;
  return pieces;
}

}  // namespace sluice
