// Asks `Refined` about the operands of one signature, but about each kind of operand only once. An answer
// takes time for every operand, and a concat may have thousands that are alike.
#pragma once

#include <algorithm>
#include <optional>
#include <tuple>
#include <vector>

#include "core/graph/signatures.h"

namespace sluice {

// Its arguments must outlive it.
class Refiner {
 public:
  Refiner(const OpDef& op, const KernelSpec& spec, const Signature& signature, int64_t ranks)
      : op_(op), spec_(spec), signature_(signature), ranks_(ranks) {}

  // Nothing if `Refined` gives nothing, or what it has given before.
  std::optional<Signature> New(size_t operand, Placement wanted) {
    const size_t inputs = spec_.inputs.size();
    const Placement given =
        operand < inputs ? signature_.inputs[operand] : signature_.outputs[operand - inputs];
    const Shape& shape = (operand < inputs ? spec_.inputs[operand] : spec_.outputs[operand - inputs]).shape;
    const Question question{given, wanted, given.split() ? shape[given.dim] : 0};
    if (std::ranges::count(asked_, question) > 0) return std::nullopt;
    asked_.push_back(question);
    return Refined(op_, spec_, signature_, operand, wanted, ranks_);
  }

 private:
  using Question = std::tuple<Placement, Placement, int64_t>;

  const OpDef& op_;
  const KernelSpec& spec_;
  const Signature& signature_;
  int64_t ranks_;
  std::vector<Question> asked_;
};

}  // namespace sluice
