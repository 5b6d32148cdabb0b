// The checker runs a few steps of the plan on shadow memory, with a vector clock for each firing. One
// interleaving is enough, since the clocks show which accesses could have gone the other way.
#include "scheduler/checker.h"

#include <algorithm>
#include <deque>
#include <optional>

#include "absl/strings/str_join.h"
#include "core/op.h"
#include "core/status.h"
#include "core/target.h"
#include "scheduler/shadow_memory.h"

namespace sluice {
namespace {

using plan::Buffer;
using plan::Instruction;

// Where one firing's copy of a buffer is.
struct Extent {
  int memory = 0;  // A space; each variable is one of its own.
  int64_t begin = 0;
  int64_t end = 0;

  bool Overlaps(const Extent& other) const {
    return memory == other.memory && std::max(begin, other.begin) < std::min(end, other.end);
  }
  bool operator==(const Extent&) const = default;
};

// Follows the instructions' effects on memory.
class MemoryChecker {
 public:
  explicit MemoryChecker(const Plan& plan)
      : plan_(plan), memories_(Buffer::Space_ARRAYSIZE + plan.variables_size() + plan.buffers_size()) {}

  absl::Status Start() {
    for (int index = 0; index < plan_.buffers_size(); ++index) {
      RETURN_IF_ERROR(CheckBounds(index));
      const Buffer& buffer = plan_.buffers(index);
      const bool stored = buffer.space() == Buffer::VARIABLE && VariableOf(buffer).before().buffer() == index;
      if (stored || buffer.has_literal()) RETURN_IF_ERROR(Write(index, 0, {.who = "the start"}));
    }
    return absl::OkStatus();
  }

  absl::Status Run(const Instruction& instruction, int firing, const Access& access) {
    RETURN_IF_ERROR(Annotate(access.who, CheckOperands(instruction, firing)));
    for (const plan::Operand& input : instruction.inputs()) {
      const Extent extent = ExtentOf(input.buffer(), firing);
      RETURN_IF_ERROR(
          memories_[extent.memory].Read(extent.begin, extent.end, ContentOf(input.buffer(), firing), access));
    }
    if (instruction.kind() == Instruction::ALL_REDUCE) {
      // It also changes the padding between its tensors.
      const Extent first = ExtentOf(instruction.inputs(0).buffer(), firing);
      RETURN_IF_ERROR(memories_[first.memory].Write(first.begin, first.begin + SpanBytes(plan_, instruction),
                                                    {}, access));
    }
    for (const int buffer : WrittenBy(instruction)) RETURN_IF_ERROR(Write(buffer, firing, access));
    return absl::OkStatus();
  }

 private:
  static std::vector<int> WrittenBy(const Instruction& instruction) {
    std::vector<int> buffers;
    for (const plan::Operand& output : instruction.outputs()) buffers.push_back(output.buffer());
    if (instruction.has_workspace()) buffers.push_back(instruction.workspace());
    return buffers;
  }

  const plan::Variable& VariableOf(const Buffer& buffer) const {
    return plan_.variables(static_cast<int>(buffer.offset()));
  }

  Extent ExtentOf(int index, int firing) const {
    const Buffer& buffer = plan_.buffers(index);
    if (buffer.space() == Buffer::VARIABLE) {
      return {Buffer::Space_ARRAYSIZE + static_cast<int>(buffer.offset()), 0, buffer.bytes()};
    }
    if (buffer.space() == Buffer::CONSTANT)
      return {Buffer::Space_ARRAYSIZE + plan_.variables_size() + index, 0, buffer.bytes()};
    return {buffer.space(), OffsetOf(buffer, firing), OffsetOf(buffer, firing) + buffer.bytes()};
  }

  // What a step reads from a variable is what the step before wrote.
  Content ContentOf(int index, int firing) const {
    const Buffer& buffer = plan_.buffers(index);
    if (buffer.space() == Buffer::CONSTANT) return {index};
    if (buffer.space() != Buffer::VARIABLE || VariableOf(buffer).before().buffer() != index)
      return {index, firing};
    return VariableOf(buffer).has_after() ? Content{VariableOf(buffer).after(), firing - 1} : Content{index};
  }

  absl::Status Write(int buffer, int firing, const Access& access) {
    const Extent extent = ExtentOf(buffer, firing);
    return memories_[extent.memory].Write(extent.begin, extent.end, ContentOf(buffer, firing), access);
  }

  absl::Status CheckBounds(int index) const {
    const Buffer& buffer = plan_.buffers(index);
    if (buffer.space() == Buffer::VARIABLE) {
      if (buffer.bytes() == TypeOf(VariableOf(buffer).before()).bytes()) return absl::OkStatus();
      return Failed("buffer ", index, " is not the size of its variable ", VariableOf(buffer).name());
    }
    if (buffer.space() == Buffer::CONSTANT) return absl::OkStatus();
    const int64_t size = buffer.space() == Buffer::ARENA ? plan_.arena_bytes() : plan_.host_bytes();
    if (buffer.copies() < 1 || buffer.offset() < 0 || buffer.offset() % kBufferAlignment != 0 ||
        ExtentOf(index, buffer.copies() - 1).end > size) {
      return Failed("buffer ", index, " at ", buffer.offset(), " is unaligned, or outside its ", size,
                    " bytes");
    }
    return absl::OkStatus();
  }

