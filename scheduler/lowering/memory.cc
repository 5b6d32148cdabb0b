// Memory is planned along the order of the actors in their list. That order is safe although collectives run
// beside the kernels: a collective waits for the kernels before it, and keeps its memory until a later one
// waits for it.
#include <algorithm>
#include <map>

#include "core/ops/collectives.h"
#include "scheduler/lowering/plan_passes.h"
#include "scheduler/lowering/storage.h"

namespace sluice {
namespace {

using plan::Buffer;
using plan::Instruction;

// Memory that is placed as a whole: a buffer and those written over it, or a bucket.
struct Block : Lifetime {
  Buffer::Space space = Buffer::ARENA;
  bool bucket = false;
  int64_t offset = 0;
};

class MemoryPlanner {
 public:
  MemoryPlanner(Plan& plan, bool reuse)
      : plan_(plan),
        reuse_(reuse),
        last_use_(plan.buffers_size()),
        sent_until_(plan.buffers_size(), -1),
        homes_(plan.buffers_size()) {
    for (const plan::Cycle* cycle : {&plan.once(), &plan.step()}) ListInstructions(*cycle);
  }

  void Run() {
    for (const Instruction* instruction : sequence_) {
      if (instruction->kind() == Instruction::ALL_REDUCE) MakeBucket(*instruction);
    }
    for (int position = 0; position < std::ssize(sequence_); ++position) SettleOutputs(position);

    plan_.set_gathered_bytes(PeakOfGathered());
    plan_.set_arena_bytes(Pack(Buffer::ARENA));
    plan_.set_host_bytes(Pack(Buffer::HOST));
    for (int buffer = 0; buffer < plan_.buffers_size(); ++buffer) {
      const Home home = homes_[buffer];
      if (home.block >= 0)
        plan_.mutable_buffers(buffer)->set_offset(blocks_[home.block].offset + home.offset);
    }
  }

 private:
  struct Home {
    int block = -1;
    int64_t offset = 0;
  };

  int last_position() const { return static_cast<int>(sequence_.size()) - 1; }

  void ListInstructions(const plan::Cycle& cycle) {
    std::map<int, const Instruction*> running;  // By actor.
    for (int index = 0; index < cycle.actors_size(); ++index) {
      const plan::Actor& actor = cycle.actors(index);
      for (const int producer : actor.producers()) {
        if (actor.lane() != plan::COMPUTE || !running.contains(producer)) continue;
        for (; !running.empty() && running.begin()->first <= producer; running.erase(running.begin())) {
          const Instruction& ended = *running.begin()->second;
          for (const plan::Operand& input : ended.inputs()) sent_until_[input.buffer()] = last_position();
          KeepAlive(ended.inputs());
          KeepAlive(ended.outputs());
        }
      }
      for (const Instruction& instruction : actor.instructions()) {
        sequence_.push_back(&instruction);
        KeepAlive(instruction.inputs());
        if (IsCollective(instruction)) running[index] = &instruction;
      }
    }
  }

  void KeepAlive(const google::protobuf::RepeatedPtrField<plan::Operand>& operands) {
    for (const plan::Operand& operand : operands) last_use_[operand.buffer()] = last_position();
  }

  int64_t PeakOfGathered() const {
    std::map<int, int64_t> changes;
    for (int position = 0; position < std::ssize(sequence_); ++position) {
      const Instruction& instruction = *sequence_[position];
      if (instruction.kind() != Instruction::ALL_GATHER ||
          !SpecOf(instruction).attrs.As<ops::CollectiveAttrs>().weights)
        continue;
      for (const plan::Operand& output : instruction.outputs()) {
        changes[position] += Footprint(plan_.buffers(output.buffer()));
        changes[last_use_[output.buffer()] + 1] -= Footprint(plan_.buffers(output.buffer()));
      }
    }
    int64_t peak = 0;
    for (int64_t held = 0; const auto& [position, change] : changes) peak = std::max(peak, held += change);
    return peak;
  }

