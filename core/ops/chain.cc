#include "core/ops/chain.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "absl/strings/str_join.h"
#include "core/ops/rules.h"

namespace sluice::ops {
namespace {

TensorType TypeOf(const ChainAttrs::Type& type) { return {type.dtype, type.shape, Layout(type.order)}; }

Attrs AttrsOf(const ChainAttrs::Link& link) {
  const AttrsType* type = FindOp(link.op)->attrs;
  return type == nullptr ? Attrs() : Attrs(*type, link.attrs);
}

Types TypesOfValues(const KernelSpec& spec) {
  Types types = spec.inputs;
  for (const ChainAttrs::Link& link : spec.attrs.As<ChainAttrs>().links)
    std::ranges::transform(link.outputs, std::back_inserter(types), TypeOf);
  return types;
}

template <typename T>
std::vector<T> Pick(const std::vector<T>& all, const Shape& numbers) {
  std::vector<T> picked;
  for (const int64_t number : numbers) picked.push_back(all[number]);
  return picked;
}

ValueIds OneAfterAnother(Graph& graph, const Node& node) {
  ValueIds values = node.inputs;
  for (const ChainAttrs::Link& link : node.attrs.As<ChainAttrs>().links)
    std::ranges::copy(
        graph.Add(*FindOp(link.op), Pick(values, link.inputs), AttrsOf(link), link.outputs.size()),
        std::back_inserter(values));
  return Pick(values, node.attrs.As<ChainAttrs>().results);
}

double ChainFlops(const KernelSpec& spec) {
  double flops = 0;
  for (const Chain chain(spec); const Chain::Link& link : chain.links())
    flops += link.spec.op->flops == nullptr ? 0 : link.spec.op->flops(link.spec);
  return flops;
}

}  // namespace

// It is made after placement and layouts, so it needs no rules for them.
const OpDef kChain{.name = "chain",
                   .attrs = &kAttrsType<ChainAttrs>,
                   .infer = [](const KernelSpec& spec) -> absl::StatusOr<Types> {
                     return Pick(TypesOfValues(spec), spec.attrs.As<ChainAttrs>().results);
                   },
                   .in_place =
                       [](const KernelSpec& spec) {
                         return spec.attrs.As<ChainAttrs>().apart ? std::vector<InPlace>()
                                                                  : Chain(spec).InPlacePairs();
                       },
                   .flops = ChainFlops,
                   .decomposition = OneAfterAnother};

std::string ChainAttrs::Link::Print() const {
  const auto type = [](std::string* out, const ChainAttrs::Type& each) {
    out->append(ToString(TypeOf(each)));
  };
  return absl::StrCat(op, fields::Print(inputs), " -> ", absl::StrJoin(outputs, " ", type), " ",
                      ToString(AttrsOf(*this)));
}

Node ChainOf(const Graph& graph, const std::vector<const Node*>& links, const ValueIds& results) {
  ValueIds made;
  Node chain{.op = &kChain, .outputs = results, .origin = links[0]->origin};
  for (const Node* link : links) {
    for (const ValueId input : link->inputs) {
      if (std::ranges::count(made, input) + std::ranges::count(chain.inputs, input) == 0)
        chain.inputs.push_back(input);
    }
    made.insert(made.end(), link->outputs.begin(), link->outputs.end());
  }
  made.insert(made.begin(), chain.inputs.begin(), chain.inputs.end());
  const auto numbers = [&](const ValueIds& values) {
    Shape found;
    for (const ValueId value : values) found.push_back(std::ranges::find(made, value) - made.begin());
    return found;
  };
  ChainAttrs attrs{.results = numbers(results)};
  for (const Node* link : links) {
    attrs.links.push_back({std::string(link->op->name), link->attrs.Encode(), numbers(link->inputs)});
    for (const TensorType& type : graph.SpecOf(*link).outputs)
      attrs.links.back().outputs.push_back({type.dtype, type.shape, type.layout.Order(type.shape.size())});
  }
  chain.attrs = std::move(attrs);
  return chain;
}

Chain::Chain(const KernelSpec& spec)
    : types_(TypesOfValues(spec)),
      results_(spec.attrs.As<ChainAttrs>().results),
      inputs_(std::ssize(spec.inputs)) {
  Shape roots(types_.size());
  std::iota(roots.begin(), roots.end(), 0);
  auto next = roots.begin() + inputs_;
  for (const ChainAttrs::Link& stored : spec.attrs.As<ChainAttrs>().links) {
    const OpDef& op = *FindOp(stored.op);
    if (op.kind == OpKind::kView) {
      *next++ = roots[stored.inputs[0]];
      continue;
    }
    Link link{.inputs = Pick(roots, stored.inputs), .outputs = {next, next + std::ssize(stored.outputs)}};
    next += std::ssize(stored.outputs);
    link.spec = {&op, AttrsOf(stored), Pick(types_, stored.inputs), Pick(types_, link.outputs)};
    link.streams = op.streams(link.spec);
    links_.push_back(std::move(link));
  }
}

size_t Chain::MakerOf(int64_t value) const {
  return std::ranges::find_if(links_, [&](const Link& link) { return value <= link.outputs.back(); }) -
         links_.begin();
}

bool Chain::MayReplace(int64_t old, int64_t next, size_t writer) const {
  const Link& maker = links_[MakerOf(next)];
  const auto output = static_cast<size_t>(next - maker.outputs[0]);
  if (std::ranges::count(maker.streams.outputs, output) == 0 || types_[old].dtype != types_[next].dtype)
    return false;
  for (size_t index = 0; index < links_.size(); ++index) {
    const Link& link = links_[index];
    for (size_t input = 0; input < link.inputs.size(); ++input) {
      if (link.inputs[input] != old) continue;
      if (index > writer || std::ranges::count(link.streams.inputs, input) == 0) return false;
      const auto allows = [&](InPlace pair) {
        return pair.input == input && pair.output == (&link == &maker ? output : 0);
      };
      if (index == writer && (link.spec.op->in_place == nullptr ||
                              std::ranges::none_of(link.spec.op->in_place(link.spec), allows)))
        return false;
    }
  }
  return true;
}

std::optional<size_t> Chain::LeadersOutput() const {
  if (!links_[0].streams.leads) return std::nullopt;
  const int64_t own = links_[0].outputs[0];
  auto found = std::ranges::find(results_, own);
  if (found == results_.end())
    found = std::ranges::find_if(results_,
                                 [&](int64_t result) { return MayReplace(own, result, MakerOf(result)); });
  return found == results_.end() ? std::nullopt : std::optional<size_t>(found - results_.begin());
}

std::vector<InPlace> Chain::InPlacePairs() const {
  std::vector<InPlace> pairs;
  const std::optional<size_t> leaders = LeadersOutput();
  for (size_t output = 0; output < results_.size(); ++output) {
    const int64_t result = results_[output];
    for (int64_t input = 0; input < inputs_; ++input) {
      if (types_[input] == types_[result] &&
          MayReplace(input, result, output == leaders ? 0 : MakerOf(result)))
        pairs.push_back({output, static_cast<size_t>(input)});
    }
  }
  return pairs;
}

std::string KernelName(const KernelSpec& spec) {
  if (spec.op != &kChain) return std::string(spec.op->name);
  return absl::StrJoin(Chain(spec).links(), "+",
                       [](std::string* out, const Chain::Link& link) { out->append(link.spec.op->name); });
}

}  // namespace sluice::ops