  absl::Status CheckOperands(const Instruction& instruction, int firing) const {
    for (const auto* operands : {&instruction.inputs(), &instruction.outputs()}) {
      for (const plan::Operand& operand : *operands) {
        if (TypeOf(operand).bytes() != plan_.buffers(operand.buffer()).bytes()) {
          return Failed(ToString(TypeOf(operand)), " is not the size of buffer ", operand.buffer());
        }
      }
    }
    if (instruction.kind() == Instruction::ALL_REDUCE) return CheckBucket(instruction, firing);

    const std::vector<int> written = WrittenBy(instruction);
    for (int out = 0; out < std::ssize(written); ++out) {
      const Extent extent = ExtentOf(written[out], firing);
      for (int other = 0; other < out; ++other) {
        if (extent.Overlaps(ExtentOf(written[other], firing)))
          return Failed("buffers ", written[other], " and ", written[out], " overlap");
      }
      for (int in = 0; in < instruction.inputs_size(); ++in) {
        const Extent input = ExtentOf(instruction.inputs(in).buffer(), firing);
        if (extent.Overlaps(input) && !(extent == input && WorksInPlace(instruction, out, in))) {
          return Failed("buffer ", written[out], " overlaps its input, buffer ",
                        instruction.inputs(in).buffer());
        }
      }
    }
    return absl::OkStatus();
  }

  static bool WorksInPlace(const Instruction& instruction, size_t output, size_t input) {
    const OpDef* op = FindOp(instruction.op());
    if (op == nullptr || op->in_place == nullptr) return false;
    const KernelSpec spec = SpecOf(instruction);
    return std::ranges::any_of(op->in_place(spec), [&](InPlace pair) {
      return pair.output == output && pair.input == input && spec.inputs[input] == spec.outputs[output];
    });
  }

  absl::Status CheckBucket(const Instruction& instruction, int firing) const {
    Extent previous = ExtentOf(instruction.inputs(0).buffer(), firing);
    previous.end = previous.begin;
    for (int i = 0; i < instruction.inputs_size(); ++i) {
      const Extent extent = ExtentOf(instruction.inputs(i).buffer(), firing);
      if (extent != ExtentOf(instruction.outputs(i).buffer(), firing) || extent.memory != previous.memory ||
          extent.begin != RoundUp(previous.end, kBufferAlignment) ||
          instruction.inputs(i).dtype() != instruction.inputs(0).dtype()) {
        return Failed("its tensors must be in place, of one type and side by side, but number ", i,
                      " is not");
      }
      previous = extent;
    }
    return absl::OkStatus();
  }

  const Plan& plan_;
  std::vector<ShadowMemory> memories_;
};

// Fires a cycle's actors by the runtime's rules.
class CycleChecker {
 public:
  CycleChecker(const plan::Cycle& cycle, int firings, MemoryChecker& memory, std::deque<std::string>& names)
      : cycle_(cycle),
        firings_(firings),
        memory_(memory),
        names_(names),
        readers_(cycle.actors_size()),
        fired_(cycle.actors_size()) {
    for (int actor = 0; actor < cycle.actors_size(); ++actor) {
      lanes_[cycle.actors(actor).lane()].actors.push_back(actor);
      for (const int producer : cycle.actors(actor).producers()) readers_[producer].push_back(actor);
    }
  }

  // Starts from `clock`, and leaves it after all firings.
  absl::Status Run(LaneClock& clock) {
    for (LaneState& lane : lanes_) lane.clock = clock;
    for (bool progress = true; progress;) {
      progress = false;
      for (LaneState& lane : lanes_) {
        while (!Done(lane) && !Blocker(Next(lane))) {
          RETURN_IF_ERROR(Fire(lane));
          progress = true;
        }
      }
    }
    std::string waits;
    for (const LaneState& lane : lanes_) {
      Join(clock, lane.clock);
      if (Done(lane)) continue;
      absl::StrAppend(&waits, "; ", NameOfActor(Next(lane)), " waits for ",
                      NameOfActor(Blocker(Next(lane)).value_or(0)));
    }
    return waits.empty() ? absl::OkStatus() : Failed("deadlock", waits);
  }

 private:
  struct LaneState {
    std::vector<int> actors;
    size_t fired = 0;
    LaneClock clock{};
  };

  static void Join(LaneClock& clock, const LaneClock& other) {
    for (size_t lane = 0; lane < clock.size(); ++lane) clock[lane] = std::max(clock[lane], other[lane]);
  }

