#include "job/train/timing.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <numeric>

#include "core/base/status.h"
#include "job/train/report.h"

namespace sluice {

// getrusage would also count the program that this process was before its exec.
double PeakResidentMegabytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") {
  }
  double kilobytes = 0;
  return status >> kilobytes ? std::round(kilobytes / 1024) : NAN;
}

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return std::midpoint(values[(values.size() - 1) / 2], values[values.size() / 2]);
}

double WarmMedian(const std::vector<double>& laps) {
  return Median({laps.begin() + kWarmUpSteps, laps.end()});
}

absl::Status NothingToTime() { return Invalid("must be at least 1 for there to be anything to time"); }

absl::Status NotWorthTiming(std::string_view symptom) {
  return absl::OutOfRangeError(absl::StrCat(symptom, ", so the times would not be those of a working job"));
}

void PrintTiming(const Timing& timing, double samples_per_step) {
  Print(JsonLine()
            .Add("step_ms", static_cast<float>(timing.step_ms))
            .Add("samples_per_s", static_cast<float>(samples_per_step / timing.step_ms * 1000))
            .Add("compile_ms", timing.compile_ms)
            .Add("peak_rss_mb", PeakResidentMegabytes())
            .Finish());
}

}  // namespace sluice
