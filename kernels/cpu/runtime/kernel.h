// What every CPU kernel is given and must offer.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "absl/functional/function_ref.h"
#include "core/backend/device.h"
#include "core/backend/mesh.h"
#include "kernels/cpu/vector/loops.h"

namespace sluice::cpu {

inline constexpr int64_t kCacheLine = 64;

// Calls `visit` with each block of `range`; the last may be short.
template <typename Visit>
void ForEachBlock(Range range, int64_t block, Visit visit) {
  const int64_t end = range.begin + range.size;
  for (int64_t begin = range.begin; begin < end; begin += block)
    visit(Range{begin, std::min(block, end - begin)});
}

// A ShareOf `total` whose ends are multiples of `unit`.
Range AlignedShare(int64_t total, int64_t unit, int64_t parts, int64_t index);

// The means that a device's kernels have.
struct Context {
  const VectorCode* code = nullptr;
  int threads = 1;  // That a kernel plans for.
  // If set, so many threads really work, and each kernel plans for a number that follows from its spec alone.
  // Its bits then do not depend on them.
  std::optional<int> team;

  Context For(const KernelSpec& spec) const;
  // The parts worth cutting a pass over `elements` into: waking a thread costs a few microseconds.
  int PartsFor(int64_t elements) const {
    return static_cast<int>(std::clamp<int64_t>(elements / 8192, 1, threads));
  }
  // Calls `run` with each of 0 to parts - 1, at most `threads`, at once.
  void Parallel(int parts, absl::FunctionRef<void(int)> run) const;
};

// Constructing one only plans, and is cheap: that is how the Target learns the workspace.
class CpuKernel : public Kernel {
 public:
  // The slow part of getting ready, if there is one.
  virtual absl::Status Prepare() { return absl::OkStatus(); }
  int64_t workspace_bytes() const { return workspace_bytes_; }

 protected:
  explicit CpuKernel(const Context& context) : context_(context) {}

  // A piece of the workspace with a copy for each part of the work, on cache lines of its own.
  template <typename T>
  struct Scratch {
    int64_t offset = 0;
    int64_t stride = 0;

    T* In(const KernelArgs& args, int64_t part = 0) const {
      return reinterpret_cast<T*>(static_cast<std::byte*>(args.workspace) + offset + part * stride);
    }
  };
  template <typename T>
  Scratch<T> Reserve(int64_t count, int64_t parts = 1) {
    // A core's prefetchers run on past the end of its copy, and would take lines away from the next core.
    constexpr int64_t kGap = 16 << 10;
    const int64_t bytes = RoundUp(count * static_cast<int64_t>(sizeof(T)), kCacheLine);
    const Scratch<T> scratch{workspace_bytes_, bytes + (parts > 1 && bytes > 0 ? kGap : 0)};
    workspace_bytes_ += scratch.stride * parts;
    return scratch;
  }

  const Context& context() const { return context_; }
  const VectorCode& code() const { return *context_.code; }

 private:
  Context context_;
  int64_t workspace_bytes_ = 0;
};

// Null for an optional operand that is absent.
template <typename T = float>
const T* Input(const KernelArgs& args, size_t index) {
  return index < args.inputs.size() ? static_cast<const T*>(args.inputs[index]) : nullptr;
}
template <typename T = float>
T* Output(const KernelArgs& args, size_t index = 0) {
  return index < args.outputs.size() ? static_cast<T*>(args.outputs[index]) : nullptr;
}

template <typename Loops>
const Loops& LoopsFor(const KernelSpec& spec, const ByElement<Loops>& loops) {
  return spec.inputs[0].dtype == DType::kBF16 ? loops.bf16 : loops.f32;
}

using KernelFactory = std::unique_ptr<CpuKernel>(const KernelSpec& spec, const Context& context);

template <typename Class>
std::unique_ptr<CpuKernel> Make(const KernelSpec& spec, const Context& context) {
  return std::make_unique<Class>(spec, context);
}

// Defining one, beside its kernel, gives an op that kernel. `make` returns null for a case that it leaves to
// the op's decomposition.
struct KernelEntry {
  KernelEntry(const OpDef& op, KernelFactory* make);
};

// The kernel for any op, or null if it has none.
KernelFactory MakeKernel;

}  // namespace sluice::cpu