  bool Done(const LaneState& lane) const { return lane.fired == lane.actors.size() * firings_; }
  static int Next(const LaneState& lane) { return lane.actors[lane.fired % lane.actors.size()]; }
  std::string NameOfActor(int actor) const {
    return absl::StrCat("actor ", actor, " (", cycle_.actors(actor).name(), ")");
  }

  // The firings, as (actor, number), that the actor's next one comes after.
  std::vector<std::pair<int, int64_t>> Awaited(int actor) const {
    const int64_t firing = std::ssize(fired_[actor]);
    std::vector<std::pair<int, int64_t>> awaited;
    for (const int producer : cycle_.actors(actor).producers()) awaited.emplace_back(producer, firing);
    for (const int reader : readers_[actor]) {
      if (const int64_t freed = firing - cycle_.actors(actor).slots(); freed >= 0)
        awaited.emplace_back(reader, freed);
    }
    return awaited;
  }

  std::optional<int> Blocker(int actor) const {
    for (const auto& [other, firing] : Awaited(actor)) {
      if (std::ssize(fired_[other]) <= firing) return other;
    }
    return std::nullopt;
  }

  absl::Status Fire(LaneState& lane) {
    const int index = Next(lane);
    const plan::Actor& actor = cycle_.actors(index);
    const auto firing = static_cast<int>(fired_[index].size());
    for (const auto& [other, number] : Awaited(index)) Join(lane.clock, fired_[other][number]);
    ++lane.clock[actor.lane()];
    for (const Instruction& instruction : actor.instructions()) {
      names_.push_back(absl::StrCat(instruction.op(), instruction.origin().empty() ? "" : " of ",
                                    instruction.origin(), " in ", NameOfActor(index), " at firing ", firing));
      RETURN_IF_ERROR(memory_.Run(instruction, firing, {actor.lane(), lane.clock, names_.back()}));
    }
    fired_[index].push_back(lane.clock);
    ++lane.fired;
    return absl::OkStatus();
  }

  const plan::Cycle& cycle_;
  int firings_;
  MemoryChecker& memory_;
  std::deque<std::string>& names_;  // Keeps the texts that the memory refers to.
  std::array<LaneState, plan::Lane_ARRAYSIZE> lanes_;
  std::vector<std::vector<int>> readers_;
  std::vector<std::vector<LaneClock>> fired_;
};

absl::Status Simulate(const Plan& plan) {
  // Enough for every slot and every copy to be used a second time.
  int firings = 2;
  for (const Buffer& buffer : plan.buffers()) firings = std::max(firings, buffer.copies() + 1);
  for (const plan::Actor& actor : plan.step().actors()) firings = std::max(firings, actor.slots() + 1);

  std::deque<std::string> names;
  MemoryChecker memory(plan);
  LaneClock clock{};
  RETURN_IF_ERROR(memory.Start());
  RETURN_IF_ERROR(CycleChecker(plan.once(), 1, memory, names).Run(clock));
  return CycleChecker(plan.step(), firings, memory, names).Run(clock);
}

// Axes of size 1 do not affect where elements are, and ranks may order them differently.
std::string DescribeMemory(const plan::Operand& operand) {
  std::string text(NameOf(TypeOf(operand).dtype));
  for (const int64_t axis : operand.order()) {
    const int64_t size = operand.shape(static_cast<int>(axis));
    if (size != 1) absl::StrAppend(&text, ":", axis, "=", size);
  }
  return text;
}

}  // namespace

absl::Status CheckPlan(const Plan& plan) {
  return Annotate(absl::StrCat("the plan of rank ", plan.rank(), " is unsafe"), Simulate(plan));
}

std::vector<std::string> ListCollectives(const Plan& plan) {
  std::vector<std::string> lines;
  const auto describe = [](std::string* out, const plan::Operand& operand) {
    out->append(DescribeMemory(operand));
  };
  for (const plan::Cycle* cycle : {&plan.once(), &plan.step()}) {
    for (const plan::Actor& actor : cycle->actors()) {
      for (const Instruction& instruction : actor.instructions()) {
        if (instruction.kind() != Instruction::ALL_REDUCE) continue;
        lines.push_back(absl::StrCat(cycle == &plan.once() ? "once " : "", instruction.op(), " on lane ",
                                     NameOf(actor.lane()), " of ",
                                     absl::StrJoin(instruction.inputs(), " ", describe)));
      }
    }
  }
  return lines;
}

absl::Status CheckCollectivesMatch(const Plan& a, const Plan& b) {
  const std::vector<std::string> of_a = ListCollectives(a);
  const std::vector<std::string> of_b = ListCollectives(b);
  const auto [in_a, in_b] = std::ranges::mismatch(of_a, of_b);
  if (in_a == of_a.end() && in_b == of_b.end()) return absl::OkStatus();
  return Failed("collective ", in_a - of_a.begin(), " differs: rank ", a.rank(), " has ",
                in_a == of_a.end() ? "none" : *in_a, "; rank ", b.rank(), " has ",
                in_b == of_b.end() ? "none" : *in_b);
}

}  // namespace sluice
