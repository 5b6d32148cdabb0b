// Convolutions as inference models have them. The CPU's epilogues and packed weights are in cpu_test.cc.
#include <algorithm>

#include "test/kernels/family.h"

namespace sluice::test {
namespace {

class InferenceCaseList : CaseList {
 public:
  std::vector<OpCase> Build() && {
    const std::pair<const char*, ConvSizes> table[] = {
        {"depthwise_ragged", {{2, 37, 5, 6}, {37, 1, 3, 3}, {2, 1}, {1, 1}, {1, 1}, 37}},
        {"depthwise_all_padding", {{1, 4, 2, 2}, {4, 1, 2, 2}, {1, 1}, {3, 3}, {3, 1}, 4}},
        {"depthwise_multiplied", {{2, 3, 5, 5}, {6, 1, 3, 3}, {1, 1}, {1, 1}, {1, 1}, 3}},
        {"one_row", {{2, 6, 1, 13}, {5, 6, 1, 4}, {1, 3}, {0, 2}}},
        {"patches", {{2, 3, 8, 9}, {10, 3, 4, 4}, {4, 4}}},
    };
    for (const auto& [name, sizes] : table)
      std::ranges::move(ConvCases(random_, name, sizes), std::back_inserter(cases_));
    return std::move(cases_);
  }
};

}  // namespace

Family InferenceFamily() {
  return {{}, [] { return InferenceCaseList().Build(); }};
}

}  // namespace sluice::test
