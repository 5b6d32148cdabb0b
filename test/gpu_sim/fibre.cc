#include "test/gpu_sim/fibre.h"

#include <sanitizer/asan_interface.h>

// Pushes the registers that a callee must keep, leaves the stack pointer in *save, and undoes the same on
// the stack `resume`. A new fibre finds `argument` as its first parameter.
extern "C" void SwitchStack(void* argument, void** save, void* resume);
asm(R"(
  .pushsection .text
  .type SwitchStack, @function
SwitchStack:
  .irp register, rbx, rbp, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rsi)
  mov %rdx, %rsp
  .irp register, r15, r14, r13, r12, rbp, rbx
  pop %\register
  .endr
  ret
  .popsection
)");

// ASan has to be told which stack is in use.
#ifdef __SANITIZE_ADDRESS__
#define SLUICE_IF_ASAN(call) call
#else
#define SLUICE_IF_ASAN(call)
#endif

namespace sluice::gpu_sim {
namespace {

constexpr size_t kStackWords = 8192;
constexpr size_t kSavedRegisters = 6;

}  // namespace

Fibre::Fibre(void (*function)()) : function_(function), stack_(kStackWords) {
  // As if Start had been called, by a caller at address 0.
  stack_[kStackWords - 2] = reinterpret_cast<void*>(&Start);
  own_top_ = static_cast<void*>(&stack_[kStackWords - 2 - kSavedRegisters]);
}

Fibre::~Fibre() { ASAN_UNPOISON_MEMORY_REGION(stack_.data(), kStackWords * sizeof(void*)); }

void Fibre::Start(Fibre* self) {
  SLUICE_IF_ASAN(__sanitizer_finish_switch_fiber(nullptr, &self->caller_stack_, &self->caller_stack_bytes_));
  self->function_();
}

void Fibre::Resume() {
  [[maybe_unused]] void* frames = nullptr;
  SLUICE_IF_ASAN(__sanitizer_start_switch_fiber(&frames, stack_.data(), kStackWords * sizeof(void*)));
  SwitchStack(this, &caller_top_, own_top_);
  SLUICE_IF_ASAN(__sanitizer_finish_switch_fiber(frames, nullptr, nullptr));
}

void Fibre::Yield() {
  [[maybe_unused]] void* frames = nullptr;
  SLUICE_IF_ASAN(__sanitizer_start_switch_fiber(&frames, caller_stack_, caller_stack_bytes_));
  SwitchStack(nullptr, &own_top_, caller_top_);
  SLUICE_IF_ASAN(__sanitizer_finish_switch_fiber(frames, &caller_stack_, &caller_stack_bytes_));
}

}  // namespace sluice::gpu_sim
