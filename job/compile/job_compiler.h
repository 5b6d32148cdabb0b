// Compiles the plans of one job on one rank, which share their variables and their arena.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/graph/graph.h"
#include "core/plan/plan.h"
#include "job/checkpoint/manifest.h"
#include "job/record/job_spec.h"

namespace sluice {

// An input or output of a step, with its whole shape.
struct Port {
  std::string name;
  TensorType type;
  // As in GraphInput.
  std::optional<int64_t> classes;
  std::optional<int64_t> indexed;
  bool from_end = true;
  bool batched = true;
  bool read = false;  // Whether this rank's plan uses the input.

  bool holds_indices() const { return classes || indexed; }
};

struct CompiledStep {
  Plan plan;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<IndexRule> index_rules;  // If any, the plan has their verdict after these outputs.
  double model_flops = 0;
  uint64_t graph_hash = 0;  // Equal on all ranks of one job.
};

// What gives first values to the variables that have had none.
struct Initialization {
  Plan plan;       // Its step draws some.
  Tensors values;  // This rank's parts of these are written after it.

  bool empty() const { return plan.variables().empty() && values.empty(); }
};

// On the device, for all plans so far.
struct MemoryNeed {
  int64_t variables = 0;
  int64_t optimizer = 0;  // Part of the variables.
  int64_t constants = 0;
  int64_t arena = 0;
  int64_t gathered = 0;  // Part of the arena.

  int64_t saving = 0;  // For the tensors that are on their way to a file.

  int64_t total() const { return variables + constants + arena + saving; }
};

// Against the job's limit and, if given, the device's `available` bytes.
absl::Status CheckMemory(const MemoryNeed& memory, const JobSpec& spec, std::optional<int64_t> available);

// Checks what can be told without calling the model.
absl::Status CheckSpec(const JobSpec& spec);

// Whether each plan has memory of its own for its inputs and outputs, so that a change of plans costs no
// time.
inline bool PlansOwnSlots(const JobSpec& spec) { return spec.varies() && !spec.predicts; }

// Copyable, so that a failed attempt can be dropped. The spec and the target must outlive it.
class JobCompiler {
 public:
  struct KnownVariable {
    TensorType type;  // Row-major.
    Variable::Kind kind = Variable::Kind::kParameter;
    Initializer initializer;
    bool initialized = false;
    bool counted = false;  // In the memory that is needed.
  };

  JobCompiler(const JobSpec& spec, const Target& target, const Rates& rates, const Strategy& strategy,
              int rank);

  absl::StatusOr<CompiledStep> CompileStep(const StepKind& kind, Example* example = nullptr);
  // The same in two halves. The first is alike on all ranks, so a copy for another rank may do the second.
  absl::StatusOr<Graph> CompileGlobalStep(const StepKind& kind, Example* example = nullptr);
  absl::StatusOr<CompiledStep> CompileRankStep(const StepKind& kind, Graph graph);
  // Before any second half.
  JobCompiler ForRank(int rank) const;
  absl::StatusOr<Initialization> CompileInitialization();
  // Leaves the model's state to the next initialization, and says whether it has any.
  bool ForgetState();
  // A plan whose outputs are these variables, whole.
  absl::StatusOr<Plan> CompileGather(const std::vector<std::string>& names) const;

  // Those of all ranks, with their whole types.
  const std::map<std::string, KnownVariable>& variables() const { return variables_; }
  // The part of a variable that a rank keeps, which may be empty. Nothing if another stage has it.
  std::optional<checkpoint::Region> RegionOf(const std::string& variable, int rank) const;
  bool IsWholeOnAllRanks(const std::string& variable) const;
  // Of variables' whole values, the parts that this rank keeps.
  Tensors OwnParts(Tensors whole) const;

  const Strategy& strategy() const { return strategy_; }
  int rank() const { return rank_; }

  // Leaves the plans so far out of the memory that is needed.
  void ForgetPlans();

  // The model's parameters and statistics.
  std::map<std::string, TensorType> WeightTypes() const;
  // The variable that holds each of them.
  std::map<std::string, std::string> WeightVariables(WeightSet set, const std::string& pattern = "*") const;
  const MemoryNeed& memory() const { return memory_; }
  absl::Status CheckMemory(std::optional<int64_t> available) const {
    return sluice::CheckMemory(memory_, *spec_, available);
  }

  // ---- job_saving.cc

  // Those variables that are spread over the ranks, a few at a time, so that none needs room for them all.
  std::vector<std::vector<std::string>> RoundsOfGathering(WeightSet set,
                                                          const std::string& pattern = "*") const;
  // The device memory for a copy of this rank's share of a checkpoint, which lets steps run while that is
  // written. Nothing if it does not fit beside the plans.
  std::optional<int64_t> RoomForCopy(std::optional<int64_t> available) const;

 private:
  // The least memory with which the job's saves can be made.
  absl::StatusOr<int64_t> BytesForSaving() const;
  CompileOptions OptionsFor(const std::string& plan_name) const;
  CompileOptions OptionsFor(const StepKind& kind) const;
  absl::Status CheckParameterTypesMatch() const;
  absl::StatusOr<Plan> Lower(Graph graph, const CompileOptions& options);
  absl::Status LearnVariables(const Graph& graph);

  const JobSpec* spec_;
  const Target* target_;
  Rates rates_;
  Strategy strategy_;
  int rank_;
  std::map<std::string, KnownVariable> variables_;
  VariableHomes homes_;
  VariableLayouts layouts_;
  std::set<uint64_t> constant_keys_;
  MemoryNeed memory_;
  std::shared_ptr<std::map<std::string, int>> dumps_ =
      std::make_shared<std::map<std::string, int>>();  // So far.
};

}  // namespace sluice
