#include "kernels/cuda/target.h"

#include <algorithm>

#include "kernels/cuda/tiling.h"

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

// Most f32 engines first copy all of their operands into another layout.
int64_t ConvWorkspace(const KernelSpec& spec) { return OperandBytes(spec) + ProductWorkspace(spec); }

// Enough for single elements and for wide packs, so that a plan does not depend on which its kernels take.
int64_t ForEitherWidth(const KernelSpec& spec, int64_t (*bytes)(const KernelSpec&, int lanes)) {
  return std::max(bytes(spec, 1), bytes(spec, cuda::WideLanesOf(spec.inputs[0].dtype)));
}

// Two sums for each channel, of the type of the first output.
int64_t ChannelSumsWorkspace(const KernelSpec& spec, int lanes) {
  int64_t bytes = 0;
  for (const cuda::SampleGroup& group : cuda::GroupsOf(spec)) {
    bytes = std::max(bytes, cuda::PartialsBytes(cuda::TileChannelSums(group, lanes),
                                                SizeOf(spec.outputs[0].dtype) * 2 * lanes));
  }
  return bytes;
}

int64_t ReductionWorkspace(const KernelSpec& spec, int lanes) {
  const cuda::Tiling tiling = cuda::TileReduction(spec, lanes);
  return cuda::PartialsBytes(tiling, SizeOf(spec.outputs[0].dtype) * (tiling.column_major ? 1 : lanes));
}

// Each block's sums.
int64_t GroupWorkspace(const KernelSpec& spec) {
  if (spec.attrs.Int("summed") == 0) return 0;
  int64_t blocks = 0;
  for (const int64_t size : cuda::MemberSizes(spec)) blocks += CeilDiv(size, cuda::kGroupBlockElements);
  return blocks * std::ssize(spec.attrs.expr().results) * SizeOf(DType::kF32);
}

// A fixed-point sum for each element of the image's gradient, and a scale for each sample.
int64_t GridSampleGradWorkspace(const KernelSpec& spec) {
  const TensorType& x = spec.inputs[1];
  if (spec.attrs.Int("input_grad") == 0) return 0;
  return x.size() * SizeOf(DType::kI64) + x.shape[0] * SizeOf(DType::kF32);
}

// Each block's sums for gamma and beta.
int64_t RowNormGradWorkspace(const KernelSpec& spec, int lanes) {
  return cuda::TeamsForNormGradient(spec, lanes).blocks() * 2 * spec.outputs[1].bytes();
}

// Two lists of the indices with their turns, for sorting from one into the other.
int64_t ScatterWorkspace(const KernelSpec& spec) { return 4 * spec.inputs.end()[-2].bytes(); }

class CudaTarget final : public Target {
 public:
  const Properties& properties() const override { return properties_; }

  int64_t WorkspaceBytes(const KernelSpec& spec) const override {
    if (spec.op == "matmul") return ProductWorkspace(spec);
    if (spec.op == "conv" || spec.op == "conv_grad_input" || spec.op == "conv_grad_weight") {
      return ConvWorkspace(spec);
    }
    if (spec.op == "batch_moments" || spec.op == "batch_norm_grad_sums")
      return ForEitherWidth(spec, ChannelSumsWorkspace);
    if (spec.op == "reduce_sum" || spec.op == "reduce_max") return ForEitherWidth(spec, ReductionWorkspace);
    if (spec.op == "grid_sample_grad") return GridSampleGradWorkspace(spec);
    if (spec.op == "row_norm_grad") return ForEitherWidth(spec, RowNormGradWorkspace);
    if (spec.op == "elementwise_group") return GroupWorkspace(spec);
    if (spec.op == "scatter") return ScatterWorkspace(spec);
    // A sum for each query.
    if (spec.op == "attention_grad") return spec.inputs[4].bytes();
    return 0;
  }

 private:
  // The rates are estimates for f32 on an H100 with NVLink, not measurements.
  Properties properties_{.name = "cuda",
                         .separate_memory = true,
                         .conv_weight_layout = Layout::ChannelsLast(4),
                         .elementwise_groups = true,
                         .native_bf16 = true,
                         .native_f16 = true,
                         .tf32 = true,
                         .rates = {.flops_per_second = 30e12,
                                   .half_flops_per_second = 500e12,
                                   .bytes_per_second = 2.5e12,
                                   .kernel_seconds = 4e-6,
                                   .within_host = {300e9, 10e-6},
                                   .between_hosts = {40e9, 20e-6}}};
};

}  // namespace

std::unique_ptr<Target> CreateCudaTarget() { return std::make_unique<CudaTarget>(); }

}  // namespace sluice
