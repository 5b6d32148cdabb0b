#include "kernels/cuda/runtime/tuning.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <set>

#include "absl/strings/str_format.h"
#include "core/base/cache_folder.h"
#include "core/ops/ops.h"
#include "kernels/cuda/runtime/choice_log.h"
#include "kernels/cuda/runtime/disk_cache.h"
#include "kernels/cuda/runtime/trial.h"
#include "kernels/cuda/switches.h"

namespace sluice::cuda {
namespace {

constexpr std::string_view kCacheKind = "cuda-choices";
constexpr size_t kMostTimed = 10;
constexpr int kSamples = 3;
constexpr int kLaunchesInSample = 4;
// To displace one that the heuristics like better, a candidate must win by more than noise.
constexpr double kMargin = 0.98;
// A candidate's best two samples are further apart than this only if the GPU has other work.
constexpr double kMostSpread = 1.25;

// A fused kernel rounds less often than its parts, but this is eight times the last bit of a bf16.
constexpr double kFusedSlack = 1. / 32;
constexpr int64_t kComparedAtAnEnd = 1 << 14;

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

  void Keep(const std::string& key, const std::string& name, bool on_disk) {
    const std::lock_guard lock(mutex_);
    names_[{CacheFolder(), key}] = name;
    if (on_disk) disk_cache::Store(kCacheKind, key, name);
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<std::optional<std::string>, std::string>, std::optional<std::string>> names_;
};

// Heuristics suggest one kernel many times.
void DropRepeats(std::vector<Candidate>& candidates) {
  std::set<std::string> seen;
  std::erase_if(candidates, [&](const Candidate& candidate) { return !seen.insert(candidate.name).second; });
}

void LogRefusal(const Preparation& preparation, std::string_view name, const absl::Status& reason) {
  LogChoice(preparation.spec, absl::StrCat("refuses ", name, ": ", reason.message()));
}

// Runs it once, which also loads its code.
absl::StatusOr<Launcher> Try(const Preparation& preparation, const Candidate& candidate) {
  const auto run = [&]() -> absl::StatusOr<Launcher> {
    ASSIGN_OR_RETURN(Launcher launcher, candidate.prepare());
    ASSIGN_OR_RETURN(const Trial trial, Trial::Create(preparation));
    absl::Status status = launcher(preparation.stream, trial.args());
    status.Update(preparation.stream.Synchronize());
    RETURN_IF_ERROR(status);
    return launcher;
  };
  LogChoice(preparation.spec, "tries " + candidate.name);
  absl::StatusOr<Launcher> launcher = run();
  if (!launcher.ok()) LogRefusal(preparation, candidate.name, launcher.status());
  return launcher;
}

void LogTaking(const Preparation& preparation, std::string_view name, std::string_view reason) {
  LogChoice(preparation.spec, absl::StrCat("takes ", name, ": ", reason));
}

struct Entrant {
  std::string name;
  Launcher launcher;
  std::vector<double> seconds;  // For one launch, the least first.
};

// The first `most` that run. The last `always` candidates are tried however many come before.
absl::StatusOr<std::vector<Entrant>> Qualify(const Preparation& preparation,
                                             const std::vector<Candidate>& candidates, size_t most,
                                             size_t always) {
  std::vector<Entrant> entrants;
  absl::Status first_refusal;
  for (size_t i = 0; i < candidates.size(); ++i) {
    if (entrants.size() >= most && i + always < candidates.size()) continue;
    absl::StatusOr<Launcher> launcher = Try(preparation, candidates[i]);
    if (absl::IsResourceExhausted(launcher.status())) return launcher.status();
    first_refusal.Update(launcher.status());
    if (launcher.ok()) entrants.push_back({candidates[i].name, *std::move(launcher)});
  }
  if (entrants.empty()) return Annotate("its first suggestion was refused", first_refusal);
  return entrants;
}

// The last is trusted.
absl::Status DropWrong(const Preparation& preparation, const Trial& trial, std::vector<Entrant>& entrants) {
  if (entrants.size() == 1) return absl::OkStatus();
  ASSIGN_OR_RETURN(const auto expected, trial.EndsOfOutputs(entrants.back().launcher, kComparedAtAnEnd));
  for (size_t i = entrants.size() - 1; i-- > 0;) {
    const auto actual = trial.EndsOfOutputs(entrants[i].launcher, kComparedAtAnEnd);
    const absl::Status alike = actual.ok() ? CheckAlike(expected, *actual, kFusedSlack) : actual.status();
    if (alike.ok()) continue;
    if (absl::IsResourceExhausted(alike)) return alike;
    LogRefusal(preparation, entrants[i].name, alike);
    entrants.erase(entrants.begin() + static_cast<ptrdiff_t>(i));
  }
  return absl::OkStatus();
}

// They take turns, so that a change of the GPU's clock or load falls on all alike.
absl::Status Time(const Preparation& preparation, const Trial& trial, std::vector<Entrant>& entrants) {
  CudaStream& stream = preparation.stream;
  const auto issue = [&](size_t entrant) {
    for (int i = 0; i < kLaunchesInSample; ++i)
      RETURN_IF_ERROR(entrants[entrant].launcher(stream, trial.args()));
    return absl::OkStatus();
  };
  // As in a step, or else a small kernel's time would be that of the library's work on the host.
  std::vector<std::unique_ptr<Replay>> replays(entrants.size());
  for (size_t i = 0; i < replays.size(); ++i)
    replays[i] = stream.Capture([&] { return issue(i); }).value_or(nullptr);
  const auto run = [&](size_t i) { return replays[i] != nullptr ? replays[i]->Launch() : issue(i); };
  std::vector<std::unique_ptr<Event>> marks(entrants.size() + 1);
  for (std::unique_ptr<Event>& mark : marks) {
    ASSIGN_OR_RETURN(mark, CreateEvent(/*timed=*/true));
  }

  for (int sample = 0; sample < kSamples; ++sample) {
    RETURN_IF_ERROR(run(0));  // Or the first alone would start on an idle GPU.
    RETURN_IF_ERROR(stream.Record(*marks[0]));
    for (size_t i = 0; i < entrants.size(); ++i) {
      RETURN_IF_ERROR(run(i));
      RETURN_IF_ERROR(stream.Record(*marks[i + 1]));
    }
    RETURN_IF_ERROR(stream.Synchronize());
    for (size_t i = 0; i < entrants.size(); ++i) {
      ASSIGN_OR_RETURN(const double seconds, marks[i + 1]->SecondsSince(*marks[i]));
      entrants[i].seconds.push_back(seconds / kLaunchesInSample);
    }
  }
  for (Entrant& entrant : entrants) {
    std::ranges::sort(entrant.seconds);
    LogChoice(preparation.spec, absl::StrFormat("times %s: %.1f to %.1f us", entrant.name,
                                                1e6 * entrant.seconds.front(), 1e6 * entrant.seconds.back()));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Launcher> FirstThatRuns(const Preparation& preparation, std::vector<Candidate> candidates) {
  DropRepeats(candidates);
  ASSIGN_OR_RETURN(const std::vector<Entrant> first,
                   Qualify(preparation, candidates, /*most=*/1, /*always=*/0));
  LogTaking(preparation, first[0].name, "the first that runs");
  return first[0].launcher;
}

absl::StatusOr<Launcher> Fastest(const Preparation& preparation, std::string_view library,
                                 std::vector<Candidate> candidates,
                                 const std::optional<Candidate>& fallback) {
  if (fallback) candidates.push_back(*fallback);
  DropRepeats(candidates);
  const Attrs& attrs = preparation.spec.attrs;
  const bool timed =
      Enabled(Optimization::kTuning) && !(attrs.Has<ops::Rounding>() && attrs.As<ops::Rounding>().repeatable);
  if (candidates.size() < 2 || (!timed && !fallback))
    return FirstThatRuns(preparation, std::move(candidates));

  static auto* const choices = new Choices;
  const std::string key = absl::StrCat(ToString(preparation.spec), "\n", preparation.workspace_bytes,
                                       " bytes\n", preparation.gpu, "\n", library);
  const auto known = timed ? std::ranges::find(candidates, choices->Find(key).value_or(""), &Candidate::name)
                           : candidates.end();
  if (known != candidates.end()) {
    absl::StatusOr<Launcher> launcher = Try(preparation, *known);
    if (launcher.ok()) LogTaking(preparation, known->name, "the fastest when last timed");
    if (IsFinal(launcher.status())) return launcher;
  }
  ASSIGN_OR_RETURN(std::vector<Entrant> entrants,
                   Qualify(preparation, candidates, timed ? kMostTimed : 1, fallback ? 1 : 0));
  ASSIGN_OR_RETURN(const Trial trial, Trial::Create(preparation));
  RETURN_IF_ERROR(trial.RandomizeInputs());
  if (fallback && entrants.back().name == fallback->name)
    RETURN_IF_ERROR(DropWrong(preparation, trial, entrants));
  if (!timed) {
    LogTaking(preparation, entrants[0].name, "the first that runs");
    return entrants[0].launcher;
  }
  RETURN_IF_ERROR(Time(preparation, trial, entrants));
  const Entrant* best = entrants.data();
  for (const Entrant& entrant : entrants) {
    if (entrant.seconds[0] < kMargin * best->seconds[0]) best = &entrant;
  }
  const bool steady = best->seconds[1] <= kMostSpread * best->seconds[0];
  LogTaking(preparation, best->name,
            steady ? "the fastest" : "the fastest, by times too unsteady to be cached");
  choices->Keep(key, best->name, /*on_disk=*/steady);
  return best->launcher;
}

}  // namespace sluice::cuda
