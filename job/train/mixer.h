// Mixup and cutmix. Rows 2k and 2k + 1 of a batch are mixed with each other, so a rank reads at most two rows
// that are not its own, and the result does not depend on the layout.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "absl/functional/function_ref.h"
#include "core/backend/tensor_type.h"
#include "job/data/sources/stock_source.h"
#include "job/scope.h"

namespace sluice {

struct Mixer {
  // Inputs that it adds: the label of each row's partner, and the row's own share.
  static constexpr char kOtherLabel[] = "mixed/label";
  static constexpr char kShare[] = "mixed/share";
  static std::map<std::string, TensorType> Types(int64_t rows);

  struct Place {
    int64_t step = 0;
    int64_t batch = 0;
    int64_t first_row = 0;
    bool channels_last = false;
  };
  using Reader = absl::FunctionRef<absl::Status(int64_t first_row, const Tensors& rows)>;

  absl::Status Check(const Columns& columns) const;
  absl::Status Read(const StockSource& source, const Place& place, const Tensors& rows, Reader read) const;
  // [N,classes]
  Value Probabilities(const Inputs& inputs) const;

  double mixup = 0;
  double cutmix = 0;
  int64_t classes = 0;
  uint64_t seed = 0;
  // Columns.
  std::string input = kInput;
  std::string target = kTarget;
  Shape sample;  // Of the first.
};

}  // namespace sluice
