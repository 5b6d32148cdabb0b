// Label smoothing, against PyTorch's results from make_expected.py.
#include "test/job/api/support.h"

namespace sluice::test {
namespace {

// The logits are moved by a weight, so one step leaves that as the negated gradient.
JobBuilder SmoothedJob(const Tensors& data, double smoothing) {
  const Shape shape = data.at("logits").shape();
  const Model model = [=](const Scope& scope, const Inputs& in) -> Outputs {
    const Value logits = Split(in["logits"] - scope.Parameter("gradient", shape, {}), 1);
    return {{"loss", CrossEntropy(logits, in["targets"], {.label_smoothing = smoothing})}};
  };
  return CpuJob(model)
      .Input("logits", shape)
      .Input("targets", {shape[0]}, DType::kI64)
      .Minimize("loss", Sgd{.lr = 1});
}

TEST(LabelSmoothing, IsPyTorchsOnAnyLayout) {
  const Tensors data = Must(LoadSafetensors("test/job/photos/expected.safetensors"));
  for (const std::string smoothing : {"0.1", "1"}) {
    for (const auto& [ranks, tensor] : {std::pair(1, 1), std::pair(2, 1), std::pair(2, 2)}) {
      OnRanks(ranks, [&](const Cluster& cluster) {
        Program program =
            Must(SmoothedJob(data, std::stod(smoothing)).Parallelize({.tensor = tensor}).Compile(cluster));
        const Results results =
            Must(program.Step({{"logits", data.at("logits")}, {"targets", data.at("targets")}}));
        EXPECT_NEAR(Must(results.Number("loss")), data.at("loss " + smoothing).At(0), 2e-6);
        EXPECT_TRUE(Near(Must(program.Weights()), {{"gradient", data.at("gradient " + smoothing)}}, 1e-6));
      });
    }
  }
}

TEST(LabelSmoothing, KeepsTheFusedKernelsAndRefusesABadShare) {
  const Tensors data = Must(LoadSafetensors("test/job/photos/expected.safetensors"));
  const std::string listing = Must(SmoothedJob(data, 0.1).Plan()).listing;
  const size_t forward = listing.find("class_sums");
  EXPECT_LT(forward, listing.rfind("class_sums_grad"));
  EXPECT_EQ(listing.find("class_sums", forward + 1), listing.rfind("class_sums_grad")) << listing;
  EXPECT_TRUE(Refused(SmoothedJob(data, 1.5).Plan().status(), {"label_smoothing is 1.5"}));
}

}  // namespace
}  // namespace sluice::test
