// Searches the forward graph for each node's signature on the tensor axis, and writes the result down as
// pins.
//
// A layer's weights must be split if its op allows that, and the samples must not be: that is what makes the
// axis tensor parallel. Within those rules the time decides, that of the backward pass included. The search
// goes through the nodes in order, and keeps the cheapest few ways to have placed the values that are still
// to be read.
#include <algorithm>
#include <limits>

#include "absl/container/flat_hash_map.h"
#include "core/base/status.h"
#include "core/ops/collectives.h"
#include "scheduler/cost/cost_model.h"
#include "scheduler/rewrite/lineage.h"
#include "scheduler/sharding/axis_placer.h"
#include "scheduler/sharding/passes.h"

namespace sluice {
namespace {

constexpr size_t kBeamWidth = 64;
// From the cheapest path. It bounds the work for a node, however many values are alive.
constexpr size_t kMostDifferences = 64;

// How a reader takes a value, and how it gives the gradient back.
struct Use {
  Placement wanted;
  Placement gradient;

  bool operator==(const Use&) const = default;
};

// The gradient of a split value is split alike, and that of a partial sum is whole.
Placement GradientOf(Placement value) { return value.split() ? value : Placement::Broadcast(); }

// Ranks that each do a part of a node's work each find a part of a whole operand's gradient.
Use UseOf(const Signature& signature, size_t input) {
  const Placement wanted = signature.inputs[input];
  const bool divided = !IsAllBroadcast(signature.outputs);
  return {wanted, wanted.broadcast() && divided ? Placement::Partial() : GradientOf(wanted)};
}

// A value that is still to be read.
struct Live {
  ValueId value = kNoValue;
  int placement = 0;  // Into the table of placements.
  uint64_t uses = 0;  // A bit for each of its Uses that has been paid for.

  bool operator==(const Live&) const = default;
  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const Live& live) {
    return Hash::combine(std::move(hash), live.value, live.placement, live.uses);
  }
};

struct Path {
  std::vector<Live> live;  // Sorted by value. Only those that differ from the cheapest path's.
  double seconds = 0;
  int parent = 0;  // Among the paths of the node before.
  int option = 0;
};

// The bits depend on the result, so with fixed shares that must not depend on the cluster. Only the
// proportions of these count, which are a GPU's.
constexpr Rates kFixedRates{5e13, 6e14, 2.5e12, 4e-6, {3e11, 1e-5}, {3e11, 1e-5}};
Mesh MeshToSearch(const Strategy& strategy) {
  if (!strategy.fixed_shares) return strategy.mesh();
  return Mesh::Of({.micro_batches = strategy.micro_batches * strategy.data,
                   .tensor = strategy.tensor,
                   .context = strategy.context,
                   .fixed_shares = true});
}

class Search {
 public:
  Search(const Graph& graph, const CompileOptions& options, const VariableHomes& homes)
      : graph_(graph),
        options_(options),
        mesh_(MeshToSearch(options.strategy)),
        rates_(mesh_.fixed_shares() ? kFixedRates : options.rates),
        lineage_(LineageOf(graph)),
        signatures_(TensorOptions(graph, mesh_, options.training.has_value())),
        first_read_(graph.value_count(), -1),
        last_read_(graph.value_count(), -1),
        undecided_(graph.value_count()),
        is_result_(graph.value_count()),
        uses_(graph.value_count()) {
    for (int index = 0; index < std::ssize(graph.nodes); ++index) {
      for (const ValueId input : graph.nodes[index].inputs) {
        if (first_read_[input] < 0) first_read_[input] = index;
        last_read_[input] = index;
      }
    }
    for (ValueId value = 0; value < static_cast<ValueId>(graph.value_count()); ++value) {
      const Sharding& stored = graph.info(value).sharding;
      cheapest_.push_back({value, IndexIn(placements_, stored.empty() ? Placement() : stored[kTensorAxis])});
    }
    for (const GraphOutput& output : graph.outputs) is_result_[output.value] = true;
    for (const Variable& variable : graph.variables)
      undecided_[variable.value] = lineage_[variable.value].weights && !homes.contains(variable.name);
  }

  // A signature for each node.
  std::vector<Signature> Run() {
    std::vector<Path> paths(1);
    std::vector<std::vector<std::pair<int, int>>> history;
    for (int index = 0; index < std::ssize(graph_.nodes); ++index) {
      paths = Advance(paths, index);
      for (auto& choices = history.emplace_back(); const Path& path : paths)
        choices.emplace_back(path.parent, path.option);
    }
    std::vector<Signature> chosen(graph_.nodes.size());
    int path = 0;
    for (size_t index = chosen.size(); index-- > 0;) {
      chosen[index] = signatures_[index][history[index][path].second];
      path = history[index][path].first;
    }
    return chosen;
  }

