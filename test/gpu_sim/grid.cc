#include "test/gpu_sim/grid.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <span>
#include <vector>

#include "core/base/status.h"
#include "test/gpu_sim/cuda_shim.h"
#include "test/gpu_sim/fibre.h"

namespace sluice::gpu_sim {
namespace {

constexpr int kWarp = 32;

enum class State : uint8_t { kAtShuffle, kAtBarrier, kDone };

struct Thread {
  std::unique_ptr<Fibre> fibre;
  State state = State::kDone;
  // At a shuffle.
  uint64_t value = 0;
  unsigned mask = 0;
  int distance = 0;
};

// Fibres are dear to make, so they serve one grid after another.
std::vector<Thread>& Threads() {
  static auto* const threads = new std::vector<Thread>;
  return *threads;
}
const std::function<void()>* body = nullptr;

void Stop(State state) {
  Thread& self = Threads()[threadIdx.x];
  self.state = state;
  self.fibre->Yield();
}

[[noreturn]] void ServeGrids() {
  while (true) {
    (*body)();
    Stop(State::kDone);
  }
}

bool AllAre(std::span<const Thread> threads, State state) {
  return std::ranges::all_of(threads, [&](const Thread& thread) { return thread.state == state; });
}

bool Exchange(std::span<Thread> warp) {
  std::array<uint64_t, kWarp> values{};
  for (int lane = 0; lane < kWarp; ++lane) {
    if (warp[lane].mask != ~0U || warp[lane].distance >= kWarp) return false;
    values[lane] = warp[lane ^ warp[lane].distance].value;
  }
  for (int lane = 0; lane < kWarp; ++lane) warp[lane].value = values[lane];
  return true;
}

// Until its threads end or stand at a barrier.
void RunWarp(int first, bool backwards) {
  const std::span<Thread> warp(&Threads()[first], kWarp);
  do {
    for (int i = 0; i < kWarp; ++i) {
      threadIdx.x = first + (backwards ? kWarp - 1 - i : i);
      Threads()[threadIdx.x].fibre->Resume();
    }
  } while (AllAre(warp, State::kAtShuffle) && Exchange(warp));
}

}  // namespace

absl::Status RunGrid(int64_t blocks, int threads, bool backwards, const std::function<void()>& thread) {
  if (threads % kWarp != 0) return Failed("a block of ", threads, " threads is not whole warps");
  while (std::ssize(Threads()) < threads) Threads().push_back({std::make_unique<Fibre>(ServeGrids)});
  const std::span<Thread> block(Threads().data(), threads);
  body = &thread;
  for (int64_t i = 0; i < blocks; ++i) {
    blockIdx.x = backwards ? blocks - 1 - i : i;
    do {
      for (int first = 0; first < threads; first += kWarp)
        RunWarp(backwards ? threads - kWarp - first : first, backwards);
    } while (AllAre(block, State::kAtBarrier));
    if (AllAre(block, State::kDone)) continue;
    Threads().clear();
    return Failed("the threads of block ", blockIdx.x,
                  " do not all reach the same barrier or full-warp shuffle");
  }
  return absl::OkStatus();
}

}  // namespace sluice::gpu_sim

// NOLINTBEGIN(readability-identifier-naming)
SimulatedIndex gpu_sim_thread;
SimulatedIndex gpu_sim_block;

void gpu_sim_barrier() { sluice::gpu_sim::Stop(sluice::gpu_sim::State::kAtBarrier); }

void gpu_sim_shuffle_xor(unsigned mask, void* value, int bytes, int distance) {
  auto& self = sluice::gpu_sim::Threads()[threadIdx.x];
  std::memcpy(&self.value, value, bytes);
  self.mask = mask;
  self.distance = distance;
  sluice::gpu_sim::Stop(sluice::gpu_sim::State::kAtShuffle);
  std::memcpy(value, &self.value, bytes);
}
// NOLINTEND(readability-identifier-naming)
