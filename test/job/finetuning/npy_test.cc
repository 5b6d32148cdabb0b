// The source `npy`, on files that NumPy wrote in make_expected.py.
#include <random>

#include "test/job/finetuning/fixture.h"

namespace sluice::test {
namespace {

constexpr char kNpyModel[] = "model={mlp: {widths: [6, 3]}}";
constexpr char kNpyData[] = "data={train: {npy: {input: x.npy, target: y.npy}}, batch: 2}";

class Npy : public FineTuning {
 protected:
  void SetUp() override {
    FineTuning::SetUp();
    WriteBytes("x.npy", Recorded("input"));
    WriteBytes("y.npy", Recorded("target"));
  }

  std::string Recorded(const std::string& name) const {
    return ReadBytes(start() + "/test/job/finetuning/folders/npy/" + name + ".npy");
  }
};

TEST_F(Npy, TrainsAsTheSameTensorsDo) {
  std::vector<double> values(24);
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<double>(i) / 8;
  Must(SaveSafetensors("same.st", {{"input", Tensor::Of({4, 2, 3}, values)},
                                   {"target", Tensor::Of<int32_t>({4}, {2, 0, 1, 1})}}));
  Must(Train({kNpyModel, "data={train: {tensors: {path: same.st}}, batch: 2}", "steps=5"}));
  const Tensors expected = Saved();
  Must(Train({kNpyModel, kNpyData, "steps=5"}));
  EXPECT_TRUE(Near(Saved(), expected, 0));
  WriteBytes("columns/input.npy", Recorded("input"));
  WriteBytes("columns/label.npy", Recorded("target"));
  Must(Train({kNpyModel, "data={train: {npy: {path: columns}}, batch: 2}", "steps=5"}));
  EXPECT_TRUE(Near(Saved(), expected, 0));
}

TEST_F(Npy, SaysWhatIsWrong) {
  const std::string whole = Recorded("input");
  const std::pair<std::string, const char*> cases[] = {
      {Recorded("fortran"), "ascontiguousarray"},
      {Recorded("int16"), "\"<i2\""},
      {whole.substr(0, whole.size() - 1), "191 bytes of data, but f64[4,2,3] takes 192"},
      {whole.substr(0, 20), "ends within its header"},
      {"PK", "numpy.save"}};
  for (const auto& [bytes, cause] : cases) {
    WriteBytes("x.npy", bytes);
    EXPECT_TRUE(Refused(Train({kNpyModel, kNpyData}), {"data.train.npy.input", "x.npy", cause}));
  }
}

TEST_F(Npy, ADamagedHeaderIsRefusedOrHarmless) {
  for (int seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    std::string bytes = Recorded("input");
    constexpr std::string_view kLetters = "'(),:-9 \xff";
    bytes[8 + random() % 64] = kLetters[random() % kLetters.size()];
    WriteBytes("x.npy", bytes);
    testing::internal::CaptureStdout();
    const absl::Status status = PlanJob({"job.yaml", {kNpyModel, kNpyData}}, 1, PlanForm::kJson);
    testing::internal::GetCapturedStdout();
    EXPECT_TRUE(status.ok() || absl::IsInvalidArgument(status)) << status;
  }
}

}  // namespace
}  // namespace sluice::test
