#include "test/job/checkpoint/runs.h"

#include "absl/strings/str_cat.h"

namespace sluice::test {

Example MlpExample(int64_t width, double dropout, const Optimizer& optimizer, const Schedule& schedule) {
  JobBuilder job = CpuJob([=](const Scope& scope, const Inputs& in) -> Outputs {
    const Value hidden = nn::Dropout(scope, Tanh(nn::Linear(scope / "fc1", in["x"], width)), dropout);
    return {{"loss", CrossEntropy(nn::Linear(scope / "fc2", hidden, 10), in["y"])}};
  });
  job.Input("x", {6, 3}).Input("y", {6}, DType::kI64).Timeout(60);
  return {job.Minimize("loss", optimizer, schedule), {{"x", Noise("x", {6, 3})}, {"y", Labels("y", 6)}}};
}

Tensors Steps(Program& program, const Example& example, int from, int to) {
  Tensors losses;
  for (int step = from + 1; step <= to; ++step) {
    Tensors inputs = example.inputs;
    const Tensor labels = Labels(absl::StrCat(step), inputs["y"].size());
    const std::span<const int64_t> values = labels.values<int64_t>();
    inputs["y"] = Tensor::Of<int64_t>(inputs["y"].shape(), {values.begin(), values.end()});
    losses[absl::StrCat("loss ", step)] = Must(Must(program.Step(inputs)).Get("loss"));
  }
  return losses;
}

Program Compiled(const Example& example, const Cluster& cluster, const Parallel& parallel) {
  return Must(JobBuilder(example.job).Parallelize(parallel).Compile(cluster));
}

Checkpoint Restored(Program& program) { return Must(program.Restore("saved")).value(); }

}  // namespace sluice::test
