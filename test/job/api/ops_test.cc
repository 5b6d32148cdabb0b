// The public ops that are made of several primitives. Expected values are worked out by hand.
#include <cmath>

#include "test/job/api/support.h"

namespace sluice::test {
namespace {

using List = std::vector<double>;

absl::StatusOr<Tensor> OfMatrix(const std::function<Value(const Scope&, Value)>& op) {
  const Model model = [&](const Scope& scope, const Inputs& in) {
    return Outputs{{"y", op(scope, in["x"])}};
  };
  const absl::StatusOr<Predictor> predictor = CpuJob(model).Input("x", {2, 3}).CompilePredictor();
  if (!predictor.ok()) return predictor.status();
  return Must(predictor->Run({{"x", Tensor::Of<float>({2, 3}, {3, 1, 2, -4, 5, -4})}})).at("y");
}

absl::StatusOr<Tensor> OfMatrix(const std::function<Value(Value)>& op) {
  return OfMatrix([&](const Scope& /*scope*/, Value x) { return op(x); });
}

List Gives(const std::function<Value(Value)>& op) { return ValuesOf(Must(OfMatrix(op))); }

TEST(Ops, Reduce) {
  EXPECT_EQ(Gives([](Value x) { return Min(x, {1}); }), (List{1, -4}));
  EXPECT_EQ(Gives([](Value x) { return Min(Cast(x, DType::kI32)); }), (List{-4}));
  EXPECT_EQ(Gives([](Value x) { return Prod(x, {-1}); }), (List{6, 80}));
  EXPECT_EQ(Gives([](Value x) { return ArgMin(x, 1); }), (List{1, 0}));
  EXPECT_EQ(Gives([](Value x) { return ArgMax(x, 0); }), (List{0, 1, 0}));
  EXPECT_EQ(Gives([](Value x) { return CumSum(x, 1); }), (List{3, 4, 6, -4, 1, -3}));
  EXPECT_EQ(Gives([](Value x) { return CumSum(Less(x, 3), 1); }), (List{0, 1, 2, 1, 1, 2}));
  EXPECT_NEAR(Gives([](Value x) { return Softmax(x, 0); })[1], 1 / (1 + std::exp(4)), 1e-7);
}

TEST(Ops, Pad) {
  const auto row = [](PadMode mode, double value = 0) {
    return Gives([&](Value x) { return Pad(Slice(x, 0, 0, 1), -1, 2, 1, mode, value); });
  };
  EXPECT_EQ(row(PadMode::kConstant), (List{0, 0, 3, 1, 2, 0}));
  EXPECT_EQ(row(PadMode::kConstant, 7), (List{7, 7, 3, 1, 2, 7}));
  EXPECT_EQ(row(PadMode::kReplicate), (List{3, 3, 3, 1, 2, 2}));
  EXPECT_EQ(row(PadMode::kReflect), (List{2, 1, 3, 1, 2, 1}));
  EXPECT_EQ(row(PadMode::kCircular), (List{1, 2, 3, 1, 2, 3}));
}

TEST(Ops, Arrange) {
  EXPECT_EQ(Gives([](Value x) { return Tril(x); }), (List{3, 0, 0, -4, 5, 0}));
  EXPECT_EQ(Gives([](Value x) { return Triu(x, 1); }), (List{0, 1, 2, 0, 0, -4}));
  EXPECT_EQ(Gives([](Value x) { return Stack({Sum(x, {1}), Max(x, {1})}, -1); }), (List{6, 3, -3, 5}));
  EXPECT_EQ(Gives([](Value /*x*/) { return BroadcastTo(Arange(2), {2, 2}); }), (List{0, 1, 0, 1}));
}

TEST(Ops, Scatter) {
  const auto onto_last_column = [](ScatterMode mode) {
    return ValuesOf(Must(OfMatrix([&](const Scope& scope, Value x) {
      return Scatter(x, scope.Constant(Tensor::Of<int64_t>({2}, {2, -1})), Slice(x, 1, 0, 2), 1, mode);
    })));
  };
  EXPECT_EQ(onto_last_column(ScatterMode::kReplace), (List{3, 1, 1, -4, 5, 5}));
  EXPECT_EQ(onto_last_column(ScatterMode::kAdd), (List{3, 1, 6, -4, 5, -3}));
  EXPECT_EQ(onto_last_column(ScatterMode::kMultiply), (List{3, 1, 6, -4, 5, 80}));
  EXPECT_EQ(onto_last_column(ScatterMode::kMax), (List{3, 1, 3, -4, 5, 5}));
  EXPECT_EQ(onto_last_column(ScatterMode::kMin), (List{3, 1, 1, -4, 5, -4}));
}

// Two channels take the decomposition, and 32 the kernel.
TEST(Ops, GroupNormStandardizesEachGroup) {
  for (const int64_t channels : {2, 32}) {
    const Tensor y = Must(OfMatrix([&](const Scope& scope, Value x) {
      const Value pixels = BroadcastTo(Reshape(x, {1, 2, 1, 3}), {1, 2, channels / 2, 3});
      return nn::GroupNorm(scope / "norm", Reshape(pixels, {1, channels, 3}), 2, {.eps = 0});
    }));
    EXPECT_NEAR(y.At(0), std::sqrt(1.5), 1e-6);
    EXPECT_NEAR(y.At(y.size() - 2), std::sqrt(2), 1e-6);
  }
}

TEST(Ops, SayWhatIsWrong) {
  const auto refuses = [](const std::function<Value(Value)>& op, const std::string& message) {
    return Refused(OfMatrix(op).status(), {message, "ops_test.cc"});
  };
  EXPECT_TRUE(refuses([](Value x) { return Pad(x, 0, -1, 0); }, "Pad adds -1 and 0"));
  EXPECT_TRUE(refuses([](Value x) { return Pad(x, 0, 1, 0, PadMode::kReflect, 2); }, "takes no value"));
  EXPECT_TRUE(refuses([](Value x) { return Tril(Sum(x, {0})); }, "needs two axes"));
  EXPECT_TRUE(refuses([](Value x) { return Prod(x, {1, -1}); }, "must be distinct"));
  EXPECT_TRUE(refuses([](Value x) { return BroadcastTo(x, {3, 3}); }, "does not broadcast"));
  EXPECT_TRUE(refuses([](Value x) { return Stack({x, x}, 3); }, "no axis 3"));
  EXPECT_TRUE(refuses([](Value /*x*/) { return Arange(-2); }, "negative size"));
}

TEST(Ops, QuoteTheLineThatAnotherLanguageGives) {
  const Model model = [](const Scope&, const Inputs& in) -> Outputs {
    return {{"y", Reshape({in["x"], Caller("models/net.py", 41)}, {7})}};
  };
  EXPECT_TRUE(Refused(CpuJob(model).Input("x", {2, 3}).Compile().status(), {"net.py:41"}));
}

}  // namespace
}  // namespace sluice::test
