// The ops that have kernels on a GPU.
#pragma once

#include "core/ops/attention.h"
#include "core/ops/cross_entropy.h"
#include "core/ops/norm.h"
#include "core/ops/ops.h"

// X(op, workspace). The plug-in defines Prepare<op> for each. The workspace's rule is in target.cc, since
// planning needs no plug-in.
#define SLUICE_CUDA_OPS(X)                   \
  X(Elementwise, NoWorkspace)                \
  X(ElementwiseGroup, GroupWorkspace)        \
  X(ReduceSum, ReductionWorkspace)           \
  X(ReduceMax, ReductionWorkspace)           \
  X(Slice, NoWorkspace)                      \
  X(Pad, NoWorkspace)                        \
  X(Concat, NoWorkspace)                     \
  X(Gather, NoWorkspace)                     \
  X(Scatter, ScatterWorkspace)               \
  X(CumSum, NoWorkspace)                     \
  X(Iota, NoWorkspace)                       \
  X(Random, NoWorkspace)                     \
  X(MatMul, MatMulWorkspace)                 \
  X(GroupedMatMul, NoWorkspace)              \
  X(Conv, ConvWorkspace)                     \
  X(ConvGradInput, ConvWorkspace)            \
  X(ConvGradWeight, ConvWorkspace)           \
  X(MaxPool, NoWorkspace)                    \
  X(MaxPoolGrad, NoWorkspace)                \
  X(Upsample, NoWorkspace)                   \
  X(UpsampleGrad, NoWorkspace)               \
  X(GridSample, NoWorkspace)                 \
  X(GridSampleGrad, GridSampleGradWorkspace) \
  X(BatchMoments, ChannelSumsWorkspace)      \
  X(BatchNorm, NoWorkspace)                  \
  X(BatchNormGradSums, ChannelSumsWorkspace) \
  X(BatchNormGradInput, NoWorkspace)         \
  X(Attention, AttentionWorkspace)           \
  X(AttentionGrad, AttentionWorkspace)       \
  X(RowNorm, NoWorkspace)                    \
  X(RowNormGrad, RowNormGradWorkspace)       \
  X(GroupNorm, NoWorkspace)                  \
  X(GroupNormGrad, NoWorkspace)              \
  X(ClassSums, NoWorkspace)                  \
  X(ClassSumsGrad, NoWorkspace)
