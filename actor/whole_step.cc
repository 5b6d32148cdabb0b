#include "actor/whole_step.h"

#include <algorithm>
#include <numeric>

#include "core/base/status.h"

namespace sluice {

absl::StatusOr<std::unique_ptr<WholeStep>> WholeStep::Create(const Plan& plan, bool with_copies, Lanes& lanes,
                                                             KernelCache& kernels) {
  std::unique_ptr<WholeStep> step(new WholeStep(with_copies));
  const int merged = step->Merge(plan.step());
  ASSIGN_OR_RETURN(step->cycle_, lanes.Load(plan, step->spec_, kernels));
  step->cycle_.members[merged].actor.FireBy([&self = *step](int64_t firing) {
    const std::shared_ptr<const Replays> replays = self.replays_;
    return replays == nullptr ? Failed("the step was stopped after a failure")
                              : (*replays)[firing % std::ssize(*replays)]->Launch();
  });
  return step;
}

bool WholeStep::Takes(plan::Lane lane) const {
  return lane == plan::COMPUTE || lane == plan::COLLECTIVES ||
         (with_copies_ && (lane == plan::COPY_IN || lane == plan::COPY_OUT));
}

int WholeStep::Merge(const plan::Cycle& apart) {
  const auto feeds = [&](const plan::Actor& actor) {
    return !Takes(actor.lane()) && (actor.lane() == plan::LOADER || actor.lane() == plan::COPY_IN);
  };
  const auto merged = static_cast<int>(std::ranges::count_if(apart.actors(), feeds));
  std::vector<int> numbers;
  for (int before = 0, after = merged; const plan::Actor& actor : apart.actors())
    numbers.push_back(Takes(actor.lane()) ? merged : feeds(actor) ? before++ : ++after);
  while (spec_.actors_size() <= std::max(std::ranges::max(numbers), merged)) spec_.add_actors();
  plan::Actor& whole = *spec_.mutable_actors(merged);
  whole.set_name("the whole step");
  whole.set_lane(plan::COMPUTE);
  for (int index = 0; const plan::Actor& actor : apart.actors()) {
    const int number = numbers[index++];
    plan::Actor& own = *spec_.mutable_actors(number);
    if (number != merged) (own = actor).clear_producers();
    own.set_slots(std::max(own.slots(), actor.slots()));
    for (const int producer : actor.producers()) {
      if (numbers[producer] != number) own.add_producers(numbers[producer]);
    }
  }
  // So that the consumer's firing ends the step even if no actor was taken.
  spec_.mutable_actors()->rbegin()->add_producers(merged);
  whole.set_slots(std::max(whole.slots(), 1));
  return merged;
}

absl::StatusOr<bool> WholeStep::Capture(const RunningCycle& apart, Device& device, Lanes& lanes,
                                        Communicator* communicator) {
  const auto stream_of = [&](int actor) -> Stream& {
    return apart.spec->actors(actor).lane() == plan::COLLECTIVES ? lanes.collectives_stream()
                                                                 : lanes.compute_stream();
  };
  const auto taken = [&](int actor) { return Takes(apart.spec->actors(actor).lane()); };
  int64_t period = 1;
  // An event that a capture has recorded is of no use outside it, so these are not the lanes' own.
  std::vector<std::unique_ptr<Event>> ends(apart.members.size());
  for (int actor = 0; actor < std::ssize(ends); ++actor) {
    period = std::lcm(period, apart.members[actor].actor.period());
    ASSIGN_OR_RETURN(ends[actor], device.CreateEvent(/*timed=*/false));
  }
  // Each collective waits for a task, and the last task for the last collective, so the capture has them all.
  const auto issue = [&](int64_t firing) {
    for (int actor = 0; actor < std::ssize(ends); ++actor) {
      if (!taken(actor)) continue;
      Stream& stream = stream_of(actor);
      for (const int producer : apart.members[actor].producers) {
        if (taken(producer) && &stream_of(producer) != &stream) RETURN_IF_ERROR(stream.Wait(*ends[producer]));
      }
      RETURN_IF_ERROR(apart.members[actor].actor.PerformAll(firing, &stream, communicator, {}));
      RETURN_IF_ERROR(stream.Record(*ends[actor]));
    }
    return absl::OkStatus();
  };
  DropReplays();
  Replays replays(period);
  for (int64_t firing = 0; firing < period; ++firing) {
    ASSIGN_OR_RETURN(replays[firing], lanes.compute_stream().Capture([&] { return issue(firing); }));
    if (replays[firing] == nullptr) return false;
  }
  replays_ = std::make_shared<const Replays>(std::move(replays));
  return true;
}

}  // namespace sluice
