#include "kernels/cuda/tuning.h"

#include <algorithm>
#include <limits>
#include <map>
#include <mutex>

#include "core/cache_folder.h"
#include "kernels/cuda/disk_cache.h"
#include "kernels/cuda/switches.h"

namespace sluice::cuda {
namespace {

constexpr std::string_view kCacheKind = "cuda-choices";
constexpr int kMostTimed = 10;
constexpr int kTimedLaunches = 4;
// To displace one that the heuristics like better, a candidate must win by more than noise.
constexpr double kMargin = 0.98;

// The names of the chosen candidates. Memory is the cache folder's copy, and serves alone if that cannot be
// written.
class Choices {
 public:
  std::optional<std::string> Find(const std::string& key) {
    const std::lock_guard lock(mutex_);
    std::optional<std::string>& name = names_[{CacheFolder(), key}];
    if (!name) name = disk_cache::Load(kCacheKind, key);
    return name;
  }

  void Keep(const std::string& key, const std::string& name) {
    const std::lock_guard lock(mutex_);
    names_[{CacheFolder(), key}] = name;
    disk_cache::Store(kCacheKind, key, name);
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<std::optional<std::string>, std::string>, std::optional<std::string>> names_;
};

absl::Status NoneRuns(const absl::Status& first_refusal) {
  if (first_refusal.ok()) return Failed("the library suggests nothing");
  return Annotate("its first suggestion was refused", first_refusal);
}

absl::StatusOr<Launcher> Try(const Preparation& preparation, const Candidate& candidate) {
  ASSIGN_OR_RETURN(Launcher launcher, candidate.prepare());
  RETURN_IF_ERROR(TryOut(preparation, launcher));
  return launcher;
}

struct Timed {
  std::string name;
  Launcher launcher;
  double seconds = std::numeric_limits<double>::infinity();
};

absl::StatusOr<Timed> Time(const Preparation& preparation, const Candidate& candidate) {
  ASSIGN_OR_RETURN(const Launcher launcher, candidate.prepare());
  ASSIGN_OR_RETURN(const std::unique_ptr<Event> start, CreateEvent(/*timed=*/true));
  ASSIGN_OR_RETURN(const std::unique_ptr<Event> end, CreateEvent(/*timed=*/true));
  std::unique_ptr<Replay> replay;
  RETURN_IF_ERROR(TryOut(preparation, [&](CudaStream& stream, const KernelArgs& args) {
    const auto issue = [&] {
      absl::Status status;
      for (int i = 0; i < kTimedLaunches && status.ok(); ++i) status = launcher(stream, args);
      return status;
    };
    RETURN_IF_ERROR(launcher(stream, args));  // Loads its code.
    // As in a step, or else a small kernel's time would be that of the library's work on the host.
    replay = stream.Capture(issue).value_or(nullptr);
    RETURN_IF_ERROR(stream.Record(*start));
    RETURN_IF_ERROR(replay != nullptr ? replay->Launch() : issue());
    return stream.Record(*end);
  }));
  ASSIGN_OR_RETURN(const double seconds, end->SecondsSince(*start));
  return Timed{candidate.name, launcher, seconds};
}

// The last `always` candidates are timed however many come before.
absl::StatusOr<Timed> Race(const Preparation& preparation, const std::vector<Candidate>& candidates,
                           size_t always) {
  Timed best;
  absl::Status first_refusal;
  int count = 0;
  for (size_t i = 0; i < candidates.size(); ++i) {
    if (count >= kMostTimed && i + always < candidates.size()) continue;
    absl::StatusOr<Timed> timed = Time(preparation, candidates[i]);
    if (absl::IsResourceExhausted(timed.status())) return timed;
    first_refusal.Update(timed.status());
    if (!timed.ok()) continue;
    ++count;
    if (timed->seconds < kMargin * best.seconds) best = *std::move(timed);
  }
  if (count == 0) return NoneRuns(first_refusal);
  return best;
}

}  // namespace

absl::StatusOr<Launcher> FirstThatRuns(const Preparation& preparation,
                                       const std::vector<Candidate>& candidates) {
  absl::Status first_refusal;
  for (const Candidate& candidate : candidates) {
    absl::StatusOr<Launcher> launcher = Try(preparation, candidate);
    if (IsFinal(launcher.status())) return launcher;
    first_refusal.Update(launcher.status());
  }
  return NoneRuns(first_refusal);
}

absl::StatusOr<Launcher> Fastest(const Preparation& preparation, std::string_view library,
                                 std::vector<Candidate> candidates,
                                 const std::optional<Candidate>& fallback) {
  if (fallback) candidates.push_back(*fallback);
  if (candidates.size() < 2 || preparation.spec.attrs.Has("repeatable") || !Enabled(Optimization::kTuning))
    return FirstThatRuns(preparation, candidates);

  static auto* const choices = new Choices;
  const std::string key = absl::StrCat(ToString(preparation.spec), "\n", preparation.workspace_bytes,
                                       " bytes\n", preparation.gpu, "\n", library);
  const auto known = std::ranges::find(candidates, choices->Find(key).value_or(""), &Candidate::name);
  if (known != candidates.end()) {
    absl::StatusOr<Launcher> launcher = Try(preparation, *known);
    if (IsFinal(launcher.status())) return launcher;
  }
  ASSIGN_OR_RETURN(const Timed best, Race(preparation, candidates, fallback ? 1 : 0));
  choices->Keep(key, best.name);
  return best.launcher;
}

}  // namespace sluice::cuda
