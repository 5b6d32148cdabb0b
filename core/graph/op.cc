#include "core/graph/op.h"

#include "core/ops/attention.h"
#include "core/ops/collectives.h"
#include "core/ops/cross_entropy.h"
#include "core/ops/given_gradient.h"
#include "core/ops/norm.h"
#include "core/ops/ops.h"

namespace sluice {

const std::vector<const OpDef*>& AllOps() {
  using namespace ops;  // NOLINT(google-build-using-namespace)
  static const std::vector<const OpDef*> kAll = {&kElementwise,
                                                 &kElementwiseGroup,
                                                 &kReduceSum,
                                                 &kReduceMax,
                                                 &kReshape,
                                                 &kTranspose,
                                                 &kSlice,
                                                 &kPad,
                                                 &kConcat,
                                                 &kGather,
                                                 &kScatter,
                                                 &kCumSum,
                                                 &kIota,
                                                 &kRandom,
                                                 &kMatMul,
                                                 &kGroupedMatMul,
                                                 &kConv,
                                                 &kConvGradInput,
                                                 &kConvGradWeight,
                                                 &kPack,
                                                 &kMaxPool,
                                                 &kMaxPoolGrad,
                                                 &kUpsample,
                                                 &kUpsampleGrad,
                                                 &kGridSample,
                                                 &kGridSampleGrad,
                                                 &kBatchMoments,
                                                 &kBatchNorm,
                                                 &kBatchNormGradSums,
                                                 &kBatchNormGradInput,
                                                 &kAttention,
                                                 &kAttentionGrad,
                                                 &kRowNorm,
                                                 &kRowNormGrad,
                                                 &kClassSums,
                                                 &kClassSumsGrad,
                                                 &kPin,
                                                 &kOnStage,
                                                 &kOpInput,
                                                 &kOpResult,
                                                 &kReshard,
                                                 &kTransfer,
                                                 &kAllReduce,
                                                 &kAllGather,
                                                 &kReduceScatter,
                                                 &kExchange};
  return kAll;
}

const OpDef* FindOp(std::string_view name) {
  for (const OpDef* op : AllOps()) {
    if (op->name == name) return op;
  }
  return nullptr;
}

}  // namespace sluice
