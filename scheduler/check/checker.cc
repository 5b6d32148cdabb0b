// The checker runs a few steps of the plan on shadow memory, with a vector clock for each firing. One
// interleaving is enough, since the clocks show which accesses could have gone the other way.
#include "scheduler/check/checker.h"

#include <algorithm>
#include <optional>

#include "core/backend/target.h"
#include "core/base/status.h"
#include "core/graph/op.h"
#include "scheduler/check/collective_check.h"
#include "scheduler/check/shadow_memory.h"

namespace sluice {
namespace {

using plan::Buffer;
using plan::Instruction;

// One firing of an instruction.
struct Site {
  const plan::Cycle* cycle = nullptr;
  const Instruction* instruction = nullptr;
  int actor = 0;
  int firing = 0;
};

std::string NameOfActor(const plan::Cycle& cycle, int actor) {
  return absl::StrCat("actor ", actor, " (", cycle.actors(actor).name(), ")");
}

// Where one firing's copy of a buffer is. All spaces lie in one range of addresses.
struct Extent {
  int64_t begin = 0;
  int64_t end = 0;

  bool operator==(const Extent&) const = default;
};

// Follows the instructions' effects on memory.
class MemoryChecker {
 public:
  explicit MemoryChecker(const Plan& plan) : plan_(plan) {}

  absl::Status Start() {
    // A gap after each space keeps its last buffer from seeming to lie beside the next one's first.
    int64_t end = 0;
    const auto reserve = [&](int64_t bytes) {
      return std::exchange(end, RoundUp(end + bytes, kBufferAlignment) + kBufferAlignment);
    };
    const int64_t arena = reserve(plan_.arena_bytes());
    const int64_t host = reserve(plan_.host_bytes());
    std::vector<int64_t> variables;
    for (const plan::Variable& variable : plan_.variables())
      variables.push_back(reserve(BytesOf(variable.before())));

    for (int index = 0; index < plan_.buffers_size(); ++index) {
      RETURN_IF_ERROR(CheckBounds(index));
      const Buffer& buffer = plan_.buffers(index);
      Place& place = places_.emplace_back(Place{.bytes = buffer.bytes(), .content = {index}});
      bool filled = false;
      if (buffer.space() == Buffer::CONSTANT) {
        place.start = reserve(buffer.bytes());
        filled = buffer.has_literal();
      } else if (buffer.space() == Buffer::VARIABLE) {
        place.start = variables[buffer.offset()];
        const plan::Variable& variable = VariableOf(buffer);
        filled = variable.before().buffer() == index;
        place.changes = !filled || variable.has_after();
        // What a step reads from a variable is what the step before wrote.
        if (place.changes) place.content = filled ? Content{variable.after(), -1} : Content{index, 0};
      } else {
        place = {(buffer.space() == Buffer::ARENA ? arena : host) + buffer.offset(),
                 buffer.bytes(),
                 buffer.copies(),
                 {index, 0},
                 true};
      }
      if (filled) RETURN_IF_ERROR(Write(index, 0, {}));
    }
    return absl::OkStatus();
  }

  absl::Status Run(const Site& site, plan::Lane lane, const LaneClock& clock) {
    const Access access{lane, clock, static_cast<int>(sites_.size())};
    sites_.push_back(site);
    const absl::Status status = Run(*site.instruction, site.firing, access);
    return status.ok() ? status : Annotate(NameOf(access.who), status);
  }

 private:
  struct Place {
    int64_t start = 0;
    int64_t bytes = 0;
    int copies = 1;
    Content content;       // At firing 0.
    bool changes = false;  // With each firing.
  };
  // An operand, or the workspace, which counts as the last output.
  struct Use {
    Extent extent;
    int buffer = 0;
    int number = 0;
    bool written = false;
  };

  static int64_t BytesOf(const plan::Operand& operand) {
    int64_t bytes = SizeOf(static_cast<DType>(operand.dtype()));
    for (const int64_t size : operand.shape()) bytes *= size;
    return bytes;
  }

  const plan::Variable& VariableOf(const Buffer& buffer) const {
    return plan_.variables(static_cast<int>(buffer.offset()));
  }

  Extent ExtentOf(int buffer, int firing) const {
    const Place& place = places_[buffer];
    int64_t begin = place.start;
    if (place.copies > 1) begin += firing % place.copies * RoundUp(place.bytes, kBufferAlignment);
    return {begin, begin + place.bytes};
  }

  Content ContentOf(int buffer, int firing) const {
    const Place& place = places_[buffer];
    return {place.content.buffer, place.content.firing + (place.changes ? firing : 0)};
  }

