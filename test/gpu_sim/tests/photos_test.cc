#include <filesystem>

#include "job/nn/figures.h"
#include "job/setup/job_setup.h"
#include "test/gpu_sim/tests/expectations.h"
#include "test/job/api/support.h"
#include "test/job/files/scratch.h"
#include "test/job/photos/pictures.h"

namespace sluice::gpu_sim {
namespace {

using test::Must;
using SimulatedPhotos = ScratchTest;

TEST_F(SimulatedPhotos, BytesNormalisedOnTheDeviceTrainAsFloatsDo) {
  test::WritePhotos("photos", {"a", "b", "c"}, 4);
  WriteBytes("photos/b/1.bmp", "");
  WriteBytes("job.yaml", R"(
model: {mlp: {widths: [192, 3]}}
data:
  train: {image_folder: {path: photos}}
  eval: {image_folder: {path: photos}}
  batch: 12
  augment: swin
  image: {size: 8, skip_unreadable: true}
optimizer: {sgd: {lr: 0.1}}
label_smoothing: 0.1
steps: 2
)");
  const Simulation simulation;
  int64_t erased = 0;
  const auto train = [&](const std::string& device, DType pixels) {
    const JobSetup setup = Must(JobSetup::Load({here() + "/job.yaml", {"device=" + device}}, {}));
    Program program = Must(setup.Compile(setup.Builder(/*whole_run=*/true), {}));
    for (int64_t step = 0; step < setup.steps(); ++step) {
      const Tensors rows = setup.train().NewRows(12);
      Must(setup.train().Read(step, 0, rows));
      EXPECT_EQ(rows.at(kInput).dtype(), pixels);
      if (rows.contains("erased_right"))
        erased +=
            std::ranges::count_if(rows.at("erased_right").values<float>(), [](float x) { return x > 0; });
    }
    // Only now, since a data set has one reader at a time.
    for (int64_t step = 0; step < setup.steps(); ++step) Must(program.Submit(setup.train().Request(step)));
    Tensors results = Must(program.Weights());
    StepRequest evaluation = setup.eval()->Request(0);
    evaluation.consume = [&](const Tensors& outputs) {
      results[kLoss] = Tensor::Of<double>({}, {outputs.at(kLoss).At(0)});
      return absl::OkStatus();
    };
    Must(program.Submit(evaluation));
    Must(program.Wait());
    return results;
  };
  EXPECT_TRUE(test::Near(train("cuda", DType::kU8), train("cpu", DType::kF32), 1e-5));
  EXPECT_GT(erased, 0);
  ExpectNoFaults(simulation);
}

}  // namespace
}  // namespace sluice::gpu_sim
