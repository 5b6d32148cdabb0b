// What a training step of each built-in model asks of a GPU, at full size. Planning needs none.
#include <map>
#include <set>

#include "job/compile/job_compiler.h"
#include "job/optim/rule_recorder.h"
#include "kernels/cuda/target.h"
#include "scheduler/cost/report.h"
#include "test/job/parallel/jobs.h"

namespace sluice::test {
namespace {

using plan::Instruction;

struct Workload {
  Value (*model)(const Scope&, Value);
  InputSpec samples;  // For each rank.
  Shape targets;
  Optimizer optimizer;
  int64_t parameters = 0;  // As PyTorch counts them.
};

const std::map<std::string_view, Workload> kWorkloads = {
    {"mlp",
     {[](const Scope& scope, Value x) { return models::Mlp(scope, x, {784, 256, 10}); },
      {"x", {128, 784}},
      {128},
      Sgd{.momentum = 0.9},
      203'530}},
    {"resnet50",
     {[](const Scope& scope, Value x) { return models::ResNet(scope, x); },
      {"x", {32, 3, 224, 224}},
      {32},
      Sgd{.momentum = 0.9, .weight_decay = 1e-4},
      25'557'032}},
    {"vit",
     {[](const Scope& scope, Value x) { return models::Vit(scope, x); },
      {"x", {32, 3, 224, 224}},
      {32},
      AdamW{},
      86'567'656}},
    {"llama",
     {[](const Scope& scope, Value x) {
        return models::Llama(
            scope, x, {.layers = 2, .heads = 4, .width = 256, .mlp_width = 512, .vocab = 1000, .experts = 4});
      },
      {"x", {8, 1024}, DType::kI64},
      {8, 1024},
      AdamW{}}},
    {"gpt2",
     {[](const Scope& scope, Value x) { return models::Gpt2(scope, x); },
      {"x", {8, 1024}, DType::kI64},
      {8, 1024},
      AdamW{},
      124'439'808}}};

// Of the first of so many data-parallel ranks.
Plan PlanOf(std::string_view name, Precision precision, int ranks,
            GradientTraffic traffic = GradientTraffic::kF32, int tensor = 1, Shard shard = Shard::kNone) {
  const Workload& work = kWorkloads.at(name);
  JobSpec spec;
  spec.model = [&](const Scope& scope, const Inputs& in) -> Outputs {
    return {{"loss", CrossEntropy(work.model(scope, in["x"]), in["y"])}};
  };
  spec.inputs = {work.samples, {"y", work.targets, DType::kI64}};
  spec.training = {"loss", RuleRecorder::GroupOf(work.optimizer, ConstantSchedule{})};
  spec.parallel.gradient_traffic = traffic;
  spec.precision = precision;
  spec.device = DeviceKind::kCuda;
  for (InputSpec& input : spec.inputs) input.shape[0] *= ranks;
  const std::unique_ptr<Target> target = CreateCudaTarget();
  JobCompiler compiler(spec, *target, target->properties().rates,
                       {.data = ranks, .tensor = tensor, .shard = shard},
                       /*rank=*/0);
  return Must(compiler.CompileStep({Mode::kTrain, spec.batch()})).plan;
}

int64_t BytesOf(const google::protobuf::RepeatedPtrField<plan::Operand>& operands) {
  int64_t bytes = 0;
  for (const plan::Operand& operand : operands) bytes += TypeOf(operand).bytes();
  return bytes;
}

// ---- Pins

struct Step {
  int64_t kernels = 0;
  int64_t collectives = 0;
  int64_t moved_megabytes = 0;  // Each kernel's operands, once each.
  int64_t sent_megabytes = 0;   // By one rank.

  bool operator==(const Step&) const = default;
  friend std::ostream& operator<<(std::ostream& out, const Step& step) {
    return out << "{" << step.kernels << ", " << step.collectives << ", " << step.moved_megabytes << ", "
               << step.sent_megabytes << "}";
  }
};

Step StepOf(const Plan& plan) {
  constexpr int64_t kMegabyte = 1'000'000;
  const PlanCost cost = EstimateCost(plan, {});
  return {cost.kernels, cost.collectives, cost.moved_bytes / kMegabyte,
          static_cast<int64_t>(cost.sent_bytes[kDataAxis]) / kMegabyte};
}

// These are what the compiler made when it was last changed on purpose. A failure prints the new row's step.
TEST(GpuSteps, AreAsPinned) {
  const struct {
    std::string_view model;
    Precision precision;
    int ranks;
    Step step;
  } pins[] = {
      {"mlp", Precision::kF32, 1, {21, 0, 7, 0}},
      {"resnet50", Precision::kF32, 1, {391, 0, 23257, 0}},
      {"resnet50", Precision::kBf16, 1, {350, 0, 10816, 0}},
      {"resnet50", Precision::kBf16, 8, {351, 5, 10816, 179}},
      {"vit", Precision::kBf16, 8, {274, 14, 15115, 605}},
      {"gpt2", Precision::kBf16, 1, {261, 0, 25769, 0}},
      {"gpt2", Precision::kBf16, 8, {262, 14, 25769, 871}},
  };
  for (const auto& [model, precision, ranks, step] : pins)
    EXPECT_EQ(StepOf(PlanOf(model, precision, ranks)), step) << model << " on " << ranks;
}

TEST(GpuSteps, OnlyProductsInF32LeaveTheTensorCores) {
  const std::unique_ptr<Target> target = CreateCudaTarget();
  for (const std::string_view model : {"resnet50", "vit", "gpt2", "llama"}) {
    EXPECT_EQ(WithoutTensorCores(PlanOf(model, Precision::kBf16, 1), *target), std::vector<std::string>());
    EXPECT_NE(WithoutTensorCores(PlanOf(model, Precision::kF32, 1), *target), std::vector<std::string>());
  }
}

TEST(GpuSteps, AResNetNeedsUnderNineKernelsALayerAndFewCollectives) {
  constexpr int kLayers = 54;  // 53 convolutions, each with its batch norm, and the head.
  for (const Precision precision : {Precision::kF32, Precision::kBf16}) {
    for (const int ranks : {1, 8}) {
      const Step step = StepOf(PlanOf("resnet50", precision, ranks));
      EXPECT_LT(step.kernels, 9 * kLayers);
      EXPECT_LE(step.collectives, 12);
    }
  }
}

// ---- Buckets

bool IsCopy(const Instruction& kernel) {
  const KernelSpec spec = SpecOf(kernel);
  if (kernel.op() == "slice") return spec.inputs[0].shape == spec.outputs[0].shape;
  return spec.attrs.Has<Expr>() && !spec.inputs.empty() && spec.attrs.As<Expr>().code.size() == 1;
}

// One span of the arena, summed in place, that no kernel copies into or out of. Returns its tensors' bytes.
int64_t CheckBucket(const Plan& plan, const Instruction& bucket) {
  std::set<int> buffers;
  int64_t next = plan.buffers(bucket.inputs(0).buffer()).offset();
  for (int i = 0; i < bucket.inputs_size(); ++i) {
    for (const int buffer : {bucket.inputs(i).buffer(), bucket.outputs(i).buffer()}) {
      EXPECT_EQ(plan.buffers(buffer).space(), plan::Buffer::ARENA);
      EXPECT_EQ(plan.buffers(buffer).offset(), next);
      // The loss and its count are scalars, and the first is copied to its slot.
      if (TypeOf(bucket.inputs(i)).size() > 1) buffers.insert(buffer);
    }
    next += RoundUp(TypeOf(bucket.inputs(i)).bytes(), kBufferAlignment);
  }
  const auto in_bucket = [&](const plan::Operand& operand) { return buffers.contains(operand.buffer()); };
  for (const plan::Actor& actor : plan.step().actors()) {
    for (const Instruction& each : actor.instructions()) {
      if (std::ranges::none_of(each.inputs(), in_bucket) && std::ranges::none_of(each.outputs(), in_bucket))
        continue;
      EXPECT_FALSE(IsCopy(each)) << each.origin();
    }
  }
  return BytesOf(bucket.inputs());
}

// Whether computing with `word` in its name comes after the collective `index`, and need not wait for it.
bool RunsBeside(std::string_view word, const plan::Cycle& cycle, int index) {
  for (int later = index + 1; later < cycle.actors_size(); ++later) {
    const plan::Actor& task = cycle.actors(later);
    if (task.lane() != plan::COMPUTE) continue;
    // Collectives end in order.
    const auto behind = [&](int other) {
      return other >= index && cycle.actors(other).lane() == plan::COLLECTIVES;
    };
    if (std::ranges::any_of(task.producers(), behind)) return false;
    if (task.name().find(word) != std::string::npos) return true;
  }
  return false;
}

TEST(GpuSteps, AWeightsGradientRunsBesideEachSumOfATensorParallelLayersGradient) {
  const Plan plan = PlanOf("gpt2", Precision::kBf16, 1, GradientTraffic::kF32, /*tensor=*/2);
  int hidden = 0;
  for (int index = 0; index < plan.step().actors_size(); ++index) {
    const plan::Actor& actor = plan.step().actors(index);
    hidden += actor.lane() == plan::COLLECTIVES &&
              BytesOf(actor.instructions(0).inputs()) == 8 * 1024 * 768 * 2 &&
              RunsBeside("backward", plan.step(), index);
  }
  EXPECT_GE(hidden, 2 * 12);  // After each block's MLP and its attention.
}

TEST(GpuSteps, ShardedWeightsAreGatheredBesideEarlierLayers) {
  for (const std::string_view model : {"resnet50", "vit"}) {
    const Plan plan =
        PlanOf(model, Precision::kBf16, 8, GradientTraffic::kF32, /*tensor=*/1, Shard::kParameters);
    int64_t gathered = 0;
    int64_t exposed = 0;
    for (int index = 0; index < plan.step().actors_size(); ++index) {
      const plan::Actor& actor = plan.step().actors(index);
      if (actor.lane() != plan::COLLECTIVES || actor.instructions(0).kind() != Instruction::ALL_GATHER)
        continue;
      const int64_t bytes = BytesOf(actor.instructions(0).outputs());
      gathered += bytes;
      if (!RunsBeside("", plan.step(), index)) exposed += bytes;
    }
    EXPECT_GE(gathered, 2 * kWorkloads.at(model).parameters) << model;
    EXPECT_LT(exposed, gathered / 10) << model;
  }
}

TEST(GpuSteps, BucketsAreContiguousUncopiedAndSentBesideTheBackwardPass) {
  constexpr int64_t kLargestBucket = int64_t{25} << 20;
  // The embedding is also the head, so its gradient is whole only at the very end.
  constexpr int64_t kGpt2Embedding = int64_t{50257} * 768;
  for (const std::string_view model : {"resnet50", "vit", "gpt2"}) {
    for (const auto& [traffic, width] : {std::pair(GradientTraffic::kF32, 4), {GradientTraffic::kBf16, 2}}) {
      SCOPED_TRACE(std::string(model) + " in " + std::to_string(width) + " bytes");
      const Plan plan = PlanOf(model, Precision::kBf16, 8, traffic);
      int64_t sent = 0;
      int64_t exposed = 0;
      for (int index = 0; index < plan.step().actors_size(); ++index) {
        const plan::Actor& actor = plan.step().actors(index);
        if (actor.lane() != plan::COLLECTIVES) continue;
        ASSERT_EQ(actor.instructions(0).kind(), Instruction::ALL_REDUCE);
        const int64_t bytes = CheckBucket(plan, actor.instructions(0));
        sent += bytes;
        if (!RunsBeside("backward", plan.step(), index)) exposed += bytes;
      }
      const int64_t gradients = width * kWorkloads.at(model).parameters;
      EXPECT_GE(sent, gradients);
      EXPECT_LT(sent, gradients + gradients / 50);
      EXPECT_LE(exposed - (model == "gpt2" ? width * kGpt2Embedding : 0),
                std::min(gradients / 4, kLargestBucket));
    }
  }
}

}  // namespace
}  // namespace sluice::test
