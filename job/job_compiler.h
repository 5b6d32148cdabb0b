// Compiles the plans of one job on one rank, which share their variables and their arena.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/graph.h"
#include "core/plan.h"
#include "job/job_spec.h"

namespace sluice {

// An input or output of a step, with its whole shape.
struct Port {
  std::string name;
  TensorType type;
  std::optional<int64_t> classes;
};

struct CompiledStep {
  Plan plan;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  uint64_t graph_hash = 0;  // Equal on all ranks of one job.
};

// On the device, for all plans so far.
struct MemoryNeed {
  int64_t variables = 0;
  int64_t constants = 0;
  int64_t arena = 0;

  int64_t total() const { return variables + constants + arena; }
};

// Checks what can be told without calling the model.
absl::Status CheckSpec(const JobSpec& spec);

// The kinds of step to compile before the first one, the main one first.
std::vector<StepKind> KindsToPrepare(const JobSpec& spec);

// Copyable, so that a failed attempt can be dropped. The spec and the target must outlive it.
class JobCompiler {
 public:
  struct KnownVariable {
    TensorType type;  // Row-major.
    Variable::Kind kind = Variable::Kind::kParameter;
    Initializer initializer;
    bool initialized = false;
  };

  JobCompiler(const JobSpec& spec, const Target& target, int rank, int ranks);

  absl::StatusOr<CompiledStep> CompileStep(StepKind kind);
  // A plan whose step gives first values to the variables that have had none.
  absl::StatusOr<Plan> CompileInitialization();

  const std::map<std::string, KnownVariable>& variables() const { return variables_; }
  const MemoryNeed& memory() const { return memory_; }
  // Against the job's limit and, if given, the device's `available` bytes.
  absl::Status CheckMemory(std::optional<int64_t> available) const;

 private:
  CompileOptions OptionsFor(const std::string& plan_name) const;
  absl::StatusOr<Plan> Lower(Graph graph, const CompileOptions& options);
  absl::Status LearnVariables(const Graph& graph);

  const JobSpec* spec_;
  const Target* target_;
  int rank_;
  int ranks_;
  std::map<std::string, KnownVariable> variables_;
  VariableLayouts layouts_;
  MemoryNeed memory_;
};

}  // namespace sluice
