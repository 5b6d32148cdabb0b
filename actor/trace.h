// When each actor ran, as the device saw it, and whose slots it read.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "core/backend/device.h"
#include "core/plan/plan.h"

namespace sluice {

class Trace {
 public:
  struct Span;

  // Ties the device's clock to the host's through `stream`, which must be idle.
  static absl::StatusOr<std::unique_ptr<Trace>> Start(Device& device, Stream& stream);
  ~Trace();

  // From the lanes' threads; `stream` is null on the host's. Begin gives null for an actor that only waits,
  // and once the trace is full, which bounds a long run's memory. End accepts that.
  absl::StatusOr<Span*> Begin(const plan::Cycle& cycle, int actor, int64_t firing, Stream* stream);
  static absl::Status End(Span* span, Stream* stream);

  // In nanoseconds of the wall clock, which is the only one that hosts share.
  int64_t started_at() const { return started_at_; }
  // Events in Chrome's format, with commas between them, and times that count from `zero` on that clock. For
  // when no step runs.
  absl::StatusOr<std::string> Events(int rank, int64_t zero) const;

 private:
  explicit Trace(Device& device);
  // Needs `mutex_`.
  void FindSources(const plan::Cycle& cycle, int actor, int64_t firing, std::vector<size_t>& sources) const;

  Device& device_;
  // One moment on three clocks.
  std::unique_ptr<Event> origin_;
  double origin_seconds_ = 0;
  int64_t started_at_ = 0;

  std::mutex mutex_;
  std::deque<std::unique_ptr<Span>> spans_;                             // Each after its sources.
  std::map<std::pair<const plan::Actor*, int64_t>, size_t> by_firing_;  // Into those.
};

}  // namespace sluice