  std::string NameOf(int who) const {
    if (who == kNobody) return "the start";
    const Site& site = sites_[who];
    const std::string& origin = site.instruction->origin();
    return absl::StrCat(site.instruction->op(), origin.empty() ? "" : " of ", origin, " in ",
                        NameOfActor(*site.cycle, site.actor), " at firing ", site.firing);
  }

  std::string Describe(int index) const {
    if (index < 0) return "padding";
    const Buffer& buffer = plan_.buffers(index);
    if (buffer.space() == Buffer::CONSTANT) return absl::StrCat("buffer ", index, " (a constant)");
    if (buffer.space() == Buffer::VARIABLE)
      return absl::StrCat("buffer ", index, " (the variable ", VariableOf(buffer).name(), ")");
    return absl::StrCat("buffer ", index, " (", buffer.bytes(), " bytes at ", buffer.offset(), ")");
  }

  absl::Status Run(const Instruction& instruction, int firing, const Access& access) {
    if (firing == 0) RETURN_IF_ERROR(CheckTypes(instruction, access.lane));
    const bool in_place = instruction.kind() == Instruction::ALL_REDUCE;
    RETURN_IF_ERROR(in_place ? CheckBucket(instruction, firing) : CheckOverlaps(instruction, firing));
    for (const plan::Operand& input : instruction.inputs())
      RETURN_IF_ERROR(Read(input.buffer(), firing, access));
    for (const plan::Operand& output : instruction.outputs())
      RETURN_IF_ERROR(Write(output.buffer(), firing, access));
    // An all-reduce also changes the padding between its tensors.
    for (int i = 1; in_place && i < instruction.inputs_size(); ++i) {
      const Extent gap{ExtentOf(instruction.inputs(i - 1).buffer(), firing).end,
                       ExtentOf(instruction.inputs(i).buffer(), firing).begin};
      RETURN_IF_ERROR(Write(-1, gap, {}, access));
    }
    return instruction.has_workspace() ? Write(instruction.workspace(), firing, access) : absl::OkStatus();
  }

  absl::Status Read(int buffer, int firing, const Access& access) {
    const Extent extent = ExtentOf(buffer, firing);
    const Content content = ContentOf(buffer, firing);
    const std::optional<Clash> clash = memory_.Read(extent.begin, extent.end, content, access);
    if (!clash) return absl::OkStatus();
    if (clash->content == content)
      return Failed("it reads ", Describe(buffer), " without waiting for ", NameOf(clash->who));
    if (clash->who == kNobody) return Failed("it reads ", Describe(buffer), " before anything writes it");
    return Failed("it reads ", Describe(buffer), ", but its memory holds ", Describe(clash->content.buffer),
                  " from ", NameOf(clash->who));
  }

  absl::Status Write(int buffer, int firing, const Access& access) {
    return Write(buffer, ExtentOf(buffer, firing), ContentOf(buffer, firing), access);
  }

  absl::Status Write(int buffer, Extent extent, Content content, const Access& access) {
    const std::optional<Clash> clash = memory_.Write(extent.begin, extent.end, content, access);
    if (!clash) return absl::OkStatus();
    return Failed("it writes ", Describe(buffer), " over ", Describe(clash->content.buffer), ", which ",
                  NameOf(clash->who), " may still be using");
  }

  absl::Status CheckBounds(int index) const {
    const Buffer& buffer = plan_.buffers(index);
    if (buffer.space() == Buffer::VARIABLE) {
      if (buffer.bytes() == BytesOf(VariableOf(buffer).before())) return absl::OkStatus();
      return Failed("buffer ", index, " is not the size of its variable ", VariableOf(buffer).name());
    }
    if (buffer.space() == Buffer::CONSTANT) return absl::OkStatus();
    const int64_t size = buffer.space() == Buffer::ARENA ? plan_.arena_bytes() : plan_.host_bytes();
    if (buffer.copies() < 1 || buffer.offset() < 0 || buffer.offset() % kBufferAlignment != 0 ||
        OffsetOf(buffer, buffer.copies() - 1) + buffer.bytes() > size) {
      return Failed("buffer ", index, " at ", buffer.offset(), " is unaligned, or outside its ", size,
                    " bytes");
    }
    return absl::OkStatus();
  }

