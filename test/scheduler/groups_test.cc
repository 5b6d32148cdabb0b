#include <algorithm>

#include "core/ops/ops.h"
#include "core/plan/plan.h"
#include "scheduler/lowering/passes.h"
#include "test/scheduler/small_graph.h"

namespace sluice::test {
namespace {

using Sizes = std::vector<int64_t>;

class GroupingTarget : public PaperTarget {
 public:
  GroupingTarget() : properties_(PaperTarget::properties()) { properties_.elementwise_groups = true; }
  const Properties& properties() const override { return properties_; }

 private:
  Properties properties_;
};

class Groups : public SmallGraph {
 protected:
  Groups() { options_.target = &grouping_; }

  static std::vector<KernelSpec> SpecsOf(const Plan& plan, std::string_view op) {
    std::vector<KernelSpec> specs;
    for (const plan::Actor& actor : plan.step().actors()) {
      for (const plan::Instruction& instruction : actor.instructions()) {
        if (instruction.op() == op) specs.push_back(SpecOf(instruction));
      }
    }
    return specs;
  }

  // The members of each group whose expression has so many results of this type.
  static Sizes MembersOf(const Plan& plan, size_t results, DType dtype = DType::kF32, int64_t summed = 0) {
    Sizes members;
    for (const KernelSpec& spec : SpecsOf(plan, "elementwise_group")) {
      if (spec.attrs.As<Expr>().results.size() == results && spec.outputs[0].dtype == dtype &&
          spec.attrs.As<ops::GroupAttrs>().summed == summed) {
        members.push_back(spec.attrs.As<ops::GroupAttrs>().members);
      }
    }
    return members;
  }

  GroupingTarget grouping_;
};

TEST_F(Groups, OneRankUpdatesAQuarterOfItsWeightsAtATime) {
  TrainChain(16, 128);
  const Plan grouped = Compile(1);
  EXPECT_EQ(MembersOf(grouped, 2), (Sizes{4, 4, 4, 4}));
  options_.disabled_passes = {"groups"};
  const Plan apart = Compile(1);
  EXPECT_EQ(SpecsOf(apart, "elementwise_group").size(), 0);
  EXPECT_EQ(SpecsOf(apart, "elementwise").size(), SpecsOf(grouped, "elementwise").size() + 16);
  EXPECT_LE(grouped.arena_bytes(), apart.arena_bytes() + int64_t{4} * 128 * 128 * 4);
}

TEST_F(Groups, OnlyATargetThatAsksGetsThem) {
  TrainChain(16, 128);
  options_.target = &target_;
  EXPECT_EQ(SpecsOf(Compile(1), "elementwise_group").size(), 0);
}

TEST_F(Groups, EachBucketHasOneUpdate) {
  TrainChain(16, 128);
  options_.training = Descent(/*moments=*/2);
  const Plan plan = Compile(4);
  Sizes buckets;
  for (const KernelSpec& bucket : SpecsOf(plan, "all_reduce")) {
    const auto weights = std::ranges::count(bucket.inputs, 128 * 128, &TensorType::size);
    if (weights > 0) buckets.push_back(weights);
  }
  EXPECT_GT(buckets.size(), 2);
  EXPECT_EQ(MembersOf(plan, 3), buckets);
}

TEST_F(Groups, ClippingStoresNoSquares) {
  TrainChain(16, 128);
  options_.training->max_gradient_norm = 1;
  const Plan plan = Compile(1);
  EXPECT_EQ(MembersOf(plan, 1, DType::kF32, /*summed=*/1), (Sizes{4, 4, 4, 4}));
  EXPECT_EQ(MembersOf(plan, 2), Sizes{16});
  EXPECT_EQ(SpecsOf(plan, "reduce_sum").size(), 1);  // The loss.
}

TEST_F(Groups, WeightsAreCastTogether) {
  TrainChain(16, 128);
  options_.precision = Precision::kBf16;
  EXPECT_EQ(MembersOf(Compile(1), 1, DType::kBF16), (Sizes{8, 8}));
}

TEST_F(Groups, ANodeNeverJoinsOneThatItWaitsFor) {
  graph_.origin.role = Role::kUpdate;
  const ValueId x = Input({5});
  Output(Map(ScalarOp::kExp, {Map(ScalarOp::kExp, {x})}));
  Output(Map(ScalarOp::kExp, {Input({2, 3})}));
  // Neither this one's expression nor its broadcast suits the others.
  Output(Map(ScalarOp::kAdd, {x, Input({2, 1})}));
  GroupElementwise(graph_, grouping_);
  EXPECT_EQ(Ops(), "elementwise elementwise_group elementwise");
}

}  // namespace
}  // namespace sluice::test
