// Sluice's side of layers.py: times a training step of one layer or one optimizer, through the C++ API.
//
// A layer's input is a parameter, so its gradient is computed too. An optimizer has weights of the given
// shape, and gradients that cost one pass.
#include <cstdio>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "core/base/status.h"
#include "job/sluice.h"
#include "job/train/report.h"
#include "job/train/timing.h"

namespace sluice {
namespace {

using Layer = Value (*)(const Scope& scope, Value x);

Value ClassesOf(Value x) { return ArgMax(Detach(x), 1); }

const std::map<std::string, Layer> kLayers{
    {"silu", [](const Scope&, Value x) { return Silu(x); }},
    {"group_norm", [](const Scope& scope, Value x) { return nn::GroupNorm(scope, x, 8); }},
    {"avg_pool", [](const Scope&, Value x) { return nn::AvgPool2d(x, 2); }},
    {"bilinear", [](const Scope&, Value x) { return nn::ResizeBilinear(x, 2 * x.dim(2), 2 * x.dim(3)); }},
    {"drop_path", [](const Scope& scope, Value x) { return nn::DropPath(scope, x, 0.1); }},
    {"uniform", [](const Scope& scope, Value x) { return x + RandomUniform(scope, x.shape()); }},
    {"normal", [](const Scope& scope, Value x) { return x + RandomNormal(scope, x.shape()); }},
    {"lstm", [](const Scope& scope, Value x) { return nn::Lstm(scope, x, x.dim(2)).output; }},
    {"gru", [](const Scope& scope, Value x) { return nn::Gru(scope, x, x.dim(2)).output; }},
    {"embedding",
     [](const Scope& scope, Value x) { return Gather(x, RandomIntegers(scope, {1024}, x.dim(0)), 0); }},
    {"l1", [](const Scope&, Value x) { return MeanAbsoluteError(x, Detach(x) * 0.5); }},
    {"huber", [](const Scope&, Value x) { return Huber(x, Detach(x) * 0.5); }},
    {"bce", [](const Scope&, Value x) { return BinaryCrossEntropy(x, Detach(x) * 0.5); }},
    {"soft_cross_entropy", [](const Scope&, Value x) { return CrossEntropy(x, Detach(x) * 0.5); }},
    {"weighted_cross_entropy",
     [](const Scope&, Value x) {
       return CrossEntropy(x, ClassesOf(x),
                           {.class_weights = std::vector<double>(x.dim(1), 2), .class_axis = 1});
     }},
    {"dice", [](const Scope&, Value x) { return Dice(x, ClassesOf(x), {.class_axis = 1}); }}};

const std::map<std::string, Optimizer> kOptimizers{
    {"adam", Adam()}, {"rmsprop", RmsProp()}, {"lamb", Lamb()}, {"muon", Muon()}};

absl::Status Main(const std::vector<std::string>& words) {
  int threads = 0;
  double milliseconds = 0;
  Shape shape(std::max<size_t>(words.size(), 5) - 4);
  bool sound = words.size() > 4 && (kLayers.contains(words[0]) || kOptimizers.contains(words[0])) &&
               absl::SimpleAtoi(words[2], &threads) && absl::SimpleAtod(words[3], &milliseconds);
  for (size_t i = 0; sound && i < shape.size(); ++i) sound = absl::SimpleAtoi(words[4 + i], &shape[i]);
  if (!sound) return Invalid("usage: time_layer NAME cpu|cuda THREADS MILLISECONDS SIZE...");
  const auto model = [&](const Scope& scope, const Inputs& /*in*/) -> Outputs {
    const Value x = scope.Parameter("x", shape, Initializer::Uniform(0, 1));
    const Value y = kLayers.contains(words[0]) ? kLayers.at(words[0])(scope, x) : x;
    return {{"loss", Mean(y * y)}};
  };
  const Optimizer optimizer = kOptimizers.contains(words[0]) ? kOptimizers.at(words[0]) : Sgd();
  ASSIGN_OR_RETURN(Program program, JobBuilder(model)
                                        .Minimize("loss", optimizer)
                                        .Device(words[1] == "cpu" ? DeviceKind::kCpu : DeviceKind::kCuda)
                                        .Threads(threads)
                                        .Compile());
  constexpr size_t kFewestSteps = 5;
  std::vector<double> laps;
  while (milliseconds > 0 || laps.size() < kWarmUpSteps + kFewestSteps) {
    const Stopwatch clock;
    ASSIGN_OR_RETURN(const Results results, program.Step({}));
    RETURN_IF_ERROR(results.Get("loss").status());
    milliseconds -= laps.emplace_back(1e3 * clock.seconds());
  }
  Print(JsonLine().Add("step_ms", WarmMedian(laps)).Finish());
  return absl::OkStatus();
}

}  // namespace
}  // namespace sluice

int main(int argc, char** argv) {
  const absl::Status status = sluice::Main({argv + 1, argv + argc});
  if (status.ok()) return 0;
  std::fprintf(stderr, "time_layer: %s\n", std::string(status.message()).c_str());
  return absl::IsInvalidArgument(status) ? 2 : 1;
}
