// Its gradient is never used, since that does not repeat its bits.
#include "kernels/cuda/libraries/sampler.h"

#include <cudnn_ops.h>

#include <algorithm>
#include <climits>
#include <cmath>

#include "core/ops/ops.h"
#include "kernels/cuda/libraries/cudnn_engines.h"
#include "kernels/cuda/runtime/trial.h"

namespace sluice::cuda {
namespace {

bool CudnnSamples(const KernelSpec& spec) {
  constexpr int64_t kMostChannels = 1024;
  const auto& [mode, padding, align_corners] = spec.attrs.As<ops::GridSampleAttrs>().options;
  const auto plain = [](const TensorType& type) {
    return type.dtype == DType::kF32 && type.rank() == 4 && type.SameOrderAs(Layout()) && type.size() > 0 &&
           type.size() <= INT_MAX;
  };
  return mode == GridSampleOptions::Mode::kBilinear && padding == GridSampleOptions::Padding::kZeros &&
         align_corners && std::ranges::all_of(spec.inputs, plain) && plain(spec.outputs[0]) &&
         spec.inputs[0].shape[1] <= kMostChannels;
}

absl::StatusOr<std::shared_ptr<cudnnTensorStruct>> DescribeImages(const std::vector<int>& shape) {
  cudnnTensorDescriptor_t made = nullptr;
  RETURN_IF_ERROR(Check(cudnnCreateTensorDescriptor(&made), "cudnnCreateTensorDescriptor"));
  std::shared_ptr<cudnnTensorStruct> owner(made, cudnnDestroyTensorDescriptor);
  RETURN_IF_ERROR(Check(cudnnSetTensor4dDescriptor(made, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, shape[0],
                                                   shape[1], shape[2], shape[3]),
                        "cudnnSetTensor4dDescriptor"));
  return owner;
}

absl::StatusOr<Launcher> PrepareCudnnSampler(const Preparation& preparation) {
  RETURN_IF_ERROR(EnsureCudnn(preparation.stream));
  const Shape& from = preparation.spec.inputs[0].shape;
  const std::vector<int> to(preparation.spec.outputs[0].shape.begin(),
                            preparation.spec.outputs[0].shape.end());
  ASSIGN_OR_RETURN(const auto x, DescribeImages({from.begin(), from.end()}));
  ASSIGN_OR_RETURN(const auto y, DescribeImages(to));
  cudnnSpatialTransformerDescriptor_t made = nullptr;
  RETURN_IF_ERROR(
      Check(cudnnCreateSpatialTransformerDescriptor(&made), "cudnnCreateSpatialTransformerDescriptor"));
  const std::shared_ptr<cudnnSpatialTransformerStruct> sampler(made,
                                                               cudnnDestroySpatialTransformerDescriptor);
  RETURN_IF_ERROR(Check(
      cudnnSetSpatialTransformerNdDescriptor(made, CUDNN_SAMPLER_BILINEAR, CUDNN_DATA_FLOAT, 4, to.data()),
      "cudnnSetSpatialTransformerNdDescriptor"));
  return [=](CudaStream& stream, const KernelArgs& args) {
    const float one = 1;
    const float zero = 0;
    return Check(
        cudnnSpatialTfSamplerForward(stream.cudnn().get(), sampler.get(), &one, x.get(), args.inputs[0],
                                     args.inputs[1], &zero, y.get(), args.outputs[0]),
        "cudnnSpatialTfSamplerForward");
  };
}

// cuDNN does not say what it makes of a grid that is not finite.
absl::Status CheckSameValues(const Preparation& preparation, const Launcher& own, const Launcher& theirs) {
  constexpr float kOddGrid[] = {NAN, 0, 0, INFINITY, -INFINITY, 0, 1e30F, 0, 1.01F, -1.01F, 1, -1, 3, 0};
  const KernelSpec& spec = preparation.spec;
  ASSIGN_OR_RETURN(const Trial trial, Trial::Create(preparation));
  RETURN_IF_ERROR(trial.RandomizeInputs());
  ASSIGN_OR_RETURN(const Memory odd, preparation.device->Allocate(sizeof kOddGrid, MemoryKind::kHost));
  std::ranges::copy(kOddGrid, static_cast<float*>(odd.get()));
  RETURN_IF_ERROR(preparation.stream.Copy(trial.args().inputs[1], odd.get(),
                                          std::min<int64_t>(sizeof kOddGrid, spec.inputs[1].bytes())));
  const int64_t half = CeilDiv(spec.outputs[0].size(), 2);  // So that the two ends are all of it.
  ASSIGN_OR_RETURN(const auto expected, trial.EndsOfOutputs(own, half));
  ASSIGN_OR_RETURN(const auto actual, trial.EndsOfOutputs(theirs, half));
  // A position's last bit is worth more in a larger image.
  return CheckAlike(expected, actual,
                    1e-6 * static_cast<double>(spec.inputs[0].shape[2] + spec.inputs[0].shape[3]));
}

}  // namespace

absl::StatusOr<Launcher> FasterSampler(const Preparation& preparation, const Launcher& own) {
  if (!CudnnSamples(preparation.spec)) return own;
  const auto theirs = [&]() -> absl::StatusOr<Launcher> {
    ASSIGN_OR_RETURN(Launcher launcher, PrepareCudnnSampler(preparation));
    RETURN_IF_ERROR(CheckSameValues(preparation, own, launcher));
    return launcher;
  };
  return Fastest(preparation, CudnnName(), {{"our kernel", [&] { return own; }}, {"cuDNN's sampler", theirs}},
                 std::nullopt);
}

}  // namespace sluice::cuda
