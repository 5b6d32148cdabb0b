#include "kernels/cpu/kernel.h"

#include <cstring>
#include <numeric>
#include <utility>

#include "core/ops/attention.h"
#include "core/ops/cross_entropy.h"
#include "core/ops/norm.h"
#include "core/ops/ops.h"
#include "core/status.h"
#include "kernels/cpu/epilogue.h"
#include "kernels/cpu/widening.h"

namespace sluice::cpu {
namespace {

class ZeroKernel final : public CpuKernel {
 public:
  ZeroKernel(const KernelSpec& spec, const Context& context)
      : CpuKernel(context), bytes_(spec.outputs[0].bytes()) {}

  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    if (bytes_ > 0) std::memset(args.outputs[0], 0, bytes_);
    return absl::OkStatus();
  }

 private:
  int64_t bytes_;
};

// For sums of products, which are zeros if either operand is empty.
std::unique_ptr<CpuKernel> MakeProductOrZeros(const KernelSpec& spec, const Context& context) {
  if (spec.inputs[0].size() > 0 && spec.inputs[1].size() > 0 && spec.outputs[0].size() > 0) {
    return MakeProduct(spec, context);
  }
  return WithEpilogue(std::make_unique<ZeroKernel>(spec, context), spec, context);
}

// Member by member. A CPU's plans have no groups: they update each weight while its gradient is in the cache.
class GroupKernel final : public CpuKernel {
 public:
  GroupKernel(const KernelSpec& spec, const Context& context)
      : CpuKernel(context), results_(spec.attrs.expr().results.size()) {
    const int64_t each = std::ssize(spec.inputs) / spec.attrs.Int("members");
    for (auto first = spec.inputs.begin(); first != spec.inputs.end(); first += each) {
      KernelSpec own{.attrs = spec.attrs, .inputs = {first, first + each}};
      const TensorType leader =
          std::ranges::min(own.inputs, {}, [](const TensorType& x) { return x.size() == 1; });
      const auto outputs = spec.outputs.begin() + static_cast<int64_t>(members_.size() * results_);
      Member& member = members_.emplace_back();
      for (const TensorType& output : std::span(outputs, results_)) {
        own.outputs.push_back({output.dtype, leader.shape, leader.layout});
        if (spec.attrs.Int("summed") != 0) member.terms.push_back(Reserve<float>(leader.size()));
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

std::unique_ptr<CpuKernel> MakeElementwiseGroup(const KernelSpec& spec, const Context& context) {
  return std::make_unique<GroupKernel>(spec, context);
}

// For kernels with loops for f32 and for bf16, but for no mixture of them.
template <KernelFactory* kMake>
std::unique_ptr<CpuKernel> WideningTheRest(const KernelSpec& spec, const Context& context) {
  const bool all_bf16 = std::ranges::all_of(spec.inputs, [&](const TensorType& type) {
    return type.dtype == DType::kBF16 || !IsFloat(type.dtype) || type.shape != spec.inputs[0].shape;
  });
  return all_bf16 ? kMake(spec, context) : Widening(kMake, spec, context);
}

constexpr std::pair<const OpDef*, KernelFactory*> kFactories[] = {
    {&ops::kElementwise, MakeElementwise},
    {&ops::kElementwiseGroup, MakeElementwiseGroup},
    {&ops::kReduceSum, MakeReduceSum},
    {&ops::kReduceMax, MakeReduceMax},
    {&ops::kSlice, MakeSlice},
    {&ops::kPad, MakePad},
    {&ops::kConcat, MakeConcat},
    {&ops::kGather, MakeGather},
    {&ops::kScatter, MakeScatter},
    {&ops::kCumSum, MakeCumSum},
    {&ops::kIota, MakeIota},
    {&ops::kRandom, MakeRandom},
    {&ops::kMatMul, MakeProductOrZeros},
    {&ops::kGroupedMatMul, MakeGroupedMatMul},
    {&ops::kPack, MakePack},
    {&ops::kConv, MakeProductOrZeros},
    {&ops::kConvGradInput, MakeProductOrZeros},
    {&ops::kConvGradWeight, MakeProductOrZeros},
    {&ops::kMaxPool, WideningTheRest<MakeMaxPool>},
    {&ops::kMaxPoolGrad, WideningTheRest<MakeMaxPoolGrad>},
    {&ops::kUpsample, MakeUpsample},
    {&ops::kUpsampleGrad, MakeUpsampleGrad},
    {&ops::kGridSample, MakeGridSample},
    {&ops::kGridSampleGrad, MakeGridSampleGrad},
    {&ops::kBatchMoments, WideningTheRest<MakeBatchMoments>},
    {&ops::kBatchNorm, WideningTheRest<MakeBatchNorm>},
    {&ops::kBatchNormGradSums, WideningTheRest<MakeBatchNormGradSums>},
    {&ops::kBatchNormGradInput, WideningTheRest<MakeBatchNormGradInput>},
    {&ops::kAttention, MakeAttention},
    {&ops::kAttentionGrad, MakeAttentionGrad},
    {&ops::kRowNorm, MakeRowNorm},
    {&ops::kRowNormGrad, MakeRowNormGrad},
    {&ops::kClassSums, MakeClassSums},
    {&ops::kClassSumsGrad, MakeClassSumsGrad},
};

}  // namespace

void Context::Parallel(int parts, absl::FunctionRef<void(int)> run) const {
  if (parts == 1) {
    run(0);
    return;
  }
  // Always the whole team, since OpenMP ends the threads that a smaller one leaves out.
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int part = 0; part < parts; ++part) run(part);
}

std::unique_ptr<CpuKernel> MakeKernel(const KernelSpec& spec, const Context& context) {
  for (const auto& [op, make] : kFactories) {
    if (op->name == spec.op) return make(spec, context);
  }
  return nullptr;
}

}  // namespace sluice::cpu