 private:
  template <typename Item>
  static int IndexIn(std::vector<Item>& table, const Item& item) {
    const auto found = std::ranges::find(table, item);
    if (found == table.end()) table.push_back(item);
    return static_cast<int>(std::ranges::find(table, item) - table.begin());
  }

  // Sizes and times are those of one micro-batch on one data rank.
  double Shares(ValueId value) const {
    return lineage_[value].samples ? mesh_.size(kMicroAxis) * mesh_.size(kDataAxis) *
                                         mesh_.size(kExpertAxis) * mesh_.size(kContextAxis)
                                   : 1;
  }

  double Change(ValueId value, Placement from, Placement to) const {
    if (from == to) return 0;
    if (to.partial()) return std::numeric_limits<double>::infinity();
    const double bytes = static_cast<double>(graph_.info(value).type.bytes()) / Shares(value);
    // Parts travel as runs of memory, so any other split is copied on both sides.
    const bool copied = !from.broadcast() && (from.dim > 0 || to.dim > 0);
    return ReshardSeconds(from, to, bytes, mesh_, kTensorAxis, rates_) +
           (copied ? 2 * (rates_.kernel_seconds + 2 * bytes / rates_.bytes_per_second) : 0);
  }

  bool HasGradient(ValueId value) const {
    return options_.training && lineage_[value].weights && IsFloat(graph_.info(value).type.dtype);
  }

  // Charges for an input, and notes what that leaves behind.
  void Read(Path& path, int index, ValueId value, const Use& use) {
    auto live = std::ranges::lower_bound(path.live, value, {}, &Live::value);
    if (live == path.live.end() || live->value != value) {
      live = path.live.insert(live, cheapest_[value]);
      if (undecided_[value] && first_read_[value] == index && use.wanted.split())
        live->placement = IndexIn(placements_, use.wanted);
    }
    const Placement given = placements_[live->placement];
    if (use == Use{given, GradientOf(given)}) return;
    const uint64_t bit = uint64_t{1} << std::min(IndexIn(uses_[value], use), 63);
    if ((live->uses & bit) != 0) return;
    live->uses |= bit;
    path.seconds += Change(value, given, use.wanted);
    if (HasGradient(value)) path.seconds += Change(value, use.gradient, GradientOf(given));
  }

  Path Extended(Path path, int index, const Signature& signature) {
    const Node& node = graph_.nodes[index];
    for (size_t i = 0; i < node.inputs.size(); ++i) Read(path, index, node.inputs[i], UseOf(signature, i));
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      const ValueId output = node.outputs[i];
      if (is_result_[output]) path.seconds += Change(output, signature.outputs[i], Placement::Broadcast());
      path.live.insert(std::ranges::lower_bound(path.live, output, {}, &Live::value),
                       {output, IndexIn(placements_, signature.outputs[i])});
    }
    std::erase_if(path.live, [&](const Live& live) {
      return last_read_[live.value] <= index || live == cheapest_[live.value];
    });
    return path;
  }

  std::vector<Path> Advance(const std::vector<Path>& paths, int index) {
    const Node& node = graph_.nodes[index];
    const KernelSpec spec = graph_.SpecOf(node);
    const double passes = HasGradient(node.outputs[0]) ? 3 : 1;
    std::vector<Path> next;
    absl::flat_hash_map<std::vector<Live>, size_t> known;
    for (int option = 0; option < std::ssize(signatures_[index]); ++option) {
      const Signature& signature = signatures_[index][option];
      const bool divided = std::ranges::any_of(signature.inputs, &Placement::split) ||
                           std::ranges::any_of(signature.outputs, &Placement::split);
      const double parts = Shares(node.outputs[0]) * (divided ? mesh_.size(kTensorAxis) : 1);
      const double seconds = passes * KernelSeconds(spec, rates_, parts);
      for (int parent = 0; parent < std::ssize(paths); ++parent) {
        Path path =
            Extended({paths[parent].live, paths[parent].seconds + seconds, parent, option}, index, signature);
        if (path.seconds == std::numeric_limits<double>::infinity()) continue;
        const auto [entry, is_new] = known.try_emplace(path.live, next.size());
        if (is_new)
          next.push_back(std::move(path));
        else if (path.seconds < next[entry->second].seconds)
          next[entry->second] = std::move(path);
      }
    }
    std::ranges::stable_sort(next, {}, &Path::seconds);
    next.resize(std::min(next.size(), kBeamWidth));
    Rebase(next);
    return next;
  }