  bool IsTransient(int buffer) const {
    return plan_.buffers(buffer).space() == Buffer::ARENA && !IsSlot(plan_.buffers(buffer));
  }

  // The kernels write straight into the bucket, so nothing is copied to send it.
  void MakeBucket(const Instruction& collective) {
    Block block{{.first = last_position()}, Buffer::ARENA, /*bucket=*/true};
    for (int i = 0; i < collective.inputs_size(); ++i) {
      const int input = collective.inputs(i).buffer();
      homes_[input] =
          homes_[collective.outputs(i).buffer()] = {static_cast<int>(blocks_.size()), block.bytes};
      block.bytes += Footprint(plan_.buffers(input));
    }
    blocks_.push_back(block);
  }

  // Gives the buffer a block of its own if it has none, and keeps that block alive for it.
  void Settle(int buffer, int position) {
    const Buffer& info = plan_.buffers(buffer);
    if (homes_[buffer].block < 0) {
      homes_[buffer].block = static_cast<int>(blocks_.size());
      blocks_.push_back({{.bytes = Footprint(info), .first = position}, info.space()});
    }
    Block& block = blocks_[homes_[buffer].block];
    const bool shared = reuse_ && IsTransient(buffer);
    block.first = shared ? std::min(block.first, position) : 0;
    block.last = shared ? std::max({block.last, position, last_use_[buffer]}) : last_position();
  }

  void SettleOutputs(int position) {
    const Instruction& instruction = *sequence_[position];
    if (reuse_ && instruction.kind() == Instruction::KERNEL) OverwriteDyingInputs(position);
    for (const plan::Operand& output : instruction.outputs()) {
      const Buffer::Space space = plan_.buffers(output.buffer()).space();
      if (space == Buffer::ARENA || space == Buffer::HOST) Settle(output.buffer(), position);
    }
    if (instruction.has_workspace()) Settle(instruction.workspace(), position);
  }

  void OverwriteDyingInputs(int position) {
    const Instruction& instruction = *sequence_[position];
    const OpDef& op = *FindOp(instruction.op());
    if (op.in_place == nullptr) return;
    const KernelSpec spec = SpecOf(instruction);
    std::vector<int> taken;
    for (const InPlace pair : op.in_place(spec)) {
      const int output = instruction.outputs(static_cast<int>(pair.output)).buffer();
      const int input = instruction.inputs(static_cast<int>(pair.input)).buffer();
      if (!IsTransient(output) || !IsTransient(input) || homes_[output].block >= 0 ||
          last_use_[input] != position || sent_until_[input] == position ||
          blocks_[homes_[input].block].bucket || std::ranges::count(taken, input) > 0) {
        continue;
      }
      std::vector<size_t> operands;
      for (int i = 0; i < instruction.inputs_size(); ++i) {
        if (instruction.inputs(i).buffer() == input) operands.push_back(i);
      }
      if (!MayOverwrite(op, spec, pair.output, operands)) continue;
      homes_[output] = homes_[input];
      taken.push_back(input);
    }
  }

  // Returns the space's size.
  int64_t Pack(Buffer::Space space) {
    std::vector<Block*> blocks;
    std::vector<Lifetime> lifetimes;
    for (Block& block : blocks_) {
      if (block.space != space) continue;
      blocks.push_back(&block);
      lifetimes.push_back({block.bytes, block.first, block.last});
    }
    const std::vector<int64_t> offsets = PackLifetimes(lifetimes);
    int64_t size = 0;
    for (size_t i = 0; i < blocks.size(); ++i) {
      blocks[i]->offset = offsets[i];
      size = std::max(size, offsets[i] + blocks[i]->bytes);
    }
    return size;
  }

  Plan& plan_;
  bool reuse_;
  std::vector<const Instruction*> sequence_;
  std::vector<int> last_use_;
  std::vector<int> sent_until_;  // The last position at which a collective may be reading it.
  std::vector<Home> homes_;
  std::vector<Block> blocks_;
};

}  // namespace

void PlanMemory(Plan& plan, bool reuse) { MemoryPlanner(plan, reuse).Run(); }

}  // namespace sluice
