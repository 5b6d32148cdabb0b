#include "test/fuzz/probes.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <new>
#include <span>
#include <utility>

namespace sluice::fuzz {
namespace {

thread_local Coverage* listener = nullptr;
thread_local Allocations allocations;

void NoteAllocation(size_t bytes) {
  const auto counted = static_cast<int64_t>(std::min<size_t>(bytes, size_t{1} << 48));
  allocations.largest = std::max(allocations.largest, counted);
  allocations.total += counted;
}

}  // namespace

void Coverage::Enter(uintptr_t block) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  if (origin_ == 0) origin_ = block;
  const uint64_t hash = (block - origin_ + 1) * kGoldenRatio >> (64 - kSlotBits);
  const auto slot = static_cast<uint32_t>(hash ^ std::exchange(previous_, hash >> 1));
  uint8_t& count = counts_[slot];
  if (count == 0) touched_[touched_count_++] = slot;
  if (count < UINT8_MAX) ++count;
}

bool Coverage::Grows(const std::function<void()>& body) {
  previous_ = 0;
  listener = this;
  body();
  listener = nullptr;
  bool grew = false;
  for (const uint32_t slot : std::span(touched_).first(std::exchange(touched_count_, 0))) {
    const uint8_t magnitude = std::bit_floor(std::exchange(counts_[slot], 0));
    if (magnitudes_[slot] == 0) ++edges_;
    grew |= (magnitudes_[slot] & magnitude) == 0;
    magnitudes_[slot] |= magnitude;
  }
  return grew;
}

Allocations AllocationsOf(const std::function<void()>& body) {
  allocations = {};
  body();
  return allocations;
}

}  // namespace sluice::fuzz

extern "C" void __sanitizer_cov_trace_pc() {
  using sluice::fuzz::listener;
  if (listener != nullptr) listener->Enter(reinterpret_cast<uintptr_t>(__builtin_return_address(0)));
}

#ifdef __SANITIZE_ADDRESS__
// GCC ships no header for it.
extern "C" int __sanitizer_install_malloc_and_free_hooks(void (*)(const volatile void*, size_t),
                                                         void (*)(const volatile void*));
[[maybe_unused]] const int kHooks = __sanitizer_install_malloc_and_free_hooks(
    [](const volatile void* /*memory*/, size_t bytes) { sluice::fuzz::NoteAllocation(bytes); },
    [](const volatile void* /*memory*/) {});
#else
void* operator new(size_t bytes) {
  sluice::fuzz::NoteAllocation(bytes);
  if (void* memory = std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }
#endif
