// The runtime on real plans, over a device whose kernels and collectives do what each test says. Overlap is
// shown by making one lane wait for another, which could never end without it.
#include "actor/executor.h"

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "actor/trace.h"
#include "comm/control/peers.h"
#include "core/base/status.h"
#include "core/ops/collectives.h"
#include "core/ops/ops.h"
#include "test/actor/trace_check.h"
#include "test/scheduler/small_graph.h"

namespace sluice::test {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
using Hook = std::function<absl::Status()>;

absl::Status Nothing() { return absl::OkStatus(); }

// Gives up after a time that only a broken runtime reaches.
absl::Status Until(const std::function<bool()>& condition) {
  for (const auto end = std::chrono::steady_clock::now() + 20s; !condition();
       std::this_thread::sleep_for(100us)) {
    if (std::chrono::steady_clock::now() > end) return Failed("gave up waiting");
  }
  return absl::OkStatus();
}

// One class plays every part, and does at once whatever it is asked.
class Puppet : public Device, public Stream, public Event, public Kernel, public Communicator {
 public:
  struct Script {
    Hook on_matmul = Nothing;
    Hook on_copy = Nothing;
    Hook on_collective = Nothing;
    std::atomic<int> resources_made = 0;
    std::atomic<bool> aborted = false;
    // Like a GPU's collective that never ends: it is launched, and no event after it is ever done.
    bool collectives_hang = false;
  };

  explicit Puppet(Script& script, bool matmul = false) : script_(script), matmul_(matmul) {}

  const Target& target() const override { return target_; }
  std::string Describe() const override { return "puppet"; }
  int64_t AvailableBytes() const override { return int64_t{1} << 30; }
  absl::Status AttachThread() override { return absl::OkStatus(); }
  absl::StatusOr<Memory> Allocate(int64_t bytes, MemoryKind /*kind*/) override {
    ++script_.resources_made;
    return Memory(std::calloc(bytes + 1, 1), std::free);
  }
  absl::StatusOr<std::unique_ptr<Stream>> CreateStream() override { return Make(false); }
  absl::StatusOr<std::unique_ptr<Event>> CreateEvent(bool /*timed*/) override { return Make(false); }
  absl::StatusOr<std::unique_ptr<Kernel>> Prepare(const KernelSpec& spec, Stream& /*stream*/) override {
    return Make(spec.op == &ops::kMatMul);
  }

  absl::Status Copy(void* destination, const void* source, int64_t bytes) override {
    std::memcpy(destination, source, bytes);
    return script_.on_copy();
  }
  absl::Status Record(Event& event) override {
    dynamic_cast<Puppet&>(event).stuck_ = stuck_.load();
    return absl::OkStatus();
  }
  absl::Status Wait(Event& event) override {
    if (dynamic_cast<Puppet&>(event).stuck_) stuck_ = true;
    return absl::OkStatus();
  }
  absl::Status Synchronize() override { return absl::OkStatus(); }
  void* native_handle() override { return nullptr; }
  absl::StatusOr<bool> Done() override { return !stuck_; }
  absl::StatusOr<double> SecondsSince(const Event& /*earlier*/) override { return 0; }

  // Passes its first input's first float on, so that a test can follow a batch through the plan.
  absl::Status Launch(Stream& /*stream*/, const KernelArgs& args) override {
    if (!args.inputs.empty()) std::memmove(args.outputs[0], args.inputs[0], sizeof(float));
    return matmul_ ? script_.on_matmul() : absl::OkStatus();
  }

  absl::Status Connect(const Mesh& /*mesh*/) override { return absl::OkStatus(); }
  absl::Status AllReduce(Stream& stream, size_t /*axis*/, void* /*data*/, int64_t /*count*/,
                         DType /*dtype*/) override {
    dynamic_cast<Puppet&>(stream).stuck_ = script_.collectives_hang;
    return script_.on_collective();
  }
  absl::Status AllGather(Stream&, size_t, std::span<const CutTensor>) override { std::abort(); }
  absl::Status ReduceScatter(Stream&, size_t, std::span<const CutTensor>, DType) override { std::abort(); }
  absl::Status Exchange(Stream&, size_t, std::span<const Message>) override {
    return script_.on_collective();
  }
  absl::Status Poll() override { return absl::OkStatus(); }
  void Abort() override { script_.aborted = true; }

 private:
  std::unique_ptr<Puppet> Make(bool matmul) {
    ++script_.resources_made;
    return std::make_unique<Puppet>(script_, matmul);
  }

  Script& script_;
  bool matmul_;
  std::atomic<bool> stuck_ = false;
  PaperTarget target_;
};

class Runtime : public SmallGraph {
 protected:
  static constexpr int kMatMulsPerStep = 4 + 4 + 3;

  void Start(double timeout_seconds = 60) {
    graph_.origin.scope = "chain";
    TrainChain(4, 256);
    Start(Compile(2), timeout_seconds);
  }
  void Start(Plan plan, double timeout_seconds) {
    const Executor::Options options{.timeout_seconds = timeout_seconds, .trace = trace_};
    executor_ = Executor::Create(puppet_, *peers_[0], &puppet_, options).value();
    plan_ = executor_->Add(std::move(plan)).value();
  }

