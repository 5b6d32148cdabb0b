// Where a run's time went.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "job/train/data_wait.h"
#include "job/train/report.h"

namespace sluice {

// Each call charges the time since the one before, so the parts add up to the time since it was made. Steps
// overlap, and are charged as they end. One thread uses it at a time.
class TimeAccount {
 public:
  enum Part : uint8_t { kSetUp, kSteps, kData, kEvaluation, kSaving, kParts };

  void Charge(Part part) { milliseconds_[part] += clock_.LapMilliseconds(); }
  void ChargeStep(int64_t samples, const DataWait& wait);

  // A few lines, without the last newline. Parts that never happened are left out.
  std::string Table() const;

 private:
  Stopwatch clock_;
  std::array<double, kParts> milliseconds_{};
  int64_t steps_ = 0;
  int64_t samples_ = 0;
};

}  // namespace sluice
