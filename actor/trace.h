// When each actor ran, as the device saw it.
#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <string>

#include "absl/status/statusor.h"
#include "core/device.h"
#include "core/plan.h"

namespace sluice {

class Trace {
 public:
  struct Span;

  // Ties the device's clock to the host's through `stream`, which must be idle.
  static absl::StatusOr<std::unique_ptr<Trace>> Start(Device& device, Stream& stream);
  ~Trace();

  // From the lanes' threads; `stream` is null on the host's. Begin gives null once the trace is full, which
  // bounds a long run's memory, and End accepts that.
  absl::StatusOr<Span*> Begin(const plan::Actor& actor, int64_t firing, Stream* stream);
  static absl::Status End(Span* span, Stream* stream);

  // Events in Chrome's format, with commas between them. For when no step runs.
  absl::StatusOr<std::string> Events(int rank) const;

 private:
  explicit Trace(Device& device);

  Device& device_;
  std::unique_ptr<Event> origin_;
  double origin_seconds_ = 0;
  std::mutex mutex_;
  std::deque<std::unique_ptr<Span>> spans_;
};

}  // namespace sluice
