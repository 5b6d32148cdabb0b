// The definition of a primitive op: the properties by which passes treat any op.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "core/backend/kernel_spec.h"
#include "core/backend/mesh.h"

namespace sluice {

class Graph;
class Target;
struct Node;

using ValueId = int32_t;
inline constexpr ValueId kNoValue = -1;
using ValueIds = std::vector<ValueId>;

// One legal way to run an op across one mesh axis with no communication.
struct Signature {
  std::vector<Placement> inputs;
  std::vector<Placement> outputs;
};

struct GradientRequest {
  const Node& node;
  ValueIds output_grads;     // kNoValue where the loss does not depend on that output.
  std::vector<bool> wanted;  // For each input.
};

// An output that may be written over an input, if both have one type and the input has no later reader.
struct InPlace {
  size_t output = 0;
  size_t input = 0;
};

// The operands, all of one size, that a kernel can go through together in memory order, a piece at a time. It
// needs its other inputs whole, and gives its other outputs at the end. Optional ones may be listed.
struct Streams {
  std::vector<size_t> inputs;
  std::vector<size_t> outputs;
  // As a product, it chooses its own pieces, and needs the whole of its one output's memory.
  bool leads = false;
};

enum class OpKind : uint8_t {
  kKernel,
  kView,        // Its output is its input's memory.
  kCollective,  // Communicates with other ranks.
  kReshard,     // Changes only the sharding or the stage. Partitioning replaces it.
};

// What mixed precision does with an op's float operands.
enum class PrecisionClass : uint8_t {
  kFull,  // They are f32.
  kLow,   // They are narrowed to 16 bits, which is where the speed comes from.
  kAny,   // They stay as they come.
};

// The splits with groups or a unit that an op's signatures allow, besides those that they name.
enum class Cuts : uint8_t {
  kAny,         // It does not matter to the op where its elements are in the whole.
  kContiguous,  // Any unit, but no groups.
  kNone,
};

struct OpDef {
  std::string_view name;
  const AttrsType* attrs = nullptr;  // &kAttrsType of its struct.
  OpKind kind = OpKind::kKernel;
  PrecisionClass precision = PrecisionClass::kFull;

  // The shape rule: the row-major outputs of a spec that has none yet, or what is wrong with it.
  absl::StatusOr<std::vector<TensorType>> (*infer)(const KernelSpec& spec) = nullptr;

  // Adds the nodes for the wanted inputs' gradients and returns one id for each input. Null means that
  // no gradient flows through the op.
  ValueIds (*gradient)(Graph& graph, const GradientRequest& request) = nullptr;

  // The legal shardings over the last of `parts`, apart from all-Broadcast, which every op has. Any before it
  // are outer mesh axes that have split the node already. A signature's splits all cut one index.
  std::vector<Signature> (*signatures)(const KernelSpec& spec, const Parts& parts) = nullptr;
  Cuts cuts = Cuts::kAny;

  // Rewrites attributes for a rank that holds these boxes of the inputs and outputs. Attrs::shape is
  // rewritten without this.
  void (*localize)(Attrs& attrs, const std::vector<Box>& inputs, const std::vector<Box>& outputs) = nullptr;

  // Given the layouts that the inputs have, sets those that the kernel reads and writes. Null means
  // row-major throughout.
  void (*layouts)(KernelSpec& spec, const Target& target) = nullptr;

  // In order of preference.
  std::vector<InPlace> (*in_place)(const KernelSpec& spec) = nullptr;

  // Null means none.
  Streams (*streams)(const KernelSpec& spec) = nullptr;

  // Null means that memory traffic is the cost.
  double (*flops)(const KernelSpec& spec) = nullptr;

  // Adds other ops that give the node's outputs, and returns those. They run wherever a back end has no
  // kernel for the case, so an op that has this needs no kernel, and with none no rule but its shapes'.
  ValueIds (*decomposition)(Graph& graph, const Node& node) = nullptr;

  // Defining an op is what makes FindOp know it.
  struct Listing {
    explicit Listing(const OpDef* op);
  } listing{this};
};

// Null if there is none of that name.
const OpDef* FindOp(std::string_view name);
std::vector<const OpDef*> AllOps();

// Equal for equal specs and for no others, so it serves as a cache key.
std::string ToString(const KernelSpec& spec);

}  // namespace sluice
