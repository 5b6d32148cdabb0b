// All that a JobBuilder was told.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "job/builder.h"
#include "scheduler/options.h"

namespace sluice {

// In the declared shape of an input.
inline constexpr int64_t kAnySize = -1;

struct InputSpec {
  std::string name;
  Shape shape;
  DType dtype = DType::kF32;
  std::optional<Initializer> synthetic;
  bool batched = true;

  bool varies() const { return std::ranges::count(shape, kAnySize) > 0; }
};

// A job has one plan for each of these that it runs.
struct StepKind {
  Mode mode = Mode::kTrain;
  int64_t batch = 0;
  std::string entry;
  Shapes shapes;  // Of the inputs that vary, or of all of a predictor's.

  Shape ShapeOf(const InputSpec& input) const;
  bool operator==(const StepKind&) const = default;
};

std::string ToString(const StepKind& kind);  // "a training batch of 8, with x [8,64]"

// The inputs of a prediction, some of whose values may decide shapes.
struct Example {
  const Tensors* tensors = nullptr;  // If they are known.
  std::set<std::string> bound;       // Filled in with those that the model asked for.
};

// A model function, and what a step of it takes and does.
struct EntrySpec {
  std::string name;  // Empty for the job's first.
  Model model;
  std::vector<InputSpec> inputs;
  std::vector<StepKind> prepared;   // With a batch of kAnySize where the shapes give it.
  Training training;                // With no loss if it does not train.
  std::vector<std::string> losses;  // Of each call of Minimize.
  bool from_average = false;
  bool on_demand = false;  // It is compiled at its first call, and must need no weight of its own.
  // In a predictor: the rest of a model whose sizes depend on values. From the plan's outputs to the model's.
  std::function<absl::StatusOr<Tensors>(const Tensors&, int threads)> finish;

  bool trains() const { return !training.loss.empty(); }
  Mode mode() const { return trains() ? Mode::kTrain : Mode::kEvaluate; }
  // The one that these whole shapes have, or else the declared one.
  int64_t batch(const Shapes& shapes = {}) const;
};

struct JobSpec : EntrySpec {
  std::vector<EntrySpec> further;
  bool predicts = false;
  std::optional<int> max_plans;
  std::vector<std::pair<std::string, DType>> parameter_types;  // By pattern.
  std::vector<std::string> evaluating_scopes;
  std::optional<LoraOptions> lora;
  bool sync_batch_norm = false;
  Parallel parallel;
  std::optional<Strategy> earlier_choice;  // Of `auto`, in the run that this one resumes.
  Precision precision = Precision::kF32;
  uint64_t seed = 0;
  DeviceKind device = DeviceKind::kAuto;
  std::optional<int> threads;
  std::optional<int64_t> memory_limit;
  // What the plan leaves room for.
  bool saves_weights = false;
  bool saves_checkpoints = false;
  std::optional<double> timeout_seconds;
  bool deterministic = false;
  bool trace = false;
  std::set<std::string, std::less<>> disabled_passes;
  std::string dump_folder;
  std::string location;

  double timeout() const;
  bool averages() const;
  std::vector<const EntrySpec*> entries() const;
  absl::StatusOr<const EntrySpec*> FindEntry(const std::string& name) const;
  // Whether steps differ in more than their mode and batch.
  bool varies() const;
  // Checks the shapes, and keeps those that tell its plans apart.
  absl::StatusOr<StepKind> Complete(StepKind kind) const;
  // Those to compile before the first step, the main one first.
  absl::StatusOr<std::vector<StepKind>> FindKindsToPrepare() const;
};

// For a spec that has been checked.
inline std::vector<StepKind> KindsToPrepare(const JobSpec& spec) { return *spec.FindKindsToPrepare(); }

// That an input or output, as `what` says, has the `wanted` type, which may have kAnySize.
absl::Status CheckType(std::string_view what, const std::string& name, const TensorType& given,
                       const TensorType& wanted);

// That it is one of the `known`, which have names.
absl::Status CheckKnown(std::string_view what, const std::string& name, const auto& known) {
  if (std::ranges::any_of(known, [&](const auto& each) { return each.name == name; }))
    return absl::OkStatus();
  const auto print = [](std::string* out, const auto& each) { out->append(each.name); };
  return Invalid("a step has no ", what, " \"", name, "\"; it has: ", absl::StrJoin(known, ", ", print));
}

}  // namespace sluice