  absl::Status Submit(int steps, const Hook& on_consume = Nothing) {
    for (int step = 0; step < steps; ++step) {
      const auto tag = static_cast<float>(submitted_++);
      const auto load = [this, tag](std::span<void* const> buffers) {
        *static_cast<float*>(buffers[0]) = tag;
        ++loaded_;
        return absl::OkStatus();
      };
      const auto consume = [tag, on_consume](std::span<void* const> buffers) {
        RETURN_IF_ERROR(on_consume());
        EXPECT_EQ(*static_cast<float*>(buffers[0]), tag);
        return absl::OkStatus();
      };
      RETURN_IF_ERROR(executor_->Submit(plan_, {load, consume, [this](const absl::Status&) { ++ended_; }}));
    }
    return executor_->Wait();
  }

  std::string TraceJson() {
    const Trace& trace = *executor_->AwaitTrace().value();
    return "{\"traceEvents\":[" + trace.Events(/*rank=*/0, trace.started_at()).value() + "]}";
  }

  Puppet::Script script_;
  Puppet puppet_{script_};
  std::vector<std::unique_ptr<Peers>> peers_ = InProcessPeers(2);
  std::atomic<int> submitted_ = 0;
  std::atomic<int> loaded_ = 0;
  std::atomic<int> ended_ = 0;
  std::atomic<int> matmuls_ = 0;
  std::atomic<int> other_calls_ = 0;
  bool trace_ = false;
  int plan_ = 0;
  std::unique_ptr<Executor> executor_;
};

TEST_F(Runtime, EachStepGetsItsOwnBatchAndMakesNothing) {
  Start();
  const int made = script_.resources_made;
  EXPECT_EQ(Submit(500), absl::OkStatus());
  EXPECT_EQ(ended_, 500);
  EXPECT_EQ(script_.resources_made, made);
}

TEST_F(Runtime, WhateverACallbackThrowsBecomesAnError) {
  struct Unknown {};
  Start();
  const absl::Status status = Submit(1, []() -> absl::Status { throw Unknown(); });
  EXPECT_EQ(status, Failed("a step's callback threw something that is no std::exception"));
  EXPECT_EQ(ended_, 1);
}

TEST_F(Runtime, LaterBatchesAreLoadedAndCopiedDuringCompute) {
  script_.on_copy = [&] { return ++other_calls_, absl::OkStatus(); };
  script_.on_matmul = [&] { return Until([&] { return loaded_ >= 3 && other_calls_ >= 2; }); };
  Start();
  EXPECT_EQ(Submit(3), absl::OkStatus());
}

TEST_F(Runtime, TheBackwardPassGoesOnDuringACollective) {
  // The first bucket is ready after the forward pass and the last layer's two gradients.
  script_.on_matmul = [&] {
    return ++matmuls_ == 4 + 2 + 1 ? Until([&] { return other_calls_ == 1; }) : absl::OkStatus();
  };
  script_.on_collective = [&] {
    return ++other_calls_ == 1 ? Until([&] { return matmuls_ >= 4 + 2 + 2; }) : absl::OkStatus();
  };
  Start();
  EXPECT_EQ(Submit(1), absl::OkStatus());
}

TEST_F(Runtime, ASlowConsumerHoldsAllBack) {
  script_.on_matmul = [&] { return ++matmuls_, absl::OkStatus(); };
  Start();
  const auto slow = [&] {
    RETURN_IF_ERROR(Until([&] { return loaded_ >= std::min(ended_ + 3, 10); }));
    std::this_thread::sleep_for(5ms);
    EXPECT_LE(loaded_, ended_ + 3);
    EXPECT_LE(matmuls_, (ended_ + 3) * kMatMulsPerStep);
    return absl::OkStatus();
  };
  EXPECT_EQ(Submit(10, slow), absl::OkStatus());
}

TEST_F(Runtime, AKernelsErrorStopsEveryRankWithOneStatus) {
  script_.on_matmul = [&] {
    return ++matmuls_ == 5 * kMatMulsPerStep + 1 ? Failed("smoke") : absl::OkStatus();
  };
  Start();
  const absl::Status status = Submit(100);
  EXPECT_EQ(status, Failed("chain: smoke"));
  EXPECT_EQ(peers_[1]->status(), status);
  EXPECT_EQ(executor_->Wait(), status);
  EXPECT_EQ(ended_, submitted_);
  executor_.reset();
  EXPECT_TRUE(script_.aborted);
}

TEST_F(Runtime, AnotherRanksFailureEndsTheWait) {
  script_.on_collective = [&] {
    peers_[1]->Fail(Invalid("rank 1 is out of data"));
    return Until([&] { return ended_ > 0; });
  };
  Start();
  EXPECT_EQ(Submit(100), Invalid("rank 1 is out of data"));
}

TEST_F(Runtime, AStallOnTheDeviceNamesTheFirstUnfinishedActor) {
  script_.collectives_hang = true;
  Start(0.5);
  const absl::Status status = Submit(5);
  EXPECT_TRUE(status.message().starts_with(
      "rank 0 made no progress for 0.5 s; \"all_reduce\" at w3 waits for the other ranks"))
      << status;
}

TEST_F(Runtime, AStallSaysWhoWaitsForWhat) {
  script_.on_collective = [&] { return Until([&] { return !peers_[0]->status().ok(); }); };
  Start(0.5);
  const absl::Status status = Submit(1);
  EXPECT_TRUE(absl::IsDeadlineExceeded(status)) << status;
  for (const char* part :
       {"rank 0 made no progress for 0.5 s", "\"all_reduce\" at w3 waits for the other ranks",
        "waits for \"all_reduce\" to fill a slot"}) {
    EXPECT_NE(status.message().find(part), std::string::npos) << status;
  }
}

// On the first of three stages: many sends to the last, each followed by an actor that only waits for it.
Plan SendsAndWaits(int count) {
  Plan plan;
  for (const int size : {1, 3, 1, 1, 1, 2}) plan.add_mesh(size);
  plan.add_buffers()->set_copies(1);
  const auto add = [&](const std::string& name, plan::Lane lane) -> plan::Actor& {
    plan::Actor& actor = *plan.mutable_step()->add_actors();
    actor.set_name(name);
    actor.set_lane(lane);
    actor.set_slots(1);
    return actor;
  };
  plan::Instruction send;
  send.set_kind(plan::Instruction::EXCHANGE);
  *send.add_inputs() = MakeOperand(0, {DType::kF32, {0}});
  SetOp(send, ops::kExchange, ops::ExchangeAttrs{.group = {kStageAxis}, .to = {2}});
  for (int i = 0; i < count; ++i) {
    *add("send", plan::COLLECTIVES).add_instructions() = send;
    add("wait", plan::COMPUTE).add_producers(2 * i);
  }
  plan::Actor& consumer = add("consume", plan::CONSUMER);
  for (int actor = 0; actor < 2 * count; ++actor) consumer.add_producers(actor);
  return plan;
}

TEST_F(Runtime, RunsManyCollectivesThatWriteNothing) {
  script_.on_collective = [&] { return ++other_calls_, absl::OkStatus(); };
  trace_ = true;
  Start(SendsAndWaits(10'000), 60);
  for (int step = 0; step < 3; ++step) EXPECT_EQ(executor_->Submit(plan_, {}), absl::OkStatus());
  const std::string events = TraceJson();
  EXPECT_EQ(other_calls_, 30'000);
  EXPECT_NE(events.find(R"("name":"send")"), std::string::npos);
  EXPECT_EQ(events.find(R"("name":"wait")"), std::string::npos);
}

// The puppet's clock stands still, so it contradicts the host's as much as any could.
TEST_F(Runtime, ATraceHasAnArrowForEachSlotInEachStep) {
  trace_ = true;
  TrainChain(4, 256);
  const Plan plan = Compile(2);
  Start(plan, 60);
  ASSERT_EQ(Submit(5), absl::OkStatus());
  std::map<std::pair<int, int>, int> arrows;
  for (const auto& [from, to] : CheckedArrows(TraceJson())) ++arrows[{from.actor, to.actor}];
  std::map<std::pair<int, int>, int> slots;
  for (const auto& [cycle, firings] : {std::pair(&plan.once(), 1), std::pair(&plan.step(), 5)}) {
    for (int reader = 0; reader < cycle->actors_size(); ++reader) {
      for (const int producer : cycle->actors(reader).producers()) slots[{producer, reader}] += firings;
    }
  }
  EXPECT_EQ(arrows, slots);
}

TEST_F(Runtime, ArrowsPassThroughAnActorThatOnlyWaits) {
  trace_ = true;
  Plan plan = SendsAndWaits(1);
  plan::Actor& consumer = *plan.mutable_step()->mutable_actors(2);
  consumer.add_instructions()->set_kind(plan::Instruction::CONSUME);
  consumer.clear_producers();
  consumer.add_producers(1);
  Start(std::move(plan), 60);
  ASSERT_EQ(executor_->Submit(plan_, {}), absl::OkStatus());
  EXPECT_EQ(JoinedTracks(CheckedArrows(TraceJson()), 0), std::set<std::string>{"collectives>consumer"});
}

TEST_F(Runtime, AStallInAnExchangeNamesThePeer) {
  script_.on_collective = [&] { return Until([&] { return !peers_[0]->status().ok(); }); };
  Start(SendsAndWaits(2), 0.1);
  executor_->Submit(plan_, {}).IgnoreError();
  const absl::Status status = executor_->Wait();
  for (const char* part :
       {R"("wait" waits for "send" to fill a slot)", R"("send" waits for rank 4 to receive)"})
    EXPECT_NE(status.message().find(part), std::string::npos) << status;
}

}  // namespace
}  // namespace sluice::test
