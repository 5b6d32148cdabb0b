// An Expr compiled to calls of vector loops, each over one tile of elements.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "core/backend/kernel_spec.h"
#include "kernels/cpu/vector/element_loops.h"
#include "kernels/cpu/vector/loops.h"
#include "kernels/shared/iteration.h"

namespace sluice::cpu {

// Steps name their operands by slot: first the node's inputs, then its outputs, then registers, each of
// which holds a tile. An input's or output's slot points at the current tile of that tensor.
struct TileProgram {
  struct Step {
    ElementLoop loop = nullptr;  // Null gathers the input in args[0].
    int result = 0;
    std::array<int, 3> args{};
  };
  struct Constant {
    int slot = 0;
    int64_t bits = 0;
  };

  LoopNest nest;     // Its operands are the inputs.
  int64_t tile = 0;  // In elements.
  int64_t row = 1;   // Tiles begin at its multiples.
  int registers = 0;
  int64_t register_bytes = 0;

  // What is the same in every tile is computed once: these, then these over one element, then over a tile.
  std::vector<Constant> constants;
  std::vector<Step> scalar_steps;
  std::vector<Step> invariant_steps;
  std::vector<Step> tile_steps;

  // The inputs and outputs that steps use where they lie.
  std::vector<int> streamed;
};

TileProgram CompileTiles(const KernelSpec& spec, const ElementLoops& loops);

}  // namespace sluice::cpu
