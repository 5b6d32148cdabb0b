// Each test plants one fault in a sound plan.
#include "scheduler/check/checker.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "core/ops/collectives.h"
#include "scheduler/check/conversation.h"
#include "test/scheduler/small_graph.h"

namespace sluice::test {
namespace {

testing::AssertionResult Says(const absl::Status& status, std::string_view text) {
  return testing::AssertionResult(status.message().find(text) != std::string::npos) << status;
}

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

  testing::AssertionResult Finds(std::string_view fault) const { return Says(CheckPlan(plan_), fault); }

  Plan plan_;
};

TEST_F(Checker, FindsACycleOfWaits) {
  Actor(plan::COMPUTE).add_producers(plan_.step().actors_size() - 1);
  EXPECT_TRUE(Finds("deadlock"));
  EXPECT_TRUE(Finds("waits for a slot to be filled by actor"));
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
  // Repeats the last update.
  const auto tasks = std::ranges::count(plan_.step().actors(), plan::COMPUTE, &plan::Actor::lane);
  auto& instructions = *Actor(plan::COMPUTE, static_cast<int>(tasks) - 1).mutable_instructions();
  const auto update =
      std::find_if(instructions.rbegin(), instructions.rend(), [&](const plan::Instruction& each) {
        return Buffer(each.outputs(0)).space() == plan::Buffer::VARIABLE;
      });
  ASSERT_NE(update, instructions.rend());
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

TEST_F(Checker, FindsBucketsThatDiffer) {
  const Conversation other = ConversationOf(Compile(2, 1));
  const auto check = [&] { return CheckConversations(std::vector{ConversationOf(plan_), other}); };
  EXPECT_EQ(check(), absl::OkStatus());
  *Actor(plan::COLLECTIVES).mutable_instructions(0)->add_inputs() = MakeOperand(0, {DType::kF32, {3}});
  EXPECT_TRUE(
      Says(check(), "collective 0 in the data group of rank 0 does not match: rank 0 has all_reduce"));
}

TensorType F32(const Shape& shape, const Shape& order = {}) { return {DType::kF32, shape, Layout(order)}; }

// Writes a plan in which each collective is an actor that reads constants. The first has the origin "line 0".
class Script {
 public:
  Script(const Mesh& mesh, int rank) {
    plan_.set_rank(rank);
    for (const Mesh::Axis& axis : mesh.axes()) plan_.add_mesh(axis.size);
  }

  Script& Gather(size_t axis, const TensorType& part, const TensorType& whole, int64_t blocks) {
    return Add(plan::Instruction::ALL_GATHER, "all_gather", axis, Cut(whole, blocks), {part}, {whole});
  }
  Script& Scatter(size_t axis, const TensorType& whole, const TensorType& part, int64_t blocks) {
    return Add(plan::Instruction::REDUCE_SCATTER, "reduce_scatter", axis, Cut(whole, blocks), {whole},
               {part});
  }
  Script& Exchange(size_t axis, const Shape& to, const Shape& from, int64_t size = 4) {
    const ops::ExchangeAttrs attrs{.to = to, .from = from, .shapes = Shape(from.size(), size)};
    return Add(plan::Instruction::EXCHANGE, "exchange", axis, attrs, std::vector(to.size(), F32({size})),
               std::vector(from.size(), F32({size})));
  }
  Script& Send(int64_t stage, int64_t size = 4) { return Exchange(kStageAxis, {stage}, {}, size); }
  Script& Receive(int64_t stage, int64_t size = 4) { return Exchange(kStageAxis, {}, {stage}, size); }

  Plan Finish() const {
    Plan plan = plan_;
    plan::Actor& consumer = AddActor(plan, "consume", plan::CONSUMER);
    for (int actor = 0; actor + 1 < plan.step().actors_size(); ++actor) consumer.add_producers(actor);
    return plan;
  }

 private:
  static Attrs Cut(const TensorType& whole, int64_t blocks) {
    return ops::CollectiveAttrs{.axes = {0}, .blocks = {blocks}, .units = {whole.shape[0] / blocks}};
  }

  static plan::Actor& AddActor(Plan& plan, const std::string& name, plan::Lane lane) {
    plan::Actor& actor = *plan.mutable_step()->add_actors();
    actor.set_name(name);
    actor.set_lane(lane);
    actor.set_slots(1);
    return actor;
  }

  plan::Operand AddBuffer(const TensorType& type, bool constant) {
    plan::Buffer& buffer = *plan_.add_buffers();
    buffer.set_bytes(type.bytes());
    buffer.set_copies(1);
    if (constant) {
      buffer.set_space(plan::Buffer::CONSTANT);
      buffer.set_literal("");
    } else {
      buffer.set_offset(plan_.arena_bytes());
      plan_.set_arena_bytes(buffer.offset() + RoundUp(type.bytes(), kBufferAlignment));
    }
    return MakeOperand(plan_.buffers_size() - 1, type);
  }

  Script& Add(plan::Instruction::Kind kind, const std::string& op, size_t axis, Attrs attrs,
              const std::vector<TensorType>& inputs, const std::vector<TensorType>& outputs) {
    plan::Instruction& instruction = *AddActor(plan_, op, plan::COLLECTIVES).add_instructions();
    instruction.set_kind(kind);
    instruction.set_origin(absl::StrCat("line ", plan_.step().actors_size() - 1));
    attrs.As<ops::RankGroup>().mesh_axis = axis;
    SetOp(instruction, *FindOp(op), attrs);
    for (const TensorType& type : inputs) *instruction.add_inputs() = AddBuffer(type, true);
    for (const TensorType& type : outputs) *instruction.add_outputs() = AddBuffer(type, false);
    return *this;
  }

  Plan plan_;
};

// Three stages, each of two ranks.
Script Rank(int rank) { return {Mesh::Of(1, 3, 2, 1), rank}; }

absl::Status CheckTogether(const std::vector<Script>& scripts) {
  std::vector<Conversation> conversations;
  for (const Script& script : scripts) {
    EXPECT_EQ(CheckPlan(script.Finish()), absl::OkStatus());
    conversations.push_back(ConversationOf(script.Finish()));
  }
  return CheckConversations(conversations);
}

TEST(CheckerOnScripts, PrintsOnlyTheCycleOfADeadlock) {
  Plan plan = Rank(0).Send(1).Send(1).Send(1).Finish();
  // The consumer is stuck as well, but nothing waits for it.
  plan.mutable_step()->mutable_actors(1)->add_producers(2);
  EXPECT_EQ(
      CheckPlan(plan).message(),
      "the plan of rank 0 is unsafe: deadlock: actor 1 (exchange) at line 1 waits for a slot to be filled "
      "by actor 2 (exchange) at line 2, which is on its lane behind actor 1 (exchange) at line 1");
}

TEST(CheckerOnScripts, PrintsThePairOfAnOverlap) {
  Plan plan = Rank(0).Exchange(kStageAxis, {}, {1, 2}).Finish();
  plan.mutable_buffers(1)->set_offset(0);
  EXPECT_TRUE(Says(CheckPlan(plan), "buffer 0 (16 bytes at 0) overlaps buffer 1 (16 bytes at 0)"));

  plan = Rank(0).Receive(1).Receive(1).Send(1).Finish();
  plan.mutable_step()->mutable_actors(2)->mutable_instructions(0)->mutable_inputs(0)->set_buffer(0);
  EXPECT_EQ(CheckPlan(plan), absl::OkStatus());
  plan.mutable_buffers(1)->set_offset(0);
  EXPECT_TRUE(
      Says(CheckPlan(plan),
           "exchange of line 2 in actor 2 (exchange) at firing 0: it reads buffer 0 (16 bytes at 0), but "
           "its memory holds buffer 1 (16 bytes at 0) from exchange of line 1"));
}

TEST(CheckerOnScripts, FindsAGatherIntoItsOwnInput) {
  Plan plan = Rank(0).Receive(1).Gather(kDataAxis, F32({4}), F32({8}), 2).Finish();
  plan.mutable_step()->mutable_actors(1)->mutable_instructions(0)->mutable_inputs(0)->set_buffer(0);
  plan.mutable_buffers(2)->set_offset(0);
  EXPECT_TRUE(Says(CheckPlan(plan), "buffer 2 (32 bytes at 0) overlaps its input, buffer 0"));
}

TEST(CheckerOnScripts, FindsASendThatOutlastsItsStep) {
  Plan plan = Rank(0).Send(1).Send(1).Finish();
  plan.mutable_step()->mutable_actors(2)->mutable_producers()->RemoveLast();
  EXPECT_TRUE(Says(CheckPlan(plan), "the consumer does not wait for actor 1"));
}

TEST(CheckerOnScripts, FindsOperandsThatBelieTheAttributes) {
  const TensorType flags{DType::kBool, {2}};
  const std::pair<Script, const char*> cases[] = {
      {Rank(1).Gather(kDataAxis, F32({2, 5}), F32({3, 5}), 3), "with 1 and 3 entries"},
      {Rank(0).Scatter(kDataAxis, F32({4, 5}), F32({2, 6}), 2), "must differ only on axis 0"},
      {Rank(0).Scatter(kDataAxis, F32({4, 5}, {1, 0}), F32({2, 5}, {1, 0}), 2), "is not one stretch"},
      {Rank(0).Gather(kDataAxis, F32({1, 2, 3}, {0, 2, 1}), F32({2, 2, 3}), 2), "is not one stretch"},
      {Rank(0).Scatter(kDataAxis, flags, flags, 1), "cannot sum bool[2]"},
      {Rank(0).Send(3), "distinct peers below 3, not [3]"},
      {Rank(0).Exchange(kStageAxis, {}, {1, 1}), "distinct peers below 3, not [1,1]"},
      {Rank(0).Exchange(kTensorAxis, {0}, {0}), "no other ranks on axis 5"}};
  for (const auto& [script, fault] : cases) EXPECT_TRUE(Says(CheckPlan(script.Finish()), fault)) << fault;
}

// Forward and backward through the stages, and then each stage's own gather, of which one rank has no part.
std::vector<Script> Pipeline() {
  std::vector<Script> scripts;
  for (int rank = 0; rank < 6; ++rank) {
    const int stage = rank / 2;
    Script& script = scripts.emplace_back(Rank(rank));
    if (stage > 0) script.Receive(stage - 1);
    if (stage < 2) script.Send(stage + 1).Receive(stage + 1);
    if (stage > 0) script.Send(stage - 1);
    // The order of an axis of size 1 means nothing.
    const Shape order = rank % 2 == 0 ? Shape{0, 1} : Shape{1, 0};
    script.Gather(kDataAxis, F32({1 - rank % 2, 2 + stage}), F32({1, 2 + stage}, order), 1);
  }
  return scripts;
}

absl::Status CheckHashes(const std::vector<Script>& scripts) {
  std::vector<std::string> digests;
  digests.reserve(scripts.size());
  for (const Script& script : scripts) digests.push_back(DigestOf(ConversationOf(script.Finish())));
  return CheckDigests(digests);
}

TEST(Conversations, AnyRanksOfASoundPipelineFitTogether) {
  const std::vector<Script> all = Pipeline();
  for (unsigned chosen = 0; chosen < 64; ++chosen) {
    std::vector<Script> some;
    for (unsigned rank = 0; rank < 6; ++rank) {
      if ((chosen >> rank & 1) != 0) some.push_back(all[rank]);
    }
    EXPECT_EQ(CheckTogether(some), absl::OkStatus()) << chosen;
  }
  EXPECT_EQ(CheckHashes(all), absl::OkStatus());
}

TEST(Conversations, PrintTheMismatchedPair) {
  std::vector<Script> scripts = Pipeline();
  scripts[2].Scatter(kDataAxis, F32({2, 3, 4}), F32({1, 3, 4}), 2);
  EXPECT_TRUE(Says(CheckTogether(scripts), "at line 5; rank 3 has none"));
  scripts[3].Scatter(kDataAxis, F32({2, 3, 4}, {0, 2, 1}), F32({1, 3, 4}, {0, 2, 1}), 2);
  EXPECT_TRUE(Says(CheckTogether(scripts),
                   "collective 1 in the data group of rank 2 does not match: "
                   "rank 2 has reduce_scatter of f32[2,3,4] in 2 blocks at line 5; "
                   "rank 3 has reduce_scatter of f32[2,3,4]{0,2,1} in 2 blocks at line 5"));
  EXPECT_TRUE(
      Says(CheckHashes(scripts), "ranks 2 and 3 disagree on the collectives in the data group of rank 2"));
}

TEST(Conversations, FindASendWithoutItsReceive) {
  std::vector<Script> scripts = Pipeline();
  scripts[5].Send(0, 8);
  EXPECT_TRUE(Says(CheckTogether(scripts), "rank 5 has send of f32[8] to rank 1 at line 3; rank 1 has none"));
  EXPECT_TRUE(Says(CheckHashes(scripts), "rank 5 expects messages from rank 5 to rank 1"));
  scripts[1].Receive(2, 9);
  EXPECT_TRUE(Says(CheckTogether(scripts), "; rank 1 has receive of f32[9] from rank 5 at line 3"));
  EXPECT_TRUE(Says(CheckHashes(scripts), "ranks 1 and 5 disagree on the messages from rank 5 to rank 1"));
}

TEST(Conversations, ASendWaitsForItsReceive) {
  EXPECT_EQ(CheckTogether({Rank(0).Send(1).Receive(1), Rank(2).Send(0).Receive(0)}).message(),
            "the ranks' plans do not fit together: deadlock: "
            "rank 0 waits for rank 2 in its send of f32[4] to rank 2 at line 0; "
            "rank 2 waits for rank 0 in its send of f32[4] to rank 0 at line 0");
  EXPECT_EQ(CheckTogether({Rank(0).Exchange(kStageAxis, {0, 1}, {0, 1}), Rank(2).Send(0).Receive(0)}),
            absl::OkStatus());
}

TEST(Conversations, FindACycleThroughTwoAxes) {
  const auto gather = [](Script& script) -> Script& {
    return script.Gather(kDataAxis, F32({1}), F32({2}), 2);
  };
  std::vector<Script> scripts{Rank(0), Rank(1), Rank(2), Rank(3), Rank(4)};
  gather(scripts[0].Send(1));
  gather(scripts[1]).Receive(1);
  gather(scripts[2]).Receive(0).Send(2);
  gather(scripts[3].Send(0));
  scripts[4].Receive(1);  // It is stuck too, but outside the cycle.
  const absl::Status status = CheckTogether(scripts);
  for (const char* wait :
       {"rank 0 waits for rank 2 in its send", "rank 2 waits for rank 3 in its all_gather",
        "rank 3 waits for rank 1 in its send", "rank 1 waits for rank 0 in its all_gather"}) {
    EXPECT_TRUE(Says(status, wait));
  }
  EXPECT_FALSE(Says(status, "rank 4"));
}

}  // namespace
}  // namespace sluice::test