  // Makes the first of the paths the one that all are told apart from.
  void Rebase(std::vector<Path>& paths) {
    if (paths.empty()) return;
    std::vector<Live> before = paths[0].live;
    for (Live& live : before) std::swap(live, cheapest_[live.value]);
    for (Path& path : paths) {
      std::vector<Live> whole;
      std::ranges::set_union(path.live, before, std::back_inserter(whole), {}, &Live::value, &Live::value);
      std::erase_if(whole, [&](const Live& live) { return live == cheapest_[live.value]; });
      path.live = std::move(whole);
    }
    std::erase_if(paths, [](const Path& path) { return path.live.size() > kMostDifferences; });
  }

  const Graph& graph_;
  const CompileOptions& options_;
  Mesh mesh_;
  Rates rates_;
  std::vector<Lineage> lineage_;
  std::vector<std::vector<Signature>> signatures_;
  std::vector<int> first_read_;
  std::vector<int> last_read_;
  std::vector<bool> undecided_;  // A new variable is stored as its first reader wants it.
  std::vector<bool> is_result_;
  std::vector<std::vector<Use>> uses_;
  std::vector<Live> cheapest_;  // Each value, as the cheapest path so far has it.
  std::vector<Placement> placements_{Placement::Broadcast()};
};

// Pins each value where it, or its gradient, must change. Readers that use it alike share a pin, so that
// their gradients are added before they are summed over the ranks.
void WritePins(Graph& graph, const std::vector<Signature>& chosen, const VariableHomes& homes) {
  const size_t count = graph.value_count();
  std::vector<Placement> placements(count);
  std::vector<bool> undecided(count);
  std::vector<bool> made_in_shares(count);  // From whole operands, which placement does only when asked.
  for (const Variable& variable : graph.variables) {
    if (variable.kind == Variable::Kind::kOptimizer) continue;
    placements[variable.value] = graph.info(variable.value).sharding[kTensorAxis];
    undecided[variable.value] = !homes.contains(variable.name);
  }
  // Views of what a pin gathers. That pin sums their gradients as it scatters them.
  std::vector<bool> gathered(count);
  std::vector<std::vector<std::pair<Use, ValueId>>> pins(count);
  std::vector<Node> nodes = std::exchange(graph.nodes, {});
  for (size_t index = 0; index < nodes.size(); ++index) {
    Node& node = nodes[index];
    graph.origin = node.origin;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const ValueId value = node.inputs[i];
      const Use use = UseOf(chosen[index], i);
      if (undecided[value] && use.wanted.split())
        placements[value] = graph.info(value).sharding[kTensorAxis] = use.wanted;
      undecided[value] = false;
      const Placement given = placements[value];
      if (node.op->kind == OpKind::kView)
        gathered[node.outputs[0]] = use.wanted.broadcast() && (given.split() || gathered[value]);
      if (gathered[value] && use.wanted.broadcast()) continue;
      if (use == Use{given, GradientOf(given)} && !made_in_shares[value]) continue;
      auto pin = std::ranges::find(pins[value], use, &std::pair<Use, ValueId>::first);
      if (pin == pins[value].end())
        pin = pins[value].insert(pin,
                                 {use, ops::Pin(graph, value, {kTensorAxis, use.wanted, GradientOf(given)})});
      node.inputs[i] = pin->second;
    }
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      placements[node.outputs[i]] = chosen[index].outputs[i];
      made_in_shares[node.outputs[i]] =
          chosen[index].outputs[i].split() && IsAllBroadcast(chosen[index].inputs);
    }
    graph.nodes.push_back(std::move(node));
  }
}

}  // namespace

void SearchTensorAxis(Graph& graph, const CompileOptions& options, const VariableHomes& homes) {
  if (options.strategy.tensor == 1) return;
  const std::vector<Signature> chosen = Search(graph, options, homes).Run();
  WritePins(graph, chosen, homes);
  const auto whole = [](const Signature& signature) { return IsAllBroadcast(signature.inputs); };
  if (!homes.empty() || !std::ranges::all_of(chosen, whole)) return;
  graph.origin = {};
  graph.Fail(WithCause(
      {Cause::Kind::kTensor},
      Invalid("the job has ", options.strategy.tensor,
              " tensor-parallel ranks, but no layer of the model has a weight that its op can split")));
}

}  // namespace sluice
