#include "actor/trace.h"

#include <set>

#include "absl/strings/str_format.h"
#include "core/status.h"

namespace sluice {
namespace {

constexpr size_t kMaxSpans = 10'000;

// The steady clock is one for all of a host's processes, so their traces line up.
double Now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

struct Trace::Span {
  // An event on a stream, or else a time on the host.
  struct Moment {
    std::unique_ptr<Event> event;
    double seconds = 0;

    absl::Status Mark(Stream* stream) {
      seconds = Now();
      return stream == nullptr ? absl::OkStatus() : stream->Record(*event);
    }
  };

  std::string actor;  // A copy, since the plan may be removed.
  plan::Lane lane = plan::COMPUTE;
  int64_t firing = 0;
  Moment begin;
  Moment end;
};

Trace::Trace(Device& device) : device_(device) {}
Trace::~Trace() = default;

absl::StatusOr<std::unique_ptr<Trace>> Trace::Start(Device& device, Stream& stream) {
  std::unique_ptr<Trace> trace(new Trace(device));
  ASSIGN_OR_RETURN(trace->origin_, device.CreateEvent(true));
  RETURN_IF_ERROR(stream.Record(*trace->origin_));
  RETURN_IF_ERROR(stream.Synchronize());
  trace->origin_seconds_ = Now();
  return trace;
}

absl::StatusOr<Trace::Span*> Trace::Begin(const plan::Actor& actor, int64_t firing, Stream* stream) {
  Span* span = nullptr;
  {
    const std::lock_guard lock(mutex_);
    if (spans_.size() == kMaxSpans) return nullptr;
    span = spans_.emplace_back(std::make_unique<Span>(actor.name(), actor.lane(), firing)).get();
  }
  if (stream != nullptr) {
    ASSIGN_OR_RETURN(span->begin.event, device_.CreateEvent(true));
    ASSIGN_OR_RETURN(span->end.event, device_.CreateEvent(true));
  }
  RETURN_IF_ERROR(span->begin.Mark(stream));
  return span;
}

absl::Status Trace::End(Span* span, Stream* stream) {
  return span == nullptr ? absl::OkStatus() : span->end.Mark(stream);
}

absl::StatusOr<std::string> Trace::Events(int rank) const {
  const auto microseconds = [&](const Span::Moment& moment) -> absl::StatusOr<double> {
    if (moment.event == nullptr) return 1e6 * moment.seconds;
    ASSIGN_OR_RETURN(const double elapsed, moment.event->SecondsSince(*origin_));
    return 1e6 * (origin_seconds_ + elapsed);
  };
  std::string text =
      absl::StrFormat(R"({"name":"process_name","ph":"M","pid":%d,"args":{"name":"rank %d"}})", rank, rank);
  std::set<plan::Lane> named;
  for (const std::unique_ptr<Span>& span : spans_) {
    const plan::Lane lane = span->lane;
    if (named.insert(lane).second) {
      absl::StrAppendFormat(&text,
                            ",\n"
                            R"({"name":"thread_name","ph":"M","pid":%d,"tid":%d,"args":{"name":"%s"}})",
                            rank, lane, NameOf(lane));
    }
    ASSIGN_OR_RETURN(const double begin, microseconds(span->begin));
    ASSIGN_OR_RETURN(const double end, microseconds(span->end));
    absl::StrAppendFormat(
        &text,
        ",\n"
        R"({"name":"%s","cat":"%s","ph":"X","pid":%d,"tid":%d,"ts":%.1f,"dur":%.1f,"args":{"firing":%d}})",
        span->actor, NameOf(lane), rank, lane, begin, end - begin, span->firing);
  }
  return text;
}

}  // namespace sluice
