// The `tokens` source in front of an imported model.
#include "test/job/files/scratch.h"
#include "test/job/onnx/model_file.h"
#include "tools/cli/commands/commands.h"

namespace sluice::test {
namespace {

using OnnxTokens = ScratchTest;

// One step, at a rate of 1, of a table of logits for what follows each of two tokens.
absl::StatusOr<Tensors> TrainBigrams(int64_t length, const std::string& keys, const std::string& ids) {
  ModelFile file = ModelFile().Input("ids", {-1, length}, DType::kI32);
  Must(file.Store("table", Tensor(DType::kF32, {2, 2})).Node("Gather", {"table", "ids"}).Load());
  WriteBytes("ids.txt", ids);
  WriteBytes("job.yaml", "model: {onnx: {path: model/m.onnx}}\ndata: {train: {tokens: {path: ids.txt" + keys +
                             "}}, batch: 1}\noptimizer: {sgd: {lr: 1}}\nsteps: 1\ndevice: cpu\nthreads: 1\n");
  absl::Status status = RunJob({"job.yaml"}, {.folder = "out", .overwrite = true}, {});
  if (!status.ok()) return status;
  return LoadSafetensors("out/model.safetensors");
}

TEST_F(OnnxTokens, TakeTheirLengthAndVocabularyFromTheModel) {
  const Tensors expected{{"table", Tensor::Of<float>({2, 2}, {-0.25, 0.25, 0.25, -0.25})}};
  EXPECT_TRUE(Near(Must(TrainBigrams(2, "", {0, 1, 0})), expected, 1e-6));
  EXPECT_TRUE(Near(Must(TrainBigrams(-1, ", length: 2", {0, 1, 0})), expected, 1e-6));
  EXPECT_TRUE(Refused(TrainBigrams(-1, "", {0, 1, 0}).status(), {"data.train.tokens", "\"length\""}));
  EXPECT_TRUE(Refused(TrainBigrams(2, "", {0, 1, 2}).status(), {"token 2 ", "0 to 1"}));
}

}  // namespace
}  // namespace sluice::test
