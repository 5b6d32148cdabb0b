// `model.gpt2`, `model.vit` and `tokens` in job files.
#include "test/job/api/support.h"
#include "test/job/files/scratch.h"
#include "tools/cli/commands/commands.h"

namespace sluice::test {
namespace {

using Overrides = std::vector<std::string>;

constexpr char kVitJob[] =
    "model={vit: {layers: 1, heads: 2, width: 8, patch: 2, image_size: 4, classes: 3}}";
constexpr char kTensors[] = "data.train={tensors: {path: ids.st}}";

// Its context equals its vocabulary, so the shapes alone do not tell where the classes are.
class TransformerJob : public ScratchTest {
 protected:
  void SetUp() override {
    ScratchTest::SetUp();
    WriteBytes("job.yaml", R"(
model: {gpt2: {layers: 1, heads: 2, width: 16, context: 4, vocab: 4}}
data: {train: {tokens: {path: ids.txt}}, batch: 2}
optimizer: {adamw: {lr: 0.005}}
steps: 1
device: cpu
threads: 1
)");
    WriteBytes("ids.txt", std::string({1, 2, 3, 1, 2, 3, 1, 2, 3, 1, 2, 3, 1}));
  }

  static absl::StatusOr<Tensors> Train(const Overrides& overrides = {}) {
    absl::Status status = RunJob({"job.yaml", overrides}, {.folder = "out", .overwrite = true}, {});
    if (!status.ok()) return status;
    return LoadSafetensors("out/model.safetensors");
  }

  static absl::StatusOr<Tensors> Infer(const Tensor& input, const Overrides& overrides = {}) {
    Must(SaveSafetensors("in.st", {{"input", input}}));
    absl::Status status = InferJob({"job.yaml", overrides}, "in.st", "out.st");
    if (!status.ok()) return status;
    return LoadSafetensors("out.st");
  }

  static void WriteIds(const std::vector<int32_t>& input, const std::vector<int32_t>& target) {
    Must(SaveSafetensors("ids.st",
                         {{"input", Tensor::Of({2, 4}, input)}, {"target", Tensor::Of({2, 4}, target)}}));
  }
};

TEST_F(TransformerJob, Gpt2LearnsWhatFollowsEachToken) {
  Must(Train({"steps=100"}));
  const Tensor logits =
      Must(Infer(Tensor::Of<int32_t>({1, 3}, {2, 3, 1}), {"model.weights=out/model.safetensors"}))
          .at("output");
  ASSERT_EQ(logits.shape(), (Shape{1, 3, 4}));
  std::vector<int64_t> next;
  for (int position = 0; position < 3; ++position) {
    const std::span<const float> row = logits.values<float>().subspan(4 * position, 4);
    next.push_back(std::ranges::max_element(row) - row.begin());
  }
  EXPECT_EQ(next, (std::vector<int64_t>{3, 1, 2}));
}

TEST_F(TransformerJob, TensorsOfIdsTrainAsTheSameTokensDo) {
  WriteIds({1, 2, 3, 1, 2, 3, 1, 2}, {2, 3, 1, 2, 3, 1, 2, 3});
  EXPECT_TRUE(Near(Must(Train({kTensors, "data.shuffle=false"})), Must(Train({"data.shuffle=false"})), 0));
}

TEST_F(TransformerJob, Gpt2SavesUnderTheNamesThatItsWeightsCameWith) {
  Tensors whole = Must(Train());
  EXPECT_EQ(ValuesOf(whole.at("lm_head.weight")), ValuesOf(whole.at("transformer.wte.weight")));
  Tensors bare;
  for (const auto& [name, tensor] : whole) {
    if (name != "lm_head.weight") bare[name.substr(name.find('.') + 1)] = tensor;
  }
  for (const Tensors* weights : {&whole, &bare}) {
    Must(SaveSafetensors("start.st", *weights));
    EXPECT_TRUE(Near(Must(Train({"model.weights=start.st", "steps=0"})), *weights, 0));
  }
  const Tensors tuned = Must(Train({"model.weights=start.st", "model.freeze=[wpe.weight, transformer.h.*]"}));
  for (const auto& [name, tensor] : bare)
    EXPECT_EQ(ValuesOf(tuned.at(name)) == ValuesOf(tensor), name[0] == 'h' || name == "wpe.weight") << name;
}

TEST_F(TransformerJob, SyntheticDataSuitsEitherModel) {
  for (const std::string model : {"model.gpt2.vocab=7", kVitJob}) {
    const Overrides overrides{model, "data.train={synthetic: {}}"};
    EXPECT_FALSE(Near(Must(Train(overrides)), Must(Train({model, overrides[1], "steps=0"})), 1e-3));
    Must(BenchInference({"job.yaml", overrides}));
  }
  EXPECT_EQ(Must(Infer(Noise("x", {5, 3, 4, 4}), {kVitJob})).at("output").shape(), (Shape{5, 3}));
  EXPECT_TRUE(Refused(Train({"model={resnet: {}}", "data.train={synthetic: {}}"}).status(),
                      {"missing key \"data.train.synthetic.shape\""}));
}

TEST_F(TransformerJob, TextIsTakenAsBytesOnlyByAVocabularyOfBytesOrOnRequest) {
  Must(Train({"model.gpt2.vocab=256"}));
  EXPECT_TRUE(Refused(Train({"model.gpt2.vocab=257"}).status(), {"ids.txt", "257 tokens", "format: bytes"}));
  Must(Train({"model.gpt2.vocab=257", "data.train.tokens.format=bytes"}));
  EXPECT_TRUE(Refused(
      Train({"model.gpt2.vocab=257", "data.train.tokens.format=bytes", "data.eval={tokens: {path: ids.txt}}"})
          .status(),
      {"data.eval", "257 tokens"}));
}

TEST_F(TransformerJob, AResumedRunMaySayThatItsTextIsBytes) {
  Must(Train({"model.gpt2.vocab=256"}));
  EXPECT_EQ(RunJob({"job.yaml", {"model.gpt2.vocab=256", "data.train.tokens.format=bytes"}},
                   {.folder = "out", .resume = true}, {}),
            absl::OkStatus());
}

TEST_F(TransformerJob, RefusesDataThatDoesNotSuitTheModel) {
  EXPECT_TRUE(
      Refused(Train({"model.gpt2.vocab=3"}).status(), {"job.yaml:3:", "ids.txt", "token 2 ", "is 3"}));
  EXPECT_TRUE(Refused(Train({"data.train.tokens.length=5"}).status(), {"job.yaml:2:", "`context` is 4"}));
  EXPECT_TRUE(Refused(Train({"data.train.tokens.format=uint16"}).status(), {"13 bytes"}));
  EXPECT_TRUE(Refused(Train({"class_axis=1"}).status(), {"class_axis", "a language model"}));
  EXPECT_TRUE(Refused(Train({kVitJob}).status(), {"data.train.tokens", "model.vit takes f32"}));
  WriteIds({0, 0, 0, 0, 0, -1, 0, 0}, {0, 0, 0, 0, 0, -100, 0, 0});
  EXPECT_TRUE(Refused(Train({kTensors}).status(), {"ids.st", "sample 1 has the token -1"}));
  EXPECT_TRUE(Refused(Infer(Tensor(DType::kF32, {1, 2})).status(), {"f32[1,2]", "i64"}));
}

}  // namespace
}  // namespace sluice::test
