#include "kernels/cuda/target.h"

#include <algorithm>

#include "absl/functional/function_ref.h"
#include "core/ops/attention.h"
#include "core/ops/head.h"
#include "core/ops/norm.h"
#include "core/ops/ops.h"
#include "kernels/cuda/attention_sizes.h"
#include "kernels/cuda/conv_sizes.h"
#include "kernels/cuda/cutlass/problems.h"
#include "kernels/cuda/head_sizes.h"
#include "kernels/cuda/leaders.h"
#include "kernels/cuda/product_sizes.h"
#include "kernels/cuda/switches.h"
#include "kernels/cuda/tensor_cores.h"
#include "kernels/cuda/tiling.h"
#include "kernels/shared/attention_math.h"

namespace sluice {
namespace {

constexpr int64_t kMebibyte = int64_t{1} << 20;

int64_t OperandBytes(const KernelSpec& spec) {
  return spec.inputs[0].bytes() + spec.inputs[1].bytes() + spec.outputs[0].bytes();
}

// Room for a library to split its sums. The most is NVIDIA's advice for cuBLASLt on Hopper.
int64_t ProductWorkspace(const KernelSpec& spec) {
  return std::clamp(8 * OperandBytes(spec), kMebibyte, 32 * kMebibyte);
}

// And a row of ones, in case a second product must make the sums.
int64_t MatMulWorkspace(const KernelSpec& spec) {
  const TensorType& b = spec.inputs[1];
  return ProductWorkspace(spec) +
         (spec.attrs.As<ops::Epilogue>().sums ? RoundUp(b.shape[0] * SizeOf(b.dtype), kBufferAlignment) : 0);
}

int64_t HeadWorkspace(const KernelSpec& spec) { return cuda::HeadSizes(spec).end + ProductWorkspace(spec); }

// Enough for cuDNN, and for our own kernels, whose gradient keeps a sum for each query.
int64_t AttentionWorkspace(const KernelSpec& given) {
  const KernelSpec spec = ops::Unstacked(given);
  const Shape& q = spec.inputs[0].shape;
  const int64_t shares = cuda::FewQueriesSplits(spec) * q[0] * q[1] * q[2] * (q[3] + 2) * SizeOf(DType::kF32);
  const int64_t own = spec.op == &ops::kAttentionGrad ? spec.inputs[4].bytes() : shares;
  if (!cuda::ObjectionToFusing(spec).empty()) return own;
  const Range last = cuda::FusedWorkspaceOf(spec).cudnn;
  return std::max(own, last.begin + last.size);
}

// Engines may first copy all of their operands: in f32 into another layout, and on tensor cores to pad them.
int64_t ConvWorkspace(const KernelSpec& spec) {
  const int64_t batch = spec.inputs[0].shape[0];
  if (const int64_t samples = cuda::SamplesInPart(spec); samples < batch)
    return CeilDiv(batch, samples) * cuda::KeptForPart(spec) +
           ConvWorkspace(cuda::PartOfBatch(spec, samples));
  int64_t bytes = ProductWorkspace(spec);
  for (const TensorType* operand : {&spec.inputs[0], &spec.inputs[1], &spec.outputs[0]})
    bytes += cuda::PaddedSize(spec, *operand) * SizeOf(operand->dtype);
  return bytes;
}

// Enough for single elements and for wide packs, so that a plan does not depend on which its kernels take.
int64_t ForEitherWidth(const TensorType& x, absl::FunctionRef<int64_t(int lanes)> bytes) {
  return std::max(bytes(1), bytes(cuda::WideLanesOf(x.dtype)));
}

// Two sums for each channel, of the type of the first output.
int64_t ChannelSumsWorkspace(const KernelSpec& spec) {
  return ForEitherWidth(spec.inputs[0], [&](int lanes) {
    int64_t bytes = 0;
    for (const cuda::SampleGroup& group : cuda::GroupsOf(spec)) {
      bytes = std::max(bytes, cuda::PartialsBytes(cuda::TileChannelSums(group, lanes),
                                                  SizeOf(spec.outputs[0].dtype) * 2 * lanes));
    }
    return bytes;
  });
}

int64_t ReductionWorkspace(const KernelSpec& spec) {
  return ForEitherWidth(spec.inputs[0], [&](int lanes) {
    const cuda::Tiling tiling = cuda::TileReduction(spec, lanes);
    return cuda::PartialsBytes(tiling, SizeOf(spec.outputs[0].dtype) * (tiling.column_major ? 1 : lanes));
  });
}

// Each block's sums.
int64_t GroupWorkspace(const KernelSpec& spec) {
  if (!spec.attrs.As<ops::GroupAttrs>().summed) return 0;
  int64_t blocks = 0;
  for (const int64_t size : cuda::MemberSizes(spec)) blocks += CeilDiv(size, cuda::kGroupBlockElements);
  return blocks * std::ssize(spec.attrs.As<Expr>().results) * SizeOf(DType::kF32);
}

// A fixed-point sum for each element of the image's gradient, and a scale for each sample.
int64_t GridSampleGradWorkspace(const KernelSpec& spec) {
  const TensorType& x = spec.inputs[1];
  if (!spec.attrs.As<ops::GridSampleAttrs>().input_grad) return 0;
  return x.size() * SizeOf(DType::kI64) + x.shape[0] * SizeOf(DType::kF32);
}

// Each block's sums for gamma and beta.
int64_t RowNormGradWorkspace(const KernelSpec& spec) {
  return ForEitherWidth(spec.outputs[0], [&](int lanes) {
    return cuda::TeamsForNormGradient(spec, lanes).blocks() * 2 * spec.outputs[1].bytes();
  });
}

// Two lists of the indices with their turns, for sorting from one into the other.
int64_t ScatterWorkspace(const KernelSpec& spec) { return 4 * spec.inputs.end()[-2].bytes(); }

int64_t RoutedWorkspace(const KernelSpec& spec) { return cuda::RoutedSizes(spec).end; }

int64_t GroupedWorkspace(const KernelSpec& spec) {
  return cuda::ObjectionToCutlass(spec).empty() ? std::ssize(spec.outputs) * cuda::Problems::kBytesOfEach : 0;
}

int64_t WorkspaceOf(const KernelSpec& spec);

int64_t ChainWorkspace(const KernelSpec& spec) {
  const cuda::ChainFormula formula = cuda::ChainFormula::Of(spec).value_or(cuda::ChainFormula());
  return formula.kept_bytes + std::max(formula.leader ? WorkspaceOf(*formula.leader) : 0,
                                       formula.follower ? WorkspaceOf(*formula.follower) : 0);
}

int64_t NoWorkspace(const KernelSpec& /*spec*/) { return 0; }

struct WorkspaceRule {
  const OpDef* op;
  int64_t (*bytes)(const KernelSpec&);
};

// For the kernels that need a workspace, and those of ops that could do without them.
constexpr WorkspaceRule kWorkspaces[] = {
    {&ops::kElementwiseGroup, GroupWorkspace},
    {&ops::kReduceSum, ReductionWorkspace},
    {&ops::kReduceMax, ReductionWorkspace},
    {&ops::kScatter, ScatterWorkspace},
    {&ops::kMatMul, MatMulWorkspace},
    {&ops::kRoutedMatMul, RoutedWorkspace},
    {&ops::kRoutedOuterProducts, RoutedWorkspace},
    {&ops::kGroupedMatMul, GroupedWorkspace},
    {&ops::kRotate, NoWorkspace},
    {&ops::kHead, HeadWorkspace},
    {&ops::kConv, ConvWorkspace},
    {&ops::kConvGradInput, ConvWorkspace},
    {&ops::kConvGradWeight, ConvWorkspace},
    {&ops::kGridSampleGrad, GridSampleGradWorkspace},
    {&ops::kBatchMoments, ChannelSumsWorkspace},
    {&ops::kBatchNormGradSums, ChannelSumsWorkspace},
    {&ops::kAttention, AttentionWorkspace},
    {&ops::kAttentionGrad, AttentionWorkspace},
    {&ops::kRowNormGrad, RowNormGradWorkspace},
    {&ops::kGroupNorm, NoWorkspace},
    {&ops::kChain, ChainWorkspace},
};

int64_t WorkspaceOf(const KernelSpec& spec) {
  const WorkspaceRule* rule = std::ranges::find(kWorkspaces, spec.op, &WorkspaceRule::op);
  return rule != std::end(kWorkspaces) ? rule->bytes(spec) : 0;
}

class CudaTarget final : public Target {
 public:
  const Properties& properties() const override { return properties_; }