  absl::Status CheckTypes(const Instruction& instruction, plan::Lane lane) const {
    for (const auto* operands : {&instruction.inputs(), &instruction.outputs()}) {
      for (const plan::Operand& operand : *operands) {
        if (BytesOf(operand) != places_[operand.buffer()].bytes)
          return Failed(ToString(TypeOf(operand)), " is not the size of buffer ", operand.buffer());
      }
    }
    // Only a single lane gives them the one order that the ranks' conversations are checked in.
    if (IsCollective(instruction) != (lane == plan::COLLECTIVES))
      return Failed("collectives, and nothing else, belong on their own lane");
    return IsCollective(instruction) ? CheckCollective(plan_, instruction) : absl::OkStatus();
  }

  absl::Status CheckOverlaps(const Instruction& instruction, int firing) {
    uses_.clear();
    bool moves = false;
    const auto add = [&](int buffer, int number, bool written) {
      moves = moves || places_[buffer].copies > 1;
      if (places_[buffer].bytes > 0) uses_.push_back({ExtentOf(buffer, firing), buffer, number, written});
    };
    for (int i = 0; i < instruction.inputs_size(); ++i) add(instruction.inputs(i).buffer(), i, false);
    for (int i = 0; i < instruction.outputs_size(); ++i) add(instruction.outputs(i).buffer(), i, true);
    if (instruction.has_workspace()) add(instruction.workspace(), instruction.outputs_size(), true);
    if (firing > 0 && !moves) return absl::OkStatus();

    std::ranges::sort(uses_, {}, [](const Use& use) { return use.extent.begin; });
    std::optional<KernelSpec> spec;
    for (auto a = uses_.begin(); a != uses_.end(); ++a) {
      for (auto b = a + 1; b != uses_.end() && b->extent.begin < a->extent.end; ++b) {
        if (a->written && b->written) return Failed(Describe(a->buffer), " overlaps ", Describe(b->buffer));
        if (!a->written && !b->written) continue;
        const Use& output = a->written ? *a : *b;
        const Use& input = a->written ? *b : *a;
        if (!spec) spec = SpecOf(instruction);
        if (output.extent != input.extent || !WorksInPlace(*spec, output.number, input.number))
          return Failed(Describe(output.buffer), " overlaps its input, ", Describe(input.buffer));
      }
    }
    return absl::OkStatus();
  }

  static bool WorksInPlace(const KernelSpec& spec, size_t output, size_t input) {
    const OpDef* op = spec.op;
    if (op == nullptr || op->in_place == nullptr) return false;
    return std::ranges::any_of(op->in_place(spec), [&](InPlace pair) {
      return pair.output == output && pair.input == input && spec.inputs[input] == spec.outputs[output];
    });
  }

  absl::Status CheckBucket(const Instruction& instruction, int firing) const {
    int64_t next = ExtentOf(instruction.inputs(0).buffer(), firing).begin;
    for (int i = 0; i < instruction.inputs_size(); ++i) {
      const Extent extent = ExtentOf(instruction.inputs(i).buffer(), firing);
      if (extent != ExtentOf(instruction.outputs(i).buffer(), firing) || extent.begin != next)
        return Failed("its tensors must be in place and side by side, but number ", i, " is not");
      next = RoundUp(extent.end, kBufferAlignment);
    }
    return absl::OkStatus();
  }

  const Plan& plan_;
  std::vector<Place> places_;  // For each buffer.
  ShadowMemory memory_;
  std::vector<Site> sites_;  // By Access::who.
  std::vector<Use> uses_;
};

// Fires a cycle's actors by the runtime's rules.
class CycleChecker {
 public:
  CycleChecker(const plan::Cycle& cycle, int firings, MemoryChecker& memory)
      : cycle_(cycle),
        firings_(firings),
        memory_(memory),
        waits_(cycle.actors_size()),
        fired_(cycle.actors_size()),
        clocks_(firings, std::vector<LaneClock>(cycle.actors_size())) {
    for (int actor = 0; actor < cycle.actors_size(); ++actor) {
      lanes_[cycle.actors(actor).lane()].actors.push_back(actor);
      for (const int producer : cycle.actors(actor).producers()) {
        waits_[actor].push_back({producer, 0, true});
        waits_[producer].push_back({actor, cycle.actors(producer).slots(), false});
      }
    }
  }

  // Starts from `clock`, and leaves it after all firings.
  absl::Status Run(LaneClock& clock) {
    for (LaneState& lane : lanes_) lane.clock = clock;
    for (bool progress = true; progress;) {
      progress = false;
      for (LaneState& lane : lanes_) {
        while (!Done(lane) && Ready(lane)) {
          RETURN_IF_ERROR(Fire(lane));
          progress = true;
        }
      }
    }
    for (const LaneState& lane : lanes_) {
      if (!Done(lane)) return Failed("deadlock: ", DescribeCycle(&lane));
    }
    // The runtime takes the consumer's firing for the end of a step.
    clock = lanes_[plan::CONSUMER].clock;
    for (size_t id = 0; id < lanes_.size(); ++id) {
      if (clock[id] < lanes_[id].clock[id])
        return Failed("the consumer does not wait for ", NameOfActor(cycle_, lanes_[id].actors.back()));
    }
    return absl::OkStatus();
  }

