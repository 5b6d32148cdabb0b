#include "tools/cli/commands/row_pieces.h"

#include <functional>

#include "job/models/models.h"
#include "job/models/transformers.h"
#include "test/job/api/support.h"

namespace sluice::test {
namespace {

TEST(RowPieces, OnlyIndependentRowsAreCut) {
  const auto cuts = [](const std::function<Value(const Scope&, Value)>& model, const Shape& shape = {1000, 8},
                       DType dtype = DType::kF32) {
    const auto forward = [&](const Scope& scope, const Inputs& in) {
      return Outputs{{"y", model(scope, in["x"])}};
    };
    JobSpec spec{{.model = forward, .inputs = {{"x", shape, dtype}}}};
    spec.memory_limit = 1 << 14;
    return RowPieces::Of(spec).has_value();
  };
  EXPECT_TRUE(cuts([](const Scope&, Value x) { return Softmax(x, 1); }));
  EXPECT_FALSE(cuts([](const Scope&, Value x) { return Softmax(x, 0); }));
  EXPECT_TRUE(cuts([](const Scope& scope, Value x) { return nn::Embedding(scope, x + 1, 10, 4); }, {1000, 8},
                   DType::kI64));
  EXPECT_FALSE(cuts([](const Scope&, Value x) { return x / static_cast<double>(x.dim(0)); }));
  EXPECT_FALSE(cuts([](const Scope&, Value x) { return Reshape(Transpose(x, {1, 0}), x.shape()); }));
  EXPECT_FALSE(cuts([](const Scope&, Value x) { return MatMul(MatMul(x, Transpose(x, {1, 0})), x); }));
  EXPECT_TRUE(cuts([](const Scope& scope, Value x) { return models::ResNet(scope, x, {.depth = 18}); },
                   {1000, 3, 32, 32}));
  EXPECT_TRUE(cuts([](const Scope& scope, Value x) { return models::Vit(scope, x, {.layers = 1}); },
                   {1000, 3, 224, 224}));
  EXPECT_TRUE(cuts([](const Scope& scope, Value x) { return models::Gpt2(scope, x, {.layers = 1}); },
                   {1000, 8}, DType::kI64));
}

}  // namespace
}  // namespace sluice::test
