// The one table of cases behind every check of an op, on every back end.
#pragma once

#include <cstdint>
#include <optional>
#include <ostream>
#include <random>
#include <string>
#include <vector>

#include "core/graph/op.h"
#include "test/kernels/reference.h"

namespace sluice::test {

struct OpCase {
  std::string name;  // Letters, digits and underscores.
  const OpDef* op = nullptr;
  Attrs attrs;
  Arrays inputs;
  // Those that the first inputs have before the op's own rule is applied.
  std::vector<Layout> layouts;
  // Replaces the layout that the rule gives to the outputs.
  std::optional<Layout> output_layout;
  // Relative to an element's magnitude plus the root mean square of its tensor. An f16 or bf16 output is
  // allowed this error before it is rounded, once.
  double tolerance = 1e-5;
  // Whether finite differences are meaningful here.
  bool smooth = true;
  // Large enough to be cut into blocks and shared by threads, and so slow on a simulated device.
  bool large = false;
  // CUDA runs its decomposition.
  bool cpu_only = false;
  bool cuda_only = false;  // The CPU runs its decomposition.
  // A library's atomic sums may differ from one launch to the next.
  bool varies = false;
  // For a fused form: what the references of its parts give.
  Arrays composed;

  Arrays Expected() const { return composed.empty() ? Reference(*op, attrs, inputs) : composed; }
  friend std::ostream& operator<<(std::ostream& out, const OpCase& self) { return out << self.name; }
};

const std::vector<OpCase>& OpTable();
// Those that CUDA has a kernel for.
const std::vector<OpCase>& CudaOpTable();
// Products with library epilogues, which only CUDA has.
std::vector<OpCase> LibraryEpilogueCases();
// Chains that a product leads, in the forms that cuDNN may take as one graph.
std::vector<OpCase> LedChainCases();

// Seeded values that `dtype` holds exactly: floats on [low, high), and integers rounded down from there.
Array RandomArray(std::mt19937& random, const Shape& shape, DType dtype = DType::kF32, double low = -1,
                  double high = 1);

struct ConvSizes {
  Shape x;
  Shape w;
  Shape strides{1, 1};
  Shape pads{0, 0};
  Shape dilations{1, 1};
  int64_t groups = 1;
};
// The convolution and its two gradients.
std::vector<OpCase> ConvCases(std::mt19937& random, const std::string& name, const ConvSizes& sizes);

}  // namespace sluice::test