  bool HasKernel(const KernelSpec& spec) const override {
    if (spec.op == &ops::kChain) {
      const std::optional<cuda::ChainFormula> formula = cuda::ChainFormula::Of(spec);
      return cuda::Enabled(cuda::Optimization::kChains) && formula &&
             (!formula->leader || cuda::SuitsCudnn(*formula));
    }
    if (spec.op == &ops::kMatMul || spec.op == &ops::kRoutedMatMul)
      return spec.inputs[0].dtype == spec.inputs[1].dtype;
    return spec.op->decomposition == nullptr ||
           std::ranges::count(kWorkspaces, spec.op, &WorkspaceRule::op) > 0;
  }

  int64_t WorkspaceBytes(const KernelSpec& spec) const override { return WorkspaceOf(spec); }

  std::string_view WithoutTensorCores(const KernelSpec& spec) const override {
    return cuda::WithoutTensorCores(spec);
  }

 private:
  // The rates are estimates for f32 on an H100 with NVLink, not measurements.
  Properties properties_{.name = "cuda",
                         .separate_memory = true,
                         .conv_weight_layout = Layout::ChannelsLast(4),
                         .epilogues = cuda::Enabled(cuda::Optimization::kEpilogues),
                         .elementwise_groups = true,
                         .native_bf16 = true,
                         .native_f16 = true,
                         .tf32 = true,
                         .library_epilogues = true,
                         .absorbs_neighbours = true,
                         .results_vary = true,
                         .captures_collectives = cuda::Enabled(cuda::Optimization::kCollectiveGraphs),
                         .row_alignment = 16,
                         .rates = {.flops_per_second = 30e12,
                                   .half_flops_per_second = 500e12,
                                   .bytes_per_second = 2.5e12,
                                   .kernel_seconds = 4e-6,
                                   .within_host = {300e9, 10e-6},
                                   .between_hosts = {40e9, 20e-6}}};
};

}  // namespace

int64_t cuda::FewQueriesSplits(const KernelSpec& spec) {
  // Enough to fill a large GPU, but no more than leave each some keys and the merge little to do.
  constexpr int64_t kWarps = 4096;
  constexpr int64_t kLeastKeys = 16;
  constexpr int64_t kMostSplits = 128;
  const Shape& q = spec.inputs[0].shape;
  if (!HasFewQueries(spec) || q[3] > kWidestWarpHead) return 0;
  return std::clamp<int64_t>(std::min(kWarps / (q[0] * q[1] * q[2]), spec.inputs[1].shape[2] / kLeastKeys), 1,
                             kMostSplits);
}

std::unique_ptr<Target> CreateCudaTarget() { return std::make_unique<CudaTarget>(); }

}  // namespace sluice
