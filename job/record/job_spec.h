// All that a JobBuilder was told.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "job/builder.h"
#include "scheduler/options.h"

namespace sluice {

struct InputSpec {
  std::string name;
  Shape shape;
  DType dtype = DType::kF32;
  std::optional<Initializer> synthetic;
};

// A job has one plan for each of these that it runs.
struct StepKind {
  Mode mode = Mode::kTrain;
  int64_t batch = 0;

  auto operator<=>(const StepKind&) const = default;
};

// The inputs for which a prediction is compiled.
struct Example {
  std::map<std::string, Shape> shapes;
  const Tensors* tensors = nullptr;  // If their values are known.
  std::set<std::string> bound;       // Filled in with those whose values the model asked for.
};

// In the declared shape of a predictor's input.
inline constexpr int64_t kAnySize = -1;

struct JobSpec {
  Model model;
  std::vector<InputSpec> inputs;
  std::vector<StepKind> prepared;
  Training training;                // With no loss if the job does not train.
  std::vector<std::string> losses;  // Of each call of Minimize.
  bool sync_batch_norm = false;
  Parallel parallel;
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

  bool trains() const { return !training.loss.empty(); }
  int64_t batch() const { return inputs.empty() ? 1 : inputs[0].shape[0]; }
};

}  // namespace sluice
