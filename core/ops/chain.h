// Kernels that go through their operands together, so that each finds in the cache what the last one left.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/graph/graph.h"

namespace sluice::ops {

// Its values are numbered: first its inputs, then the outputs of each link in turn.
struct ChainAttrs {
  struct Type {
    DType dtype = DType::kF32;
    Shape shape;
    Shape order;
  };
  struct Link {
    std::string op;
    fields::Words attrs;
    Shape inputs;
    std::vector<Type> outputs;

    std::string Print() const;
    friend std::string ToString(const Link& link) { return link.Print(); }
  };

  std::vector<Link> links;
  Shape results;
  bool apart = false;  // No result may be written over an input.
};

// (inputs...) -> the `results` of running the links in turn. A link is a view, or a kernel that has Streams,
// all of one size. It streams whatever it reads from other links. Only the first may lead.
extern const OpDef kChain;

// A node that does the work of `links`, whose layouts are chosen, and gives `results` of their kernels.
Node ChainOf(const Graph& graph, const std::vector<const Node*>& links, const ValueIds& results);

// A chain as its kernels see it. Views are gone: an operand is the number of the value that has the memory.
class Chain {
 public:
  struct Link {
    KernelSpec spec;
    Streams streams;
    Shape inputs;
    Shape outputs;
  };

  explicit Chain(const KernelSpec& spec);

  const std::vector<Link>& links() const { return links_; }
  // The output that a leader writes to, which a later link may then write over.
  std::optional<size_t> LeadersOutput() const;
  std::vector<InPlace> InPlacePairs() const;

 private:
  size_t MakerOf(int64_t value) const;
  // Whether a piece of value `old` is not needed once link `writer` stores that piece of value `next`.
  bool MayReplace(int64_t old, int64_t next, size_t writer) const;

  std::vector<Link> links_;
  std::vector<TensorType> types_;
  Shape results_;
  int64_t inputs_;
};

// The op's name, or for a chain those of its kernels: "conv+elementwise".
std::string KernelName(const KernelSpec& spec);

}  // namespace sluice::ops
