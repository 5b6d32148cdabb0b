// Work grows no faster than the job. Allocations stand for it, since they do not depend on the machine's
// load.
#include <gtest/gtest.h>

#include "job/sluice.h"
#include "test/fuzz/probes.h"

namespace sluice::fuzz {
namespace {

int64_t BytesToPlanBranches(int branches) {
  const Model model = [branches](const Scope& scope, const Inputs& in) -> Outputs {
    std::vector<Value> parts(branches);
    for (int i = 0; i < branches; ++i) parts[i] = nn::Linear(scope / absl::StrCat("branch", i), in["x"], 4);
    return {{"y", Sum(Concat(parts, 1))}};
  };
  const JobBuilder job =
      JobBuilder(model).Input("x", {2, 4}).Device(DeviceKind::kCpu).Parallelize({.tensor = 2});
  return AllocationsOf([&] { EXPECT_EQ(job.Plan(2).status(), absl::OkStatus()); }).total;
}

TEST(Growth, OfTheTensorSearchWithParallelBranches) {
  EXPECT_LT(BytesToPlanBranches(400), 5 * BytesToPlanBranches(100));
}

}  // namespace
}  // namespace sluice::fuzz
