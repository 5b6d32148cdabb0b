// Elementwise ops, alone and in groups.
#include <array>
#include <cstring>
#include <numeric>
#include <span>

#include "core/base/status.h"
#include "core/ops/ops.h"
#include "kernels/cpu/ops/runs.h"
#include "kernels/cpu/ops/tile_program.h"
#include "kernels/cpu/runtime/kernel.h"
#include "kernels/cpu/runtime/streaming.h"

namespace sluice::cpu {
namespace {

class ElementwiseKernel final : public StreamingKernel {
 public:
  ElementwiseKernel(const KernelSpec& spec, const Context& context)
      : StreamingKernel(spec.outputs[0].size(), context),
        program_(CompileTiles(spec, *context.code->elements)) {
    for (const TensorType& type : spec.inputs) widths_.push_back(SizeOf(type.dtype));
    for (const TensorType& type : spec.outputs) widths_.push_back(SizeOf(type.dtype));
    slots_ = Reserve<void*>(static_cast<int64_t>(widths_.size()) + program_.registers, parts());
    registers_ = Reserve<std::byte>(program_.registers * program_.register_bytes, parts());
  }

  int64_t unit() const override { return program_.row; }

  void BeginPart(const KernelArgs& args, int part) const override {
    void** slots = slots_.In(args, part);
    for (int i = 0; i < program_.registers; ++i) {
      slots[widths_.size() + i] = registers_.In(args, part) + i * program_.register_bytes;
    }
    for (const auto& [slot, bits] : program_.constants) std::memcpy(slots[slot], &bits, sizeof bits);
    for (const Step& step : program_.scalar_steps) Take(step, args, slots, {0, 1});
    for (const Step& step : program_.invariant_steps) Take(step, args, slots, {0, program_.tile});
  }

  void Run(const KernelArgs& args, int part, Range piece) const override {
    void** slots = slots_.In(args, part);
    // Small tensors are in the cache already, and an output over an input comes with it.
    std::array<int, kMostFetched> fetched{};
    size_t fetched_count = 0;
    for (const size_t slot : program_.streamed) {
      const bool in_place =
          slot >= args.inputs.size() && std::ranges::count(args.inputs, TensorOf(args, slot)) > 0;
      if (size() > kCachedElements && !in_place && fetched_count < fetched.size())
        fetched[fetched_count++] = static_cast<int>(slot);
    }

    const int64_t steps = std::ssize(program_.tile_steps);
    const int64_t share = CeilDiv(program_.tile, steps * kLineFloats) * kLineFloats;
    ForEachBlock(piece, program_.tile, [&](Range tile) {
      for (const size_t slot : program_.streamed)
        slots[slot] = static_cast<std::byte*>(TensorOf(args, slot)) + tile.begin * widths_[slot];
      for (int64_t i = 0; i < steps; ++i) {
        // Memory would stand idle in the steps that use only registers, so each fetches some of a later tile.
        for (const int slot : std::span(fetched.data(), fetched_count)) {
          const int64_t first = (2 * program_.tile + i * share) * widths_[slot];
          for (int64_t at = first; at < first + share * widths_[slot]; at += kCacheLine) {
            __builtin_prefetch(static_cast<const std::byte*>(slots[slot]) + at);
          }
        }
        Take(program_.tile_steps[i], args, slots, tile);
      }
    });
  }

 private:
  using Step = TileProgram::Step;
  static constexpr int64_t kCachedElements = 1 << 14;
  static constexpr size_t kMostFetched = 16;

  static void* TensorOf(const KernelArgs& args, size_t slot) {
    return slot < args.inputs.size() ? args.inputs[slot] : args.outputs[slot - args.inputs.size()];
  }

  void Take(const Step& step, const KernelArgs& args, void** slots, Range range) const {
    const auto [a, b, c] = step.args;
    if (step.loop != nullptr) {
      step.loop(slots[step.result], slots[a], slots[b], slots[c], range.size);
    } else {
      Gather(*code().elements, program_.nest.sizes, program_.nest.strides[a], range, widths_[a],
             args.inputs[a], slots[step.result]);
    }
  }

