#include "job/train/time_account.h"

#include <numeric>
#include <string_view>

#include "absl/strings/str_format.h"

namespace sluice {

void TimeAccount::ChargeStep(int64_t samples, const DataWait& wait) {
  const double lap = clock_.LapMilliseconds();
  const double waiting = wait.WithinLast(lap);
  milliseconds_[kData] += waiting;
  milliseconds_[kSteps] += lap - waiting;
  ++steps_;
  samples_ += samples;
}

std::string TimeAccount::Table() const {
  static constexpr std::array<std::string_view, kParts> kNames = {"set-up and compiling", "steps",
                                                                  "waiting for data", "evaluation", "saving"};
  constexpr double kShortRunMilliseconds = 10'000;
  const double total = std::accumulate(milliseconds_.begin(), milliseconds_.end(), 0.0);
  const auto format = [&](double milliseconds) {
    return total < kShortRunMilliseconds ? absl::StrFormat("%.3f s", milliseconds / 1000)
                                         : FormatSeconds(milliseconds / 1000);
  };
  std::string text = absl::StrFormat("%-24s%7s", "time in all", format(total));
  for (size_t part = 0; part < kParts; ++part) {
    const double spent = milliseconds_[part];
    if (part == kSteps || part == kData ? steps_ == 0 : spent == 0) continue;
    absl::StrAppendFormat(&text, "\n  %-22s%7s %5.1f%%", kNames[part], format(spent), 100 * spent / total);
    if (part != kSteps) continue;
    absl::StrAppendFormat(&text, "  %.2f ms each, %.1f samples/s", spent / static_cast<double>(steps_),
                          1000 * static_cast<double>(samples_) / spent);
  }
  return text;
}

}  // namespace sluice
