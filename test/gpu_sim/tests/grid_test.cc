// The grid runner must expose the mistakes that it is there to find.
#include "test/gpu_sim/grid.h"

#include <gtest/gtest.h>

#include <vector>

// The shim must come after the libraries' headers.
#include "test/gpu_sim/cuda_shim.h"

namespace sluice::gpu_sim {
namespace {

constexpr int kThreads = 64;

// How many threads see the value of their opposite number in the other warp.
int ExchangeThroughMemory(bool barrier, bool backwards) {
  std::vector<unsigned> shared(kThreads);
  int seen = 0;
  const absl::Status status = RunGrid(1, kThreads, backwards, [&] {
    shared[threadIdx.x] = threadIdx.x + 1;
    if (barrier) __syncthreads();
    seen += shared[threadIdx.x ^ 32] == (threadIdx.x ^ 32) + 1;
  });
  EXPECT_TRUE(status.ok()) << status;
  return seen;
}

TEST(Grid, MissingBarrierChangesTheResult) {
  for (const bool backwards : {false, true}) {
    EXPECT_EQ(ExchangeThroughMemory(/*barrier=*/true, backwards), kThreads);
    EXPECT_EQ(ExchangeThroughMemory(/*barrier=*/false, backwards), kThreads / 2);
  }
}

TEST(Grid, ShufflesStayWithinAWarp) {
  std::vector<unsigned> sums(2 * kThreads);
  const absl::Status status = RunGrid(2, kThreads, false, [&] {
    const unsigned index = blockIdx.x * kThreads + threadIdx.x;
    unsigned sum = index;
    for (int distance = 1; distance < 32; distance *= 2) sum += __shfl_xor_sync(~0U, sum, distance);
    sums[index] = sum;
  });
  ASSERT_TRUE(status.ok()) << status;
  for (size_t i = 0; i < sums.size(); ++i) EXPECT_EQ(sums[i], i / 32 * 32 * 32 + 31 * 32 / 2) << i;
}

TEST(Grid, DivergenceIsAnError) {
  const auto barrier = [] {
    if (threadIdx.x != 40) __syncthreads();
  };
  const auto shuffle = [] {
    if (threadIdx.x != 40) __shfl_xor_sync(~0U, 1, 1);
  };
  EXPECT_FALSE(RunGrid(1, kThreads, false, barrier).ok());
  EXPECT_FALSE(RunGrid(1, kThreads, false, shuffle).ok());
}

}  // namespace
}  // namespace sluice::gpu_sim
