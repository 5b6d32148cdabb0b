// A small problem's layouts are all compiled, except those that a bound rules out. A large one's are compiled
// in the order of the Sketch's guesses, each corrected by the most similar layout so far, until the rest look
// clearly worse or a fixed amount of work is spent.
#include "job/planner/search.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <tuple>

#include "core/base/plural.h"
#include "core/base/status.h"

namespace sluice {
namespace {

// In Sketch::CompileWork's nodes, and not in seconds, so that a busy machine makes the same choice.
constexpr int64_t kSearchWork = 300'000;
constexpr int64_t kAdviceWork = 30'000;
// How much worse than the best a guess may look, and still be worth compiling.
constexpr double kHopefulFactor = 1.3;
// Up to this much work, guesses only give the order.
constexpr int64_t kDoubtingWork = 40'000;

using Entry = Ranking::Entry;

bool Better(const Entry& a, const Entry& b) {
  // To the nanosecond, so that the order of a sum breaks no tie.
  const auto key = [](const Entry& entry) {
    return std::tuple(!entry.fits.ok(), entry.fits.ok() ? 0 : entry.peak_bytes,
                      std::round(entry.seconds * 1e9));
  };
  return key(a) != key(b) ? key(a) < key(b) : Simpler(a.strategy, b.strategy);
}

double Unlikeness(const Strategy& a, const Strategy& b) {
  const auto apart = [](int x, int y) {
    return std::abs(std::log2(1.0 * x / y)) + ((x == 1) != (y == 1) ? 2 : 0);
  };
  return apart(a.tensor, b.tensor) + apart(a.pipeline, b.pipeline) + apart(a.micro_batches, b.micro_batches) +
         apart(a.expert, b.expert) + apart(a.context, b.context) + apart(a.interleave, b.interleave) +
         (a.shard != b.shard ? 2 : 0) + (a.recompute != b.recompute ? 3 : 0);
}

class Searcher {
 public:
  Searcher(const Problem& problem, const Sketch& sketch, const std::vector<Strategy>& layouts, int64_t work)
      : problem_(problem),
        sketch_(sketch),
        work_(work),
        limit_(problem.limit() ? static_cast<double>(*problem.limit()) : HUGE_VAL) {
    int64_t total = 0;
    for (const Strategy& layout : layouts) {
      open_.push_back(
          {layout, sketch.GuessSeconds(layout), sketch.GuessArenaBytes(layout), sketch.CompileWork(layout)});
      total += open_.back().work;
    }
    exhaustive_ = total <= work;
    ranking_.layouts = std::ssize(layouts);
  }

  absl::StatusOr<Ranking> Run() {
    absl::Status refusal;
    while (const std::optional<Candidate> candidate = TakeNext()) {
      const absl::StatusOr<Appraisal> appraisal = Appraise(problem_, candidate->strategy, /*thorough=*/false);
      work_done_ += candidate->work;
      if (appraisal.ok()) {
        Learn(*candidate, *appraisal);
      } else if (absl::IsInvalidArgument(appraisal.status())) {
        refusal.Update(appraisal.status());  // The model does not allow this layout.
      } else {
        return Annotate(absl::StrCat("with the layout ", ToString(candidate->strategy)), appraisal.status());
      }
    }
    if (ranking_.entries.empty()) return refusal;
    ranking_.complete = open_.empty();
    return std::move(ranking_);
  }

 private:
  struct Candidate {
    Strategy strategy;
    double guessed_seconds = 0;
    double guessed_arena = 0;
    int64_t work = 0;
    // The truth over the guess, for the most similar layout that was compiled.
    double seconds_factor = 1;
    double arena_factor = 1;
    double unlikeness = HUGE_VAL;
  };

  const Entry* best() const { return ranking_.entries.empty() ? nullptr : &ranking_.entries.front(); }
  bool has_fit() const { return best() != nullptr && best()->fits.ok(); }

  bool RuledOut(const Candidate& candidate) const {
    if (best() == nullptr) return false;
    const double bytes = sketch_.LeastBytes(candidate.strategy);
    if (!has_fit()) return bytes > static_cast<double>(best()->peak_bytes);
    return bytes > limit_ || sketch_.LeastSeconds(candidate.strategy) > best()->seconds;
  }

  double LikelyBytes(const Candidate& candidate) const {
    return sketch_.LeastBytes(candidate.strategy) + candidate.guessed_arena * candidate.arena_factor;
  }

  // The logarithm of the likely time, raised if the layout is unlikely to fit. Until one has fitted, memory
  // counts far more, each try leaves more room, and no one try should use up the work.
  double Score(const Candidate& candidate) const {
    const double time = std::log(candidate.guessed_seconds * candidate.seconds_factor);
    const double excess = std::log(LikelyBytes(candidate) / limit_);
    if (has_fit()) return time + 3 * std::max(excess, 0.0);
    const double risk = excess + 0.1 * static_cast<double>(ranking_.entries.size());
    if (risk <= 0) return time;
    return time + 100 * (risk + 2 * static_cast<double>(candidate.work) / static_cast<double>(work_));
  }

