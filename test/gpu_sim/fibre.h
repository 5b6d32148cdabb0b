#pragma once

#include <cstddef>
#include <vector>

namespace sluice::gpu_sim {

// A function with a stack of its own, which runs only between Resume and its next Yield. A grid switches
// millions of times, and swapcontext would make a system call for each.
class Fibre {
 public:
  // `function` never returns.
  explicit Fibre(void (*function)());
  ~Fibre();

  void Resume();
  void Yield();

 private:
  static void Start(Fibre* self);

  void (*function_)();
  std::vector<void*> stack_;
  void* own_top_;
  void* caller_top_ = nullptr;
  // For ASan.
  [[maybe_unused]] const void* caller_stack_ = nullptr;
  [[maybe_unused]] size_t caller_stack_bytes_ = 0;
};

}  // namespace sluice::gpu_sim
