// The pieces of CUDA source that generated kernels share.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/backend/expr.h"
#include "kernels/shared/iteration.h"

namespace sluice::cuda {

std::string_view StoredType(DType dtype);
std::string_view ComputedType(DType dtype);

// A block that computes an instruction which has operands. `name` gives any instruction's variable.
std::string Assignment(const Expr& expr, int index, absl::FunctionRef<std::string(int)> name);
// Storing rounds, so a last cast to a 16-bit float need not.
int ValueToStore(const Expr& expr, int result);

// Gathers a kernel's arguments, and gives the text that reads each from its array `word`.
class SourceWords {
 public:
  // The first `reserved` are the caller's.
  explicit SourceWords(size_t reserved) : words_(reserved) {}

  const std::vector<uint64_t>& words() const { return words_; }
  std::string IndexArgument(int64_t value);
  std::string ConstantOf(const Instr& instr);
  // Declares the position of element `first` in each loop: at0, at1 and so on.
  std::string Coordinates(const std::vector<int64_t>& sizes);
  // The pack of `kLanes` at those coordinates.
  std::string LoadOf(std::string_view tensor, DType dtype, const std::vector<int64_t>& sizes,
                     const Strides& strides);
  // The types and functions that all of that needs, for tensors of at most `largest` elements. Call it last.
  std::string Prelude(int64_t largest) const;

 private:
  std::string Argument(uint64_t bits, std::string_view member);

  std::vector<uint64_t> words_;
};

}  // namespace sluice::cuda
