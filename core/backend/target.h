// All that the passes know of a back end.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "core/backend/kernel_spec.h"

namespace sluice {

// Every buffer starts at a multiple of this, which suits cuBLASLt and cache lines alike.
inline constexpr int64_t kBufferAlignment = 256;

// What the cost model knows of a machine. Ranks send it as bytes, so it can hold no pointer.
struct Rates {
  struct Link {
    double bytes_per_second = 1;  // That one rank sends.
    double seconds = 0;           // For each message.
  };

  double flops_per_second = 1;
  double half_flops_per_second = 1;  // In products of 16-bit floats.
  double bytes_per_second = 1;
  double kernel_seconds = 0;
  Link within_host;
  Link between_hosts;
  int ranks_per_host = 8;
  // Whether collectives take their time from the cores that compute, rather than run beside them.
  bool links_use_cores = false;
  // How much faster than that rate 3x3 convolutions in f32 are, by Winograd's method.
  double winograd_gain = 1;
};

// Planning with a Target touches no device.
class Target {
 public:
  struct Properties {
    std::string name;  // "cpu" or "cuda". Ranks must agree on it, and on the layouts.
    // Whether batches and results need a copy between host and device.
    bool separate_memory = false;
    Layout conv_weight_layout;
    // Whether convolutions and matrix products can add a bias and a residual and apply ReLU as they store.
    bool epilogues = false;
    // Whether a launch costs so much that like elementwise ops on several weights should share one.
    bool elementwise_groups = false;
    // Whether products have instructions for these. Without, they run, but are no faster than in f32.
    bool native_bf16 = false;
    bool native_f16 = false;
    bool tf32 = false;
    // Whether epilogues are those of cuBLASLt and cuDNN, which core/ops/ops.h describes.
    bool library_epilogues = false;
    // Whether norms, attention and the class sums can do the work of the casts, sums and slices next to
    // them, in the forms that their headers describe.
    bool absorbs_neighbours = false;
    // Whether a product or attention may round differently from rank to rank and from run to run, unless its
    // ops::Rounding is `repeatable`.
    bool results_vary = false;
    // Whether a stream that is being captured may be given collectives.
    bool captures_collectives = false;
    // Tensor cores are slow on matrices whose rows are not multiples of so many bytes.
    int64_t row_alignment = 1;

    Rates rates;  // Rough, until `sluice doctor --calibrate` has measured them.
  };

  virtual ~Target() = default;

  virtual const Properties& properties() const = 0;
  // If not, the op's decomposition runs in its place.
  virtual bool HasKernel(const KernelSpec& spec) const = 0;
  // The scratch memory that the kernel for `spec` gets at each launch.
  virtual int64_t WorkspaceBytes(const KernelSpec& spec) const = 0;
  // If it is a product that leaves the device's tensor cores idle, why.
  virtual std::string_view WithoutTensorCores(const KernelSpec& /*spec*/) const { return ""; }
  // If that kernel is faster with its second operand, a constant, in a form of its own: kPack's attributes.
  virtual std::optional<Attrs> WeightPacking(const KernelSpec& /*spec*/) const { return std::nullopt; }
};

}  // namespace sluice
