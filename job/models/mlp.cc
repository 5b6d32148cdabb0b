#include <algorithm>

#include "absl/strings/str_cat.h"
#include "job/models/models.h"
#include "job/nn/layers.h"
#include "job/ops.h"

namespace sluice::models {

Value Mlp(const Scope& scope, Value x, const std::vector<int64_t>& widths) {
  if (widths.size() < 2 || std::ranges::min(widths) < 1) {
    scope.Fail(absl::StrCat("an MLP's widths are ", ToString(widths),
                            ", but must be at least two positive sizes, from input to output"));
    return {};
  }
  x = Flatten(x);
  if (x.dim(1) != widths[0]) {
    scope.Fail(
        absl::StrCat("a sample has ", x.dim(1), " values, but the first of the MLP's widths is ", widths[0]));
  }
  for (size_t layer = 0; layer + 1 < widths.size(); ++layer) {
    x = nn::Linear(scope / (2 * layer), layer == 0 ? x : Relu(x), widths[layer + 1]);
  }
  return x;
}

}  // namespace sluice::models
