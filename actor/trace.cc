#include "actor/trace.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "absl/strings/str_format.h"
#include "core/base/status.h"

namespace sluice {
namespace {

constexpr size_t kMaxSpans = 10'000;
// Viewers tie an arrow to the span that encloses its end, after rounding. So in nanoseconds, arrows keep this
// far inside their spans, and spans this far apart.
constexpr int64_t kMargin = 10;

double Now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// A span in nanoseconds.
struct Interval {
  plan::Lane lane = plan::COMPUTE;
  int64_t begin = 0;
  int64_t end = 0;
};

// One rank's part of Chrome's Trace Event Format, in which a rank is a process and a lane a thread.
class ChromeEvents {
 public:
  explicit ChromeEvents(int rank) : rank_(rank), next_arrow_((int64_t{rank} << 32) + 1) {
    absl::StrAppendFormat(&text_,
                          R"({"name":"process_name","ph":"M","pid":%1$d,"args":{"name":"rank %1$d"}},)"
                          "\n"
                          R"({"name":"process_sort_index","ph":"M","pid":%1$d,"args":{"sort_index":%1$d}})",
                          rank);
  }

  void AddTrack(plan::Lane lane) {
    Add("thread_name", lane, absl::StrFormat(R"("ph":"M","args":{"name":"%s"})", NameOf(lane)));
    Add("thread_sort_index", lane, absl::StrFormat(R"("ph":"M","args":{"sort_index":%d})", lane));
  }

  void AddSpan(std::string_view name, const Interval& time, int actor, int64_t firing) {
    Add(name, time.lane,
        absl::StrFormat(R"("cat":"%s","ph":"X","ts":%s,"dur":%s,"args":{"actor":%d,"firing":%d})",
                        NameOf(time.lane), Microseconds(time.begin), Microseconds(time.end - time.begin),
                        actor, firing));
  }

  void AddArrow(const Interval& from, const Interval& to) {
    const int64_t id = next_arrow_++;
    Add("slot", from.lane,
        absl::StrFormat(R"("cat":"slot","ph":"s","id":%d,"ts":%s)", id, Microseconds(from.end - kMargin)));
    Add("slot", to.lane,
        absl::StrFormat(R"("cat":"slot","ph":"f","bp":"e","id":%d,"ts":%s)", id,
                        Microseconds(to.begin + kMargin)));
  }

  std::string Finish() && { return std::move(text_); }

 private:
  static std::string Microseconds(int64_t nanoseconds) {
    return absl::StrFormat("%d.%03d", nanoseconds / 1000, nanoseconds % 1000);
  }

  void Add(std::string_view name, plan::Lane lane, std::string_view fields) {
    // As in an operating system, no two processes have a thread of one number, and none has 0.
    const int thread = rank_ * plan::Lane_ARRAYSIZE + lane + 1;
    absl::StrAppendFormat(&text_, ",\n{\"name\":\"%s\",\"pid\":%d,\"tid\":%d,%s}", name, rank_, thread,
                          fields);
  }

  int rank_;
  int64_t next_arrow_;
  std::string text_;
};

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

  std::string name;  // A copy, since the plan may be removed.
  plan::Lane lane = plan::COMPUTE;
  int actor = 0;
  int64_t firing = 0;
  std::vector<size_t> sources;  // The spans that filled its slots.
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
  trace->started_at_ = std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
  return trace;
}

void Trace::FindSources(const plan::Cycle& cycle, int actor, int64_t firing,
                        std::vector<size_t>& sources) const {
  for (const int producer : cycle.actors(actor).producers()) {
    if (cycle.actors(producer).instructions().empty()) {
      FindSources(cycle, producer, firing, sources);  // It has no span, so arrows pass through it.
    } else {
      sources.push_back(by_firing_.at({&cycle.actors(producer), firing}));
    }
  }
}

absl::StatusOr<Trace::Span*> Trace::Begin(const plan::Cycle& cycle, int actor, int64_t firing,
                                          Stream* stream) {
  const plan::Actor& spec = cycle.actors(actor);
  if (spec.instructions().empty()) return nullptr;
  Span* span = nullptr;
  {
    const std::lock_guard lock(mutex_);
    if (spans_.size() == kMaxSpans) return nullptr;
    by_firing_[{&spec, firing}] = spans_.size();
    span = spans_.emplace_back(std::make_unique<Span>(spec.name(), spec.lane(), actor, firing)).get();
    FindSources(cycle, actor, firing, span->sources);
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

absl::StatusOr<std::string> Trace::Events(int rank, int64_t zero) const {
  const auto nanoseconds = [&](const Span::Moment& moment) -> absl::StatusOr<int64_t> {
    double seconds = moment.seconds - origin_seconds_;
    if (moment.event != nullptr) {
      ASSIGN_OR_RETURN(seconds, moment.event->SecondsSince(*origin_));
    }
    return started_at_ - zero + std::llround(1e9 * seconds);
  };
  ChromeEvents events(rank);
  std::vector<Interval> times;
  times.reserve(spans_.size());
  std::map<plan::Lane, int64_t> lane_ends;
  for (const std::unique_ptr<Span>& span : spans_) {
    if (!lane_ends.contains(span->lane)) events.AddTrack(span->lane);
    Interval& time = times.emplace_back(Interval{span->lane});
    ASSIGN_OR_RETURN(time.begin, nanoseconds(span->begin));
    ASSIGN_OR_RETURN(time.end, nanoseconds(span->end));
    // A device's clock is coarse and drifts from the host's. Where they contradict the order that the slots
    // enforce, the order is right.
    time.begin = std::max(time.begin, lane_ends[span->lane] + kMargin);
    for (const size_t source : span->sources) time.begin = std::max(time.begin, times[source].end);
    lane_ends[span->lane] = time.end = std::max(time.end, time.begin + 3 * kMargin);
    events.AddSpan(span->name, time, span->actor, span->firing);
    for (const size_t source : span->sources) events.AddArrow(times[source], time);
  }
  return std::move(events).Finish();
}

}  // namespace sluice
