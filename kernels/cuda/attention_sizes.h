// What planning and preparing cuDNN's attention must agree on. Each spec is unstacked.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/backend/kernel_spec.h"
#include "core/backend/mesh.h"

namespace sluice::cuda {

inline constexpr int kHopper = 90;
inline constexpr int kBlackwell = 100;
inline constexpr int64_t kCudnnTile = 128;

// Why no GPU's cuDNN is asked to run this attention or its gradient. If empty, it has the workspace for it.
std::string_view ObjectionToFusing(const KernelSpec& spec);
// That, or else why this kind of GPU's is not. A reason that holds only for some kinds names them.
std::string_view ObjectionOnGpu(const KernelSpec& spec, int architecture);

// Whether the limits of cuDNN's gradient count. With dropout they do for the forward pass too, since our
// kernels draw another mask.
bool FollowsGradient(const KernelSpec& spec);

// The part of the mask that cuDNN makes itself, and by which it skips tiles.
struct AttentionBand {
  bool causal = false;
  int64_t window = 0;  // 0 for none.
};
AttentionBand BandOf(const KernelSpec& spec);

// The parts of the workspace, in bytes and in order. Those that are not needed are empty. Our kernels
// (device/attention_aids.h) fill all but the last.
struct FusedWorkspace {
  Range seed;
  Range bias;      // For a mask that is no band.
  Range blind;     // With a bias, in the forward pass.
  Range log_sums;  // With a bias, in the gradient.
  Range keys;      // These two with offsets.
  Range values;
  Range cudnn;
};
FusedWorkspace FusedWorkspaceOf(const KernelSpec& spec);

}  // namespace sluice::cuda
