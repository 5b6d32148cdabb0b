// A convolution as a part of one of cuDNN's graphs.
#pragma once

#include "kernels/cuda/libraries/cudnn_operations.h"

namespace sluice::cuda {

// For any of the three ops, without its epilogue.
void AddConvolution(OperationGraph& graph, const KernelSpec& spec, const Place& first, const Place& second,
                    const OperationGraph::Tensor& result);

}  // namespace sluice::cuda
