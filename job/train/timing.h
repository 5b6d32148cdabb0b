// What all forms of `sluice bench` share.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/status.h"

namespace sluice {

inline constexpr int64_t kWarmUpSteps = 3;

struct Timing {
  double step_ms = 0;
  double compile_ms = 0;
};

double Median(std::vector<double> values);
// Of the laps after the warm-up.
double WarmMedian(const std::vector<double>& laps);

// The error for a job of no steps.
absl::Status NothingToTime();
// The error for numbers that are not finite, with which kernels may run at another speed.
absl::Status NotWorthTiming(std::string_view symptom);

// The line of JSON that ends the output.
void PrintTiming(const Timing& timing, double samples_per_step);

// In units of 2^20 bytes.
double PeakResidentMegabytes();

}  // namespace sluice
