// Turns the errors of libjpeg and libpng, whose handlers may not return, into a status.
#pragma once

#include <csetjmp>
#include <cstdio>

#include "core/base/status.h"

namespace sluice::image {

class ErrorTrap {
 public:
  // Escape skips destructors, so `calls` must make nothing that has one.
  template <typename Calls>
  absl::Status Run(const Calls& calls) {
    if (setjmp(place_) != 0) return Invalid("the file is damaged: ", message_);
    calls();
    return absl::OkStatus();
  }

  // Ends the Run that is under way.
  [[noreturn]] void Escape(const char* message) {
    std::snprintf(message_, sizeof(message_), "%s", message);
    std::longjmp(place_, 1);
  }

 private:
  std::jmp_buf place_;
  char message_[256];
};

}  // namespace sluice::image
