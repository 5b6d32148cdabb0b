// Upsampling on the CPU to more than 2^31 elements, and its gradient from there.
#include "core/base/half.h"
#include "core/ops/ops.h"
#include "kernels/cpu/device.h"
#include "test/job/api/support.h"

namespace sluice::test {
namespace {

constexpr int64_t kChannels = 16;
constexpr int64_t kHeight = 8200;
constexpr int64_t kWidth = 4096;
// The last elements of the smaller image, which alone have values. They span several lines in either layout.
constexpr int64_t kTail = 3 * kWidth * kChannels;

void Launch(Device& device, const KernelSpec& spec, void* input, void* output) {
  const std::unique_ptr<Stream> stream = Must(device.CreateStream());
  Must(Must(device.Prepare(spec, *stream))->Launch(*stream, {{&input, 1}, {&output, 1}}));
}

TEST(HugeUpsampling, HasTheRightTailInBothLayouts) {
  TensorType small{DType::kBF16, {1, kChannels, kHeight, kWidth}};
  TensorType large{DType::kBF16, {1, kChannels, 2 * kHeight, 2 * kWidth}};
  const int64_t first = small.size() - kTail;
  ASSERT_GT(4 * first, int64_t{1} << 31);
  const std::unique_ptr<Device> device = Must(CreateCpuDevice(AvailableCores(), 1));
  if (device->AvailableBytes() < 2 * large.bytes())
    GTEST_SKIP() << "it needs " << FormatBytes(2 * large.bytes()) << " of free memory";
  Must(device->AttachThread());
  const Memory small_memory = Must(device->Allocate(small.bytes(), MemoryKind::kDevice));
  const Memory large_memory = Must(device->Allocate(large.bytes(), MemoryKind::kDevice));
  auto* x = static_cast<BFloat*>(small_memory.get());
  auto* y = static_cast<BFloat*>(large_memory.get());
  const ops::UpsampleAttrs steps{.step_y = 0.5, .step_x = 0.5};

  for (const int64_t depth : {int64_t{1}, kChannels}) {
    small.layout = large.layout = depth == 1 ? Layout() : Layout::ChannelsLast(4);
    const auto value = [&](int64_t index) { return static_cast<float>((index + depth) % 251 + 1); };
    for (int64_t i = first; i < small.size(); ++i) x[i] = Narrow<BFloat>(value(i));
    Launch(*device, {&ops::kUpsample, steps, {small}, {large}}, x, y);
    for (int64_t i = 4 * first; i < large.size(); ++i) {
      const int64_t line = i / depth / (2 * kWidth);
      const int64_t column = i / depth % (2 * kWidth);
      ASSERT_EQ(Widen(y[i]), value((line / 2 * kWidth + column / 2) * depth + i % depth))
          << i << ", " << depth;
    }
    Launch(*device, {&ops::kUpsampleGrad, steps, {large}, {small}}, y, x);
    for (int64_t i = first; i < small.size(); ++i) ASSERT_EQ(Widen(x[i]), 4 * value(i)) << i << ", " << depth;
  }
}

}  // namespace
}  // namespace sluice::test
