// The kernels that compute one piece of a kHead's rows, in the same way on every back end.
#pragma once

#include <array>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/backend/device.h"
#include "core/ops/head.h"

namespace sluice {

// Where a piece's tensors are. The op's operands come in their own order, and begin at the piece's first row.
struct HeadPlaces {
  static constexpr size_t kInputs = 0;
  static constexpr size_t kOutputs = 7;
  // Scratch of x's type.
  static constexpr size_t kLogits = 14;
  static constexpr size_t kOnes = 15;  // One for each row.

  explicit HeadPlaces(const KernelArgs& args);

  std::array<void*, kOnes + 1> addresses{};
};

// An operand that has a row for each of x's.
struct HeadRows {
  size_t place = 0;
  int64_t row_bytes = 0;
};
// x and the labels come first.
std::vector<HeadRows> InputsByRow(const KernelSpec& head);
std::vector<HeadRows> OutputsByRow(const KernelSpec& head);

struct HeadStep {
  // A sum over all rows is written by the first piece. Each later one has a product that adds to its result.
  enum class Pieces : uint8_t { kAll, kFirst, kLater };

  KernelSpec spec;
  std::vector<size_t> inputs;  // Places.
  std::vector<size_t> outputs;
  Pieces pieces = Pieces::kAll;

  bool adds() const { return pieces == Pieces::kLater; }
  // Calls `launch`, if the step is for such a piece.
  absl::Status Run(const HeadPlaces& places, bool first_piece, void* workspace,
                   absl::FunctionRef<absl::Status(const KernelArgs&)> launch) const;
};

// For a piece of so many `rows`. They take no notice of negative labels. With `epilogue` the product adds the
// bias itself.
std::vector<HeadStep> HeadSteps(const KernelSpec& head, int64_t rows, bool epilogue);

}  // namespace sluice
