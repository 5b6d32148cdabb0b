#include <cmath>

#include "test/job/api/support.h"

namespace sluice::test {
namespace {

// The infinities of the mask and the NaN that Where drops do no harm. The root's do, at a sample below 0.
Outputs MaskedRoot(const Scope& scope, const Inputs& in) {
  const Value mask = scope.Constant(Tensor::Of<float>({2}, {0, -INFINITY}));
  const Value weights = Softmax(nn::Linear(scope / "first", in["x"], 2) + mask, 1);
  const Value dropped = Where(Less(100, in["x"]), Sum(Log(-in["x"]), {1}, true), 0);
  const Value root = Sqrt(in["x"]);
  return {{"loss", Mean(nn::Linear(scope / "second", Softmax(root, 1), 2) * weights + dropped)}};
}
constexpr int kRootLine = __LINE__ - 3;

StepRequest BatchEndingIn(float last_sample) {
  return {.batch = 2, .load = [last_sample](int64_t first_row, const Tensors& rows) {
            const std::span<float> x = rows.at("x").values<float>();
            for (int64_t i = 0; i < std::ssize(x); ++i) x[i] = first_row + i / 2 == 1 ? last_sample : 1;
            return absl::OkStatus();
          }};
}

TEST(FindNotFinite, NamesTheOpThatDoesHarmAndChangesNothing) {
  const JobBuilder job = CpuJob(MaskedRoot).Input("x", {2, 2}).Minimize("loss", AdamW{.lr = 0.1});
  OnRanks(2, [&](const Cluster& cluster) {
    Program program = Must(job.Compile(cluster));
    EXPECT_EQ(Must(program.FindNotFinite(BatchEndingIn(2))), std::nullopt);
    const std::string cause = Must(program.FindNotFinite(BatchEndingIn(-2))).value();
    EXPECT_NE(cause.find("not_finite_test.cc:" + std::to_string(kRootLine)), std::string::npos) << cause;
    EXPECT_TRUE(cause.ends_with("gave NaN on rank 1")) << cause;

    Program undisturbed = Must(job.Compile(cluster));
    for (Program* each : {&program, &undisturbed}) {
      Must(each->Submit(BatchEndingIn(2)));
      Must(each->Wait());
    }
    const Tensors weights = Must(program.Weights());
    EXPECT_TRUE(Near(weights, Must(undisturbed.Weights()), 0));

    weights.at("second.bias").values<float>()[0] = NAN;
    Must(program.SetWeights(weights));
    EXPECT_TRUE(
        Must(program.FindNotFinite(BatchEndingIn(2))).value().starts_with("second.bias, which the op "));
  });
}

// At a sample of 0 the loss is finite, but the gain's gradient is 0 times infinity.
Outputs SteepRoot(const Scope& scope, const Inputs& in) {
  const Value scaled = in["x"] * scope.Parameter("gain", {}, Initializer::Constant(1));
  return {{"loss", Mean(Sqrt(scaled)) / 1024}};
}
constexpr int kSteepLine = __LINE__ - 3;

TEST(FindNotFinite, AGradientThatMakesF16SkipTheUpdateIsHarm) {
  JobBuilder job = CpuJob(SteepRoot).Input("x", {2, 2}).MixedPrecision(Precision::kF16);
  job.Minimize("loss", Sgd{.lr = 0.1});
  for (const int ranks : {1, 2}) {
    OnRanks(ranks, [&](const Cluster& cluster) {
      Program program = Must(job.Compile(cluster));
      EXPECT_EQ(Must(program.FindNotFinite(BatchEndingIn(2))), std::nullopt);
      const std::string cause = Must(program.FindNotFinite(BatchEndingIn(0))).value_or("none");
      EXPECT_NE(cause.find("not_finite_test.cc:" + std::to_string(kSteepLine)), std::string::npos) << cause;
    });
  }
}

}  // namespace
}  // namespace sluice::test
