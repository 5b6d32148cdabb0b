// All that the passes know of a back end.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/kernel_spec.h"

namespace sluice {

// Every buffer starts at a multiple of this, which suits cuBLASLt and cache lines alike.
inline constexpr int64_t kBufferAlignment = 256;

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

    // Rough rates, for the cost model.
    double flops_per_second = 1;
    double bytes_per_second = 1;
    double kernel_seconds = 0;
    double link_bytes_per_second = 1;
    double collective_seconds = 0;
  };

  virtual ~Target() = default;

  virtual const Properties& properties() const = 0;
  // The scratch memory that the kernel for `spec` gets at each launch.
  virtual int64_t WorkspaceBytes(const KernelSpec& spec) const = 0;
  // If that kernel is faster with its second operand, a constant, in a form of its own: kPack's attributes.
  virtual std::optional<Attrs> WeightPacking(const KernelSpec& /*spec*/) const { return std::nullopt; }
};

}  // namespace sluice
