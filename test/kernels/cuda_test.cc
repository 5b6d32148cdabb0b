// The op table on a real GPU.
#include <gtest/gtest.h>

#include "job/cuda/loader.h"
#include "test/kernels/run_case.h"

namespace sluice::test {
namespace {

TEST(CudaOpTest, MatchesTheReference) {
  if (VisibleGpus() == 0) GTEST_SKIP() << "there is no GPU";
  const absl::StatusOr<const CudaPlugin*> plugin = LoadCudaPlugin();
  ASSERT_EQ(plugin.status(), absl::OkStatus());
  const absl::StatusOr<std::unique_ptr<Device>> device = (*plugin)->create_device(0);
  ASSERT_EQ(device.status(), absl::OkStatus());
  for (const OpCase& entry : OpTable()) EXPECT_EQ(RunCase(**device, entry), absl::OkStatus()) << entry;
  for (const OpCase& entry : LibraryEpilogueCases())
    EXPECT_EQ(RunCase(**device, entry), absl::OkStatus()) << entry;
}

}  // namespace
}  // namespace sluice::test
