// Memory is planned along the order of the actors in their list. That order is safe although collectives
// run beside the kernels: a collective's memory stays alive until a kernel that waits for it has read it.
#include <algorithm>
#include <limits>

#include "scheduler/plan_passes.h"
#include "scheduler/storage.h"

namespace sluice {
namespace {

using plan::Buffer;
using plan::Instruction;

constexpr int kForever = std::numeric_limits<int>::max();

int64_t Footprint(const Buffer& buffer) {
  return buffer.copies() * RoundUp(buffer.bytes(), kBufferAlignment);
}

// Memory that is placed as a whole: a buffer and those written over it, or a bucket.
struct Block {
  Buffer::Space space = Buffer::ARENA;
  int64_t bytes = 0;
  int first = 0;  // The positions of instructions, both included.
  int last = 0;
  bool bucket = false;
  int64_t offset = 0;
};

class MemoryPlanner {
 public:
  MemoryPlanner(Plan& plan, bool reuse)
      : plan_(plan), reuse_(reuse), last_use_(plan.buffers_size()), homes_(plan.buffers_size()) {
    for (const plan::Cycle* cycle : {&plan.once(), &plan.step()}) {
      for (const plan::Actor& actor : cycle->actors()) {
        for (const Instruction& instruction : actor.instructions()) sequence_.push_back(&instruction);
      }
    }
  }

  void Run() {
    for (int position = 0; position < std::ssize(sequence_); ++position) {
      const Instruction& instruction = *sequence_[position];
      for (const plan::Operand& input : instruction.inputs()) last_use_[input.buffer()] = position;
      if (instruction.kind() == Instruction::ALL_REDUCE) MakeBucket(instruction);
    }
    for (int position = 0; position < std::ssize(sequence_); ++position) SettleOutputs(position);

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

  bool IsTransient(int buffer) const {
    return plan_.buffers(buffer).space() == Buffer::ARENA && plan_.buffers(buffer).copies() == 1;
  }

  // The kernels write straight into the bucket, so nothing is copied to send it.
  void MakeBucket(const Instruction& collective) {
    Block block{.first = kForever, .bucket = true};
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
      blocks_.push_back({.space = info.space(), .bytes = Footprint(info), .first = position});
    }
    Block& block = blocks_[homes_[buffer].block];
    const bool shared = reuse_ && IsTransient(buffer);
    block.first = shared ? std::min(block.first, position) : 0;
    block.last = shared ? std::max({block.last, position, last_use_[buffer]}) : kForever;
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
          last_use_[input] != position || blocks_[homes_[input].block].bucket ||
          std::ranges::count(taken, input) > 0) {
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

  // Largest first, each in the lowest gap among the blocks that are alive with it. Returns the size.
  int64_t Pack(Buffer::Space space) {
    std::vector<Block*> by_size;
    for (Block& block : blocks_) {
      if (block.space == space && block.bytes > 0) by_size.push_back(&block);
    }
    std::ranges::stable_sort(by_size, std::greater(), &Block::bytes);
    std::vector<const Block*> by_offset;
    int64_t size = 0;
    for (Block* block : by_size) {
      for (const Block* other : by_offset) {
        if (other->last < block->first || block->last < other->first) continue;
        if (block->offset + block->bytes <= other->offset) break;
        block->offset = std::max(block->offset, other->offset + other->bytes);
      }
      by_offset.insert(std::ranges::upper_bound(by_offset, block->offset, {}, &Block::offset), block);
      size = std::max(size, block->offset + block->bytes);
    }
    return size;
  }

  Plan& plan_;
  bool reuse_;
  std::vector<const Instruction*> sequence_;
  std::vector<int> last_use_;
  std::vector<Home> homes_;
  std::vector<Block> blocks_;
};

}  // namespace

void PlanMemory(Plan& plan, bool reuse) { MemoryPlanner(plan, reuse).Run(); }

}  // namespace sluice
