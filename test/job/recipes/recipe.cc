#include "test/job/recipes/recipe.h"

#include <filesystem>

#include "absl/strings/str_split.h"
#include "tools/cli/commands/commands.h"

namespace sluice::test {

Tensors Below(const Tensors& tensors, const std::string& prefix) {
  Tensors below;
  for (const auto& [name, tensor] : tensors) {
    if (name.starts_with(prefix)) below[name.substr(prefix.size())] = tensor;
  }
  return below;
}

Rows RowsWith(const std::string& out, const std::string& figure) {
  Rows rows;
  for (const std::string& line :
       std::vector<std::string>(absl::StrSplit(ReadBytes(out + "/metrics.jsonl"), '\n', absl::SkipEmpty()))) {
    if (nlohmann::json row = nlohmann::json::parse(line); row.contains(figure))
      rows.push_back(std::move(row));
  }
  return rows;
}

void Recipe::SetUp() {
  ScratchTest::SetUp();
  std::filesystem::create_directory_symlink(start() + "/test/job/recipes/files", "files");
  const std::string common = "steps: 4\ndevice: cpu\nthreads: 1\n";
  WriteBytes("unet.yaml", common + R"(
model: {onnx: {path: files/unet.onnx}}
data:
  train: &all {tensors: {path: files/unet.data.safetensors}}
  eval: *all
  batch: 8
loss:
  - {kind: cross_entropy, output: logits, target: label, ignore: 255, class_weights: [1, 3, 0.5]}
  - {kind: dice, ignore: 255, weight: 2}
optimizer:
  lamb: {lr: 0.02, max_grad_norm: 0.1}
  groups:
    - {match: ["*.bias"], weight_decay: 0}
    - {match: ["head.*"], lr_scale: 3}
  ema: 0.5
)");
  WriteBytes("flow.yaml", common + R"(
model: {onnx: {path: files/flow.onnx}, trainable: ["blocks.*"]}
data: {train: {tensors: {path: files/flow.data.safetensors}}, batch: 8}
loss:
  - {kind: huber, output: flow, delta: 0.5}
  - {kind: l1, output: warped, target: first}
  - {kind: model, output: roughness, weight: 0.1}
optimizer:
  adam: {lr: 0.01, weight_decay: 0.1}
  schedule: {linear: {warmup_steps: 1, total_steps: 4}}
)");
  WriteBytes("gpt2.yaml", common + R"(
model:
  gpt2: {vocab: 12, context: 6, width: 8, layers: 2, heads: 2}
  weights: files/gpt2.first.safetensors
data:
  train: &all {tensors: {path: files/gpt2.data.safetensors}}
  eval: *all
  batch: 8
optimizer:
  adamw: {lr: 3e-3, eps: 1e-4}
  groups: [{match: ["h.*.c_*.weight"], muon: {lr: 0.02}}]
)");
}

absl::Status Recipe::Run(const std::string& name, const Keys& keys, int ranks, bool resume) {
  std::vector<absl::Status> statuses(ranks);
  testing::internal::CaptureStdout();
  OnRanks(ranks, [&](const Cluster& cluster) {
    statuses[cluster.rank()] =
        RunJob({name + ".yaml", keys}, {.folder = "out", .overwrite = !resume, .resume = resume}, cluster);
  });
  printed_ = testing::internal::GetCapturedStdout();
  return statuses[0];
}

void Recipe::ExpectPyTorchsResults(const std::string& name) {
  const Tensors expected = Must(LoadSafetensors("files/" + name + ".safetensors"));
  for (const std::string figure : {"loss", "grad_norm"}) {
    std::vector<float> values;
    for (const nlohmann::json& row : RowsWith("out", figure)) values.push_back(row[figure]);
    EXPECT_TRUE(
        Near({{figure, Tensor::Of({std::ssize(values)}, values)}}, {{figure, expected.at(figure)}}, 2e-5));
  }
  for (const std::string file : {"model", "model_ema"}) {
    const Tensors weights = Below(expected, file + "/");
    ASSERT_EQ(std::filesystem::exists("out/" + file + ".safetensors"), !weights.empty());
    if (!weights.empty()) {
      EXPECT_TRUE(Near(Must(LoadSafetensors("out/" + file + ".safetensors")), weights, 5e-5)) << file;
    }
  }
  for (const auto& [figure, value] : Below(expected, "figures/"))
    EXPECT_NEAR(RowsWith("out", "eval_loss").back().at(figure), value.At(0), 2e-5 * value.At(0)) << figure;
}

}  // namespace sluice::test