  bool Hopeful(const Candidate& candidate) const {
    if (exhaustive_ || best() == nullptr || work_done_ < kDoubtingWork) return true;
    if (has_fit()) return Score(candidate) < std::log(kHopefulFactor * best()->seconds);
    return LikelyBytes(candidate) < kHopefulFactor * static_cast<double>(best()->peak_bytes);
  }

  std::optional<Candidate> TakeNext() {
    std::erase_if(open_, [&](const Candidate& candidate) { return RuledOut(candidate); });
    // Some layout must be compiled, whatever that costs.
    if (best() == nullptr && !open_.empty())
      work_ = std::max(work_, work_done_ + std::ranges::min(open_, {}, &Candidate::work).work);
    auto next = open_.end();
    for (auto candidate = open_.begin(); candidate != open_.end(); ++candidate) {
      if (work_done_ + candidate->work > work_ || !Hopeful(*candidate)) continue;
      if (next == open_.end() || Score(*candidate) < Score(*next)) next = candidate;
    }
    if (next == open_.end()) return std::nullopt;
    Candidate taken = *next;
    open_.erase(next);
    return taken;
  }

  void Learn(const Candidate& compiled, const Appraisal& appraisal) {
    const Entry entry{compiled.strategy, appraisal.time.seconds, appraisal.peak_bytes(),
                      appraisal.largest().fits};
    ranking_.entries.insert(std::ranges::upper_bound(ranking_.entries, entry, Better), entry);
    const double arena = static_cast<double>(entry.peak_bytes) - sketch_.LeastBytes(entry.strategy);
    for (Candidate& candidate : open_) {
      const double unlikeness = Unlikeness(candidate.strategy, entry.strategy);
      if (unlikeness >= candidate.unlikeness) continue;
      candidate.unlikeness = unlikeness;
      if (compiled.guessed_seconds > 0) candidate.seconds_factor = entry.seconds / compiled.guessed_seconds;
      if (compiled.guessed_arena > 0) candidate.arena_factor = arena / compiled.guessed_arena;
    }
  }

  const Problem& problem_;
  const Sketch& sketch_;
  int64_t work_;
  double limit_;
  bool exhaustive_ = false;
  int64_t work_done_ = 0;
  std::vector<Candidate> open_;
  Ranking ranking_;
};

absl::StatusOr<Ranking> SearchWithin(const Problem& problem, const Parallel& keys, int64_t work) {
  JobSpec spec = problem.spec;
  spec.dump_folder.clear();
  const Problem quiet{spec, problem.target, problem.rates, problem.ranks, problem.available_bytes};
  ASSIGN_OR_RETURN(const std::vector<Strategy> layouts, AllLayouts(quiet, keys));
  if (layouts.empty())
    return Invalid("no layout of ", Plural(problem.ranks, "rank"),
                   " agrees with parallel: ", DescribeKeys(keys),
                   "; leave out some of those keys, or change the number of ranks");
  ASSIGN_OR_RETURN(const Sketch sketch, Sketch::Of(quiet));
  return Searcher(quiet, sketch, layouts, work).Run();
}

// `fits` ends with advice, which the callers go on with.
std::string TooLarge(const Problem& problem, const Strategy& strategy, int64_t peak_bytes,
                     const absl::Status& fits) {
  return absl::StrCat(ToString(strategy), " is ", FormatBytes(peak_bytes - *problem.limit()),
                      " too large: ", fits.message());
}

}  // namespace

absl::StatusOr<Ranking> Search(const Problem& problem, const Parallel& keys) {
  return SearchWithin(problem, keys, kSearchWork);
}

absl::Status NothingFits(const Problem& problem, const Ranking& ranking) {
  const Entry& smallest = ranking.entries.front();
  const std::string tried = ranking.complete
                                ? "no layout fits"
                                : absl::StrCat("none of the likeliest layouts fits (", ranking.entries.size(),
                                               " of ", ranking.layouts, " compiled)");
  return Reworded(smallest.fits, tried, "; even ",
                  TooLarge(problem, smallest.strategy, smallest.peak_bytes, smallest.fits),
                  ", or more ranks, or allow each rank ", smallest.peak_bytes, " bytes");
}

absl::Status DoesNotFit(const Problem& problem, const Appraisal& given) {
  const std::string refusal =
      "the layout " + TooLarge(problem, given.strategy, given.peak_bytes(), given.largest().fits);
  const absl::StatusOr<Ranking> others =
      SearchWithin(problem, {.fixed_shares = problem.spec.parallel.fixed_shares}, kAdviceWork);
  if (!others.ok() || !others->entries.front().fits.ok())
    return Reworded(given.largest().fits, refusal, ", or more ranks");
  const Entry& best = others->entries.front();
  return Reworded(given.largest().fits, refusal, ", or the layout ", ToString(best.strategy),
                  ", which would fit in ", FormatBytes(best.peak_bytes));
}

}  // namespace sluice
