// The kernels' index arithmetic beyond 2^31 and 2^32 elements. Only a grid's last blocks run, on
// memory that is reserved but not backed.
#include <gtest/gtest.h>
#include <sys/mman.h>

#include "kernels/cuda/device/kernels.h"
#include "test/gpu_sim/cpu_functions.h"
#include "test/gpu_sim/cuda_shim.h"

namespace sluice::cuda {
namespace {

constexpr int64_t kWidth = 64;

class Reserved {
 public:
  explicit Reserved(int64_t count)
      : bytes_(count * sizeof(Half)),
        data_(mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1,
                   0)) {}
  Reserved(const Reserved&) = delete;
  Reserved& operator=(const Reserved&) = delete;
  ~Reserved() {
    if (ok()) munmap(data_, bytes_);
  }

  bool ok() const { return data_ != MAP_FAILED; }
  Half* data() const { return static_cast<Half*>(data_); }

 private:
  size_t bytes_;
  void* data_;
};

// The threads of the last plane, and one more.
template <template <typename> class Arguments, int kLanes>
void RunLastPlane(const NearestGeometry& geometry, bool larger, const Half* input, Half* output) {
  Arguments<Half> arguments{OperandsFor<Half>(geometry, larger, kLanes)};
  arguments.input = input;
  arguments.output = output;
  const gpu_sim::Function function = gpu_sim::OwnFunctions().at(EntryOf<Arguments<Half>, kLanes>()).function;
  for (int64_t thread = arguments.packs - arguments.packs / geometry.planes; thread <= arguments.packs;
       ++thread) {
    blockIdx.x = static_cast<unsigned>(thread / kBlockThreads);
    threadIdx.x = static_cast<unsigned>(thread % kBlockThreads);
    function.run_thread(&arguments);
  }
}

// Doubles the last of enough planes to hold more than `least` elements, and sums it again.
template <int kLanes>
void CheckLastPlane(int64_t least, int64_t depth, bool general) {
  SCOPED_TRACE(testing::Message() << least << " elements, depth " << depth << ", lanes " << kLanes);
  const int64_t plane = 3 * kWidth * depth;
  const NearestGeometry geometry{least / plane + 2, {3, 6, 0.5F}, {kWidth, 2 * kWidth, 0.5F}, depth};
  const int64_t count = geometry.planes * plane;
  const int64_t first = count - plane;
  const Reserved small(count);
  const Reserved large(4 * count);
  if (!small.ok() || !large.ok())
    GTEST_SKIP() << "this host does not let a process reserve so many addresses";
  Half* x = small.data();
  Half* y = large.data();
  const auto value = [](int64_t index) { return static_cast<float>(index % 251 + 1); };
  for (int64_t i = first; i < count; ++i) x[i] = Narrow<Half>(value(i));

  if (general) {
    RunLastPlane<Upsample, kLanes>(geometry, /*larger=*/true, x, y);
    RunLastPlane<UpsampleGrad, kLanes>(geometry, /*larger=*/false, y, x);
  } else {
    RunLastPlane<UpsampleTwice, kLanes>(geometry, /*larger=*/false, x, y);
    RunLastPlane<UpsampleTwiceGrad, kLanes>(geometry, /*larger=*/false, y, x);
  }
  for (int64_t i = 4 * first; i < 4 * count; ++i) {
    const int64_t pixel = i / depth;
    ASSERT_EQ(Widen(y[i]), value((pixel / (4 * kWidth) * kWidth + pixel / 2 % kWidth) * depth + i % depth))
        << i;
  }
  for (int64_t i = first; i < count; ++i) ASSERT_EQ(Widen(x[i]), 4 * value(i)) << i;
}

TEST(Divisors, GiveEveryQuotientExactly) {
  constexpr int64_t kLimit = int64_t{1} << 32;
  for (const int64_t size : {int64_t{1}, int64_t{3}, int64_t{7}, int64_t{64}, int64_t{641}, int64_t{50257},
                             kLimit / 2 - 1, kLimit / 2 + 1, kLimit - 1, kLimit, kLimit + 5}) {
    const gpu_sim::Function iota = gpu_sim::OwnFunctions().at(EntryOf<Iota, 1>()).function;
    const Reserved memory(8 * kLimit);
    if (!memory.ok()) GTEST_SKIP() << "this host does not let a process reserve so many addresses";
    const Iota arguments{.count = 2 * kLimit,
                         .index_on_axis = {2, {{}, DivisorOf(size)}, {-7, 1}},
                         .output = reinterpret_cast<int64_t*>(memory.data())};
    const int64_t last_multiple = std::max<int64_t>((kLimit - 1) / size * size, 1);
    for (const int64_t n : {size - 1, size, last_multiple - 1, last_multiple, kLimit - 1, kLimit + 9}) {
      blockIdx.x = static_cast<unsigned>(n / kBlockThreads);
      threadIdx.x = static_cast<unsigned>(n % kBlockThreads);
      iota.run_thread(&arguments);
      EXPECT_EQ(arguments.output[n], n / size * -7 + n % size) << n << " / " << size;
    }
  }
}

TEST(SimulatedUpsampling, ReachesTheTailOfHugeImages) {
  for (const int bits : {29, 31, 32}) {
    const int64_t least = int64_t{1} << bits;
    for (const bool general : {false, true}) {
      CheckLastPlane<1>(least, 1, general);
      CheckLastPlane<1>(least, 3, general);
      CheckLastPlane<kWideElements<Half>>(least, 24, general);
    }
    CheckLastPlane<kWideElements<Half>>(least, 1, false);
  }
}

}  // namespace
}  // namespace sluice::cuda
