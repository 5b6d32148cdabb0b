// How long a save of ResNet-50 and its momentum holds training up, beside one that is waited for.
#include <cstdio>
#include <filesystem>
#include <string>
#include <vector>

#include "core/base/status.h"
#include "job/sluice.h"
#include "job/train/report.h"
#include "job/train/timing.h"

namespace sluice {
namespace {

constexpr int kRounds = 5;
constexpr int kSteps = 6;  // After each save: enough to outlast its writing.
constexpr int64_t kBatch = 4;

// Adds the milliseconds that `work` takes to `times`.
absl::Status Time(std::vector<double>& times, const std::function<absl::Status()>& work) {
  Stopwatch clock;
  RETURN_IF_ERROR(work());
  times.push_back(clock.LapMilliseconds());
  return absl::OkStatus();
}

absl::Status Measure(const std::string& folder) {
  JobBuilder job([](const Scope& scope, const Inputs& in) -> Outputs {
    return {{"loss", CrossEntropy(models::ResNet(scope, in["x"]), in["y"])}};
  });
  job.SyntheticInput("x", {kBatch, 3, 224, 224}, DType::kF32, Initializer::Normal(0, 1))
      .SyntheticInput("y", {kBatch}, DType::kI64, Initializer::Uniform(0, 1000))
      .Minimize("loss", Sgd{.momentum = 0.9});
  ASSIGN_OR_RETURN(Program program, job.Compile());
  const auto save = [&] { return program.Save(folder); };
  const auto save_and_wait = [&] {
    RETURN_IF_ERROR(save());
    return program.Wait();
  };
  const auto train = [&]() -> absl::Status {
    for (int step = 0; step < kSteps; ++step) RETURN_IF_ERROR(program.Step({}).status());
    return program.Wait();
  };

  std::vector<double> first, alone, blocking, held, beside;
  RETURN_IF_ERROR(train());
  RETURN_IF_ERROR(Time(first, save));
  RETURN_IF_ERROR(train());
  for (int round = 0; round < kRounds; ++round) {
    RETURN_IF_ERROR(Time(blocking, save_and_wait));
    RETURN_IF_ERROR(Time(alone, train));
    RETURN_IF_ERROR(Time(held, save));
    RETURN_IF_ERROR(Time(beside, train));
  }
  std::printf("%s; medians of %d\n", program.device().c_str(), kRounds);
  std::printf("a blocking save:         %6.0f ms\n", Median(blocking));
  std::printf("Save holds training for: %6.0f ms, %.2f of that (the first, which allocates: %.0f ms)\n",
              Median(held), Median(held) / Median(blocking), first[0]);
  std::printf("the next %d steps take:   %6.0f ms, and %.0f ms with no writer beside them\n", kSteps,
              Median(beside), Median(alone));
  return absl::OkStatus();
}

}  // namespace
}  // namespace sluice

int main(int argc, char** argv) {
  std::error_code error;
  if (argc != 2 || !std::filesystem::create_directory(argv[1], error)) {
    std::fprintf(stderr, "usage: time_save NEW_FOLDER, on the disk to measure; it is removed afterwards\n");
    return 2;
  }
  const absl::Status status = sluice::Measure(argv[1]);
  std::filesystem::remove_all(argv[1], error);
  if (!status.ok()) std::fprintf(stderr, "time_save: %s\n", std::string(status.message()).c_str());
  return status.ok() ? 0 : 1;
}
