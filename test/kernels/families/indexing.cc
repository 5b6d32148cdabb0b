#include <algorithm>
#include <cmath>

#include "core/ops/ops.h"
#include "test/kernels/family.h"

namespace sluice::test {
namespace {

class Cases : CaseList {
 public:
  std::vector<OpCase> Build() && { return std::move(cases_); }

 private:
};

}  // namespace

Family IndexingFamily() {
  return {{}, [] { return Cases().Build(); }};
}

}  // namespace sluice::test
