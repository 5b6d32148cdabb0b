// Constant weights, put once into the form that a kernel's inner loop reads.
#pragma once

#include <optional>

#include "kernels/cpu/gemm/conv_shape.h"
#include "kernels/cpu/runtime/kernel.h"

namespace sluice::cpu {

// A kernel that can read its weights packed. The form owes nothing to the batch or the number of threads.
class PackingKernel : public CpuKernel {
 public:
  virtual int64_t packed_floats() const = 0;
  // From the weights, as the only input, to the output. It needs the workspace of a kernel for plain weights.
  virtual void Pack(const KernelArgs& args) const = 0;

 protected:
  using CpuKernel::CpuKernel;
};

// The last two are a direct kernel's, with those ConvOptions.
enum class Method : uint8_t { kDirect, kWinograd, kPairs, kNarrowPairs };

// kPack's attributes.
Attrs PackingFor(const ConvShape& shape, ConvPass pass, Method method, const Context& context);

// Target::WeightPacking. In conv.cc.
std::optional<Attrs> WeightPacking(const KernelSpec& spec, const Context& context);

}  // namespace sluice::cpu
