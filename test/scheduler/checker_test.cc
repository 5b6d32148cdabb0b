// Each test plants one fault in a sound plan.
#include "scheduler/checker.h"

#include <algorithm>

#include "test/scheduler/small_graph.h"

namespace sluice::test {
namespace {

class Checker : public SmallGraph {
 protected:
  void SetUp() override {
    TrainChain(4, 256);
    plan_ = Compile(2);
  }

  plan::Actor& Actor(plan::Lane lane, int skip = 0) {
    return *std::ranges::find_if(*plan_.mutable_step()->mutable_actors(), [&](const plan::Actor& actor) {
      return actor.lane() == lane && skip-- == 0;
    });
  }
  plan::Instruction& MatMul(int skip) {
    return *std::ranges::find_if(
        *Actor(plan::COMPUTE).mutable_instructions(),
        [&](const plan::Instruction& each) { return each.op() == "matmul" && skip-- == 0; });
  }
  plan::Buffer& Buffer(const plan::Operand& operand) { return *plan_.mutable_buffers(operand.buffer()); }

  testing::AssertionResult Finds(std::string_view fault) const {
    const absl::Status status = CheckPlan(plan_);
    return testing::AssertionResult(status.message().find(fault) != std::string::npos) << status;
  }

  Plan plan_;
};

TEST_F(Checker, FindsACycleOfWaits) {
  Actor(plan::COMPUTE).add_producers(plan_.step().actors_size() - 1);
  EXPECT_TRUE(Finds("deadlock"));
  EXPECT_TRUE(Finds("waits for actor"));
}

TEST_F(Checker, FindsAnActorWithNoSlot) {
  Actor(plan::LOADER).set_slots(0);
  EXPECT_TRUE(Finds("deadlock"));
}

TEST_F(Checker, FindsAMissingWait) {
  Actor(plan::COLLECTIVES).clear_producers();
  EXPECT_TRUE(Finds("all_reduce"));
  EXPECT_TRUE(Finds("without waiting for"));
}

TEST_F(Checker, FindsMoreSlotsThanCopies) {
  Actor(plan::LOADER).set_slots(3);
  EXPECT_TRUE(Finds("load in actor 0"));
}

TEST_F(Checker, FindsTooFewCopies) {
  Buffer(Actor(plan::COPY_OUT).instructions(0).outputs(0)).set_copies(1);
  EXPECT_TRUE(Finds("consume"));
}

TEST_F(Checker, FindsALiveBufferOverwritten) {
  Buffer(MatMul(3).outputs(0)).set_offset(Buffer(MatMul(1).inputs(0)).offset());
  EXPECT_TRUE(Finds("but its memory holds buffer"));
}

TEST_F(Checker, FindsAKernelWritingOverItsOwnInput) {
  plan_.mutable_buffers(MatMul(1).workspace())->set_offset(Buffer(MatMul(1).inputs(0)).offset());
  EXPECT_TRUE(Finds("overlaps its input"));
}

TEST_F(Checker, FindsAVariableReadAfterItsUpdate) {
  // The step count is updated first of all.
  auto& instructions = *Actor(plan::COMPUTE).mutable_instructions();
  const auto update = std::ranges::find_if(instructions, [&](const plan::Instruction& each) {
    return Buffer(each.outputs(0)).space() == plan::Buffer::VARIABLE;
  });
  instructions.Add(plan::Instruction(*update));
  EXPECT_TRUE(Finds("but its memory holds buffer"));
}

TEST_F(Checker, FindsABufferOutsideTheArena) {
  plan_.set_arena_bytes(plan_.arena_bytes() - 256);
  EXPECT_TRUE(Finds("outside"));
}

TEST_F(Checker, FindsABucketThatIsNotInPlace) {
  plan::Buffer& result = Buffer(Actor(plan::COLLECTIVES).instructions(0).outputs(0));
  result.set_offset(result.offset() == 0 ? 256 : 0);
  EXPECT_TRUE(Finds("side by side"));
}

TEST_F(Checker, FindsCollectivesThatDiffer) {
  const Plan other = Compile(2, 1);
  EXPECT_EQ(CheckCollectivesMatch(plan_, other), absl::OkStatus());
  Actor(plan::COLLECTIVES).mutable_instructions(0)->Swap(Actor(plan::COLLECTIVES, 1).mutable_instructions(0));
  EXPECT_TRUE(CheckCollectivesMatch(plan_, other)
                  .message()
                  .starts_with("collective 0 differs: rank 0 has all_reduce"));
}

}  // namespace
}  // namespace sluice::test
