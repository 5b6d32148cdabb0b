// Slice, pad and concat, and the two generators: each visits a box in a larger whole.
#include <cstring>

#include "core/ops/ops.h"
#include "kernels/cpu/ops/runs.h"
#include "kernels/cpu/runtime/kernel.h"
#include "kernels/shared/indexing.h"
#include "kernels/shared/random.h"

namespace sluice::cpu {
namespace {

class BoxKernel : public CpuKernel {
 protected:
  BoxKernel(BoxLoops box, const Context& context) : CpuKernel(context), box_(std::move(box)) {}

  const std::vector<int64_t>& sizes() const { return box_.loops.sizes; }
  const Strides& strides() const { return box_.loops.strides[0]; }
  int64_t first() const { return box_.offset; }

  // Divides the box's points among the threads.
  void ForEachShare(absl::FunctionRef<void(Range)> run) const {
    const int64_t size = box_.loops.size();
    if (size == 0) return;
    const int parts = context().PartsFor(size);
    context().Parallel(parts, [&](int part) { run(ShareOf(size, parts, part)); });
  }

 private:
  BoxLoops box_;
};

class SliceKernel final : public BoxKernel {
 public:
  SliceKernel(const KernelSpec& spec, const Context& context)
      : BoxKernel(LoopsOverBox(spec.outputs[0], spec.inputs[0], spec.attrs.As<ops::BoxAttrs>().starts),
                  context),
        width_(SizeOf(spec.outputs[0].dtype)) {}

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    ForEachShare([&](Range share) {
      Gather(*code().elements, sizes(), strides(), share, width_,
             Input<std::byte>(args, 0) + first() * width_, Output<std::byte>(args) + share.begin * width_);
    });
    return absl::OkStatus();
  }

 private:
  int64_t width_;
};

// Puts each input at its place in the output, and zeros wherever there is none.
class PlaceKernel final : public CpuKernel {
 public:
  PlaceKernel(const KernelSpec& spec, const std::vector<Shape>& starts, const Context& context)
      : CpuKernel(context),
        width_(SizeOf(spec.outputs[0].dtype)),
        bytes_(spec.outputs[0].bytes()),
        parts_(context.PartsFor(spec.outputs[0].size())) {
    int64_t covered = 0;
    for (size_t i = 0; i < starts.size(); ++i) {
      boxes_.push_back(LoopsOverBox(spec.inputs[i], spec.outputs[0], starts[i]));
      covered += spec.inputs[i].bytes();
    }
    has_gaps_ = covered < bytes_;
  }

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    auto* y = Output<std::byte>(args);
    if (has_gaps_) {
      context().Parallel(parts_, [&](int part) {
        const Range share = ShareOf(bytes_, parts_, part);
        std::memset(y + share.begin, 0, share.size);
      });
    }
    context().Parallel(parts_, [&](int part) {
      for (size_t i = 0; i < boxes_.size(); ++i) {
        const auto& [loops, offset] = boxes_[i];
        const Range share = ShareOf(loops.size(), parts_, part);
        if (share.size == 0) continue;
        Scatter(*code().elements, loops.sizes, loops.strides[0], share, width_,
                Input<std::byte>(args, i) + share.begin * width_, y + offset * width_);
      }
    });
    return absl::OkStatus();
  }

 private:
  std::vector<BoxLoops> boxes_;
  int64_t width_;
  int64_t bytes_;
  int parts_;
  bool has_gaps_ = false;
};

class IotaKernel final : public BoxKernel {
 public:
  IotaKernel(const KernelSpec& spec, const Context& context) : BoxKernel(IotaLoops(spec), context) {}

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    ForEachShare([&](Range share) {
      int64_t* out = Output<int64_t>(args) + share.begin;
      ForEachRun(sizes(), strides(), share, [&](int64_t position, int64_t offset, int64_t length) {
        for (int64_t i = 0; i < length; ++i) out[position + i] = first() + offset + i * strides().back();
      });
    });
    return absl::OkStatus();
  }
};

class RandomKernel final : public BoxKernel {
 public:
  RandomKernel(const KernelSpec& spec, const Context& context)
      : BoxKernel(RandomLoops(spec), context),
        key_(spec.attrs.As<ops::RandomAttrs>().key),
        normal_(spec.attrs.As<ops::RandomAttrs>().normal) {}

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    const uint64_t key = args.inputs.empty() ? key_ : KeyAtStep(key_, *Input<int64_t>(args, 0));
    ForEachShare([&](Range share) {
      float* out = Output(args) + share.begin;
      ForEachRun(sizes(), strides(), share, [&](int64_t position, int64_t offset, int64_t length) {
        code().random(key, normal_, first() + offset, strides().back(), length, out + position);
      });
    });
    return absl::OkStatus();
  }

 private:
  uint64_t key_;
  bool normal_;
};

std::unique_ptr<CpuKernel> MakePad(const KernelSpec& spec, const Context& context) {
  return std::make_unique<PlaceKernel>(spec, std::vector<Shape>{spec.attrs.As<ops::BoxAttrs>().starts},
                                       context);
}

std::unique_ptr<CpuKernel> MakeConcat(const KernelSpec& spec, const Context& context) {
  return std::make_unique<PlaceKernel>(spec, StartsOfParts(spec), context);
}

const KernelEntry kSliceEntry(ops::kSlice, Make<SliceKernel>);
const KernelEntry kPadEntry(ops::kPad, MakePad);
const KernelEntry kConcatEntry(ops::kConcat, MakeConcat);
const KernelEntry kIotaEntry(ops::kIota, Make<IotaKernel>);
const KernelEntry kRandomEntry(ops::kRandom, Make<RandomKernel>);

}  // namespace

}  // namespace sluice::cpu
