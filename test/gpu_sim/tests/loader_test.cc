// The real plug-in and NVIDIA's real libraries, over a driver that only counts GPUs.
#include "job/cuda/loader.h"

#include <gtest/gtest.h>

#include "absl/strings/match.h"
#include "test/gpu_sim/libraries/driver.h"

namespace sluice::gpu_sim {
namespace {

// CUresult's values.
constexpr int kStubLibrary = 34;
constexpr int kSystemDriverMismatch = 803;

TEST(CudaLoader, NoGpuIsTheUsersFault) {
  for (const int init_result : {0, kStubLibrary}) {
    SetDriver(init_result, 0);
    EXPECT_EQ(VisibleGpus(), 0);
    EXPECT_TRUE(absl::IsInvalidArgument(LoadCudaPlugin().status()));
  }
}

TEST(CudaLoader, BrokenDriverIsNotTakenForNoGpu) {
  SetDriver(kSystemDriverMismatch, 0);
  EXPECT_GT(VisibleGpus(), 0);
  EXPECT_EQ(LoadCudaPlugin().status().message(), "the NVIDIA driver does not start: a simulated error (803)");
}

TEST(CudaLoader, LoadsThePluginFromBesideTheEngine) {
  SetDriver(0, 4);
  EXPECT_EQ(VisibleGpus(), 4);
  const absl::StatusOr<const CudaPlugin*> plugin = LoadCudaPlugin();
  ASSERT_TRUE(plugin.ok()) << plugin.status();
  // The real CUDA runtime wants more of a driver than this one has.
  const absl::Status status = (*plugin)->create_device(0).status();
  EXPECT_TRUE(absl::StartsWith(status.message(), "CUDA does not start: ")) << status;
}

}  // namespace
}  // namespace sluice::gpu_sim