  TileProgram program_;
  std::vector<int64_t> widths_;  // Of each input's and output's elements.
  Scratch<void*> slots_;
  Scratch<std::byte> registers_;
};

// A change of layout or a broadcast. Without tiles, it can transpose rows of any length in blocks.
class CopyKernel final : public CpuKernel {
 public:
  CopyKernel(const KernelSpec& spec, const Context& context)
      : CpuKernel(context),
        nest_(BroadcastLoops(spec.outputs[0], spec.inputs)),
        width_(SizeOf(spec.outputs[0].dtype)),
        parts_(context.PartsFor(nest_.size())) {}

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    if (args.inputs[0] == args.outputs[0]) return absl::OkStatus();
    context().Parallel(parts_, [&](int part) {
      const Range share = ShareOf(nest_.size(), parts_, part);
      Gather(*code().elements, nest_.sizes, nest_.strides[0], share, width_, args.inputs[0],
             Output<std::byte>(args) + share.begin * width_);
    });
    return absl::OkStatus();
  }

 private:
  LoopNest nest_;
  int64_t width_;
  int parts_;
};

std::unique_ptr<CpuKernel> MakeElementwise(const KernelSpec& spec, const Context& context) {
  if (spec.inputs.size() == 1 && spec.outputs.size() == 1 &&
      spec.attrs.As<Expr>().code.back().op == ScalarOp::kInput)
    return std::make_unique<CopyKernel>(spec, context);
  return std::make_unique<ElementwiseKernel>(spec, context);
}

// Member by member. A CPU's plans have no groups: they update each weight while its gradient is in the cache.
class GroupKernel final : public CpuKernel {
 public:
  GroupKernel(const KernelSpec& spec, const Context& context)
      : CpuKernel(context), results_(spec.attrs.As<Expr>().results.size()) {
    const int64_t each = std::ssize(spec.inputs) / spec.attrs.As<ops::GroupAttrs>().members;
    for (auto first = spec.inputs.begin(); first != spec.inputs.end(); first += each) {
      KernelSpec own{.attrs = spec.attrs, .inputs = {first, first + each}};
      const TensorType leader =
          std::ranges::min(own.inputs, {}, [](const TensorType& x) { return x.size() == 1; });
      const auto outputs = spec.outputs.begin() + static_cast<int64_t>(members_.size() * results_);
      Member& member = members_.emplace_back();
      for (const TensorType& output : std::span(outputs, results_)) {
        own.outputs.push_back({output.dtype, leader.shape, leader.layout});
        if (spec.attrs.As<ops::GroupAttrs>().summed) member.terms.push_back(Reserve<float>(leader.size()));
      }
      member.size = leader.size();
      if (member.size == 0) continue;
      member.kernel = MakeElementwise(own, context);
      member.workspace = Reserve<std::byte>(member.kernel->workspace_bytes());
    }
  }

  absl::Status Launch(Stream& stream, const KernelArgs& args) override {
    const size_t each = args.inputs.size() / members_.size();
    for (size_t i = 0; i < members_.size(); ++i) {
      const Member& member = members_[i];
      const std::span<void* const> outputs = args.outputs.subspan(i * results_, results_);
      for (size_t k = 0; k < results_; ++k)
        stored_[k] = member.terms.empty() ? outputs[k] : member.terms[k].In(args);
      if (member.kernel != nullptr) {
        RETURN_IF_ERROR(member.kernel->Launch(
            stream, {args.inputs.subspan(i * each, each), stored_, member.workspace.In(args)}));
      }
      for (size_t k = 0; k < member.terms.size(); ++k) {
        const float* terms = member.terms[k].In(args);
        *static_cast<float*>(outputs[k]) =
            static_cast<float>(std::accumulate(terms, terms + member.size, 0.0));
      }
    }
    return absl::OkStatus();
  }

 private:
  struct Member {
    int64_t size = 0;
    std::unique_ptr<CpuKernel> kernel;
    Scratch<std::byte> workspace;
    std::vector<Scratch<float>> terms;  // Of each sum.
  };

  size_t results_;
  std::vector<Member> members_;
  std::vector<void*> stored_ = std::vector<void*>(results_);
};

const KernelEntry kElementwiseEntry(ops::kElementwise, MakeElementwise);
const KernelEntry kElementwiseGroupEntry(ops::kElementwiseGroup, Make<GroupKernel>);

}  // namespace

}  // namespace sluice::cpu