 private:
  // Firing n comes after firing n - `lag` of `actor`.
  struct Wait {
    int actor = 0;
    int lag = 0;
    bool for_producer = false;
  };
  struct LaneState {
    std::vector<int> actors;
    size_t fired = 0;
    size_t waits_over = 0;  // Of the next actor's.
    LaneClock clock{};
  };

  bool Done(const LaneState& lane) const { return lane.fired == lane.actors.size() * firings_; }
  static int Next(const LaneState& lane) { return lane.actors[lane.fired % lane.actors.size()]; }

  // Goes on through the next actor's waits from where it last stopped.
  bool Ready(LaneState& lane) const {
    const int actor = Next(lane);
    for (; lane.waits_over < waits_[actor].size(); ++lane.waits_over) {
      const Wait& wait = waits_[actor][lane.waits_over];
      const int firing = fired_[actor] - wait.lag;
      if (firing < 0) continue;
      if (fired_[wait.actor] <= firing) return false;
      std::ranges::transform(lane.clock, clocks_[firing][wait.actor], lane.clock.begin(), std::ranges::max);
    }
    return true;
  }

  absl::Status Fire(LaneState& lane) {
    const int index = Next(lane);
    const plan::Actor& actor = cycle_.actors(index);
    const int firing = fired_[index]++;
    ++lane.clock[actor.lane()];
    for (const Instruction& instruction : actor.instructions())
      RETURN_IF_ERROR(memory_.Run({&cycle_, &instruction, index, firing}, actor.lane(), lane.clock));
    clocks_[firing][index] = lane.clock;
    ++lane.fired;
    lane.waits_over = 0;
    return absl::OkStatus();
  }

  std::string DescribeActor(int actor) const {
    const auto& instructions = cycle_.actors(actor).instructions();
    const bool known = !instructions.empty() && !instructions[0].origin().empty();
    return absl::StrCat(NameOfActor(cycle_, actor), known ? " at " + instructions[0].origin() : "");
  }

  // Each stuck lane waits for one other, so following the waits from any of them leads into a cycle.
  std::string DescribeCycle(const LaneState* lane) const {
    const auto wait_of = [&](const LaneState* stuck) { return waits_[Next(*stuck)][stuck->waits_over]; };
    const auto after = [&](const LaneState* stuck) {
      return &lanes_[cycle_.actors(wait_of(stuck).actor).lane()];
    };
    for (size_t hop = 0; hop < lanes_.size(); ++hop) lane = after(lane);
    const LaneState* first = lane;
    std::string text = DescribeActor(Next(*first));
    do {
      const Wait wait = wait_of(lane);
      absl::StrAppend(&text, lane == first ? "" : ", which", " waits for a slot to be ",
                      wait.for_producer ? "filled" : "returned", " by ", DescribeActor(wait.actor));
      lane = after(lane);
      if (Next(*lane) != wait.actor)
        absl::StrAppend(&text, ", which is on its lane behind ", DescribeActor(Next(*lane)));
    } while (lane != first);
    return text;
  }

  const plan::Cycle& cycle_;
  int firings_;
  MemoryChecker& memory_;
  std::array<LaneState, plan::Lane_ARRAYSIZE> lanes_;
  // For each actor.
  std::vector<std::vector<Wait>> waits_;
  std::vector<int> fired_;
  std::vector<std::vector<LaneClock>> clocks_;  // By firing and actor.
};

absl::Status Simulate(const Plan& plan) {
  // Enough for every slot and every copy to be used a second time.
  int firings = 2;
  for (const Buffer& buffer : plan.buffers()) firings = std::max(firings, buffer.copies() + 1);
  for (const plan::Actor& actor : plan.step().actors()) firings = std::max(firings, actor.slots() + 1);

  MemoryChecker memory(plan);
  LaneClock clock{};
  RETURN_IF_ERROR(memory.Start());
  RETURN_IF_ERROR(CycleChecker(plan.once(), 1, memory).Run(clock));
  return CycleChecker(plan.step(), firings, memory).Run(clock);
}

}  // namespace

absl::Status CheckPlan(const Plan& plan) {
  return Annotate(absl::StrCat("the plan of rank ", plan.rank(), " is unsafe"), Simulate(plan));
}

}  // namespace sluice
