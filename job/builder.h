// Describes a job, and compiles it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/initializer.h"
#include "core/parallel.h"
#include "core/tensor.h"
#include "job/cluster.h"
#include "job/lora.h"
#include "job/optimizer.h"
#include "job/predictor.h"
#include "job/program.h"
#include "job/scope.h"

namespace sluice {

enum class DeviceKind : uint8_t {
  kAuto,  // CUDA if there is a GPU.
  kCpu,
  kCuda,
};

// The figures are those of the largest rank.
struct PlanSummary {
  std::string device;
  int64_t peak_bytes = 0;  // On the device: variables, constants and the arena.
  int64_t variable_bytes = 0;
  int64_t optimizer_bytes = 0;  // Part of the variables.
  int64_t arena_bytes = 0;
  int64_t gathered_bytes = 0;  // Part of the arena: the most that holds gathered parameters at one time.
  // For one training step, or one evaluation if the job does not train.
  int64_t actors = 0;
  int64_t kernels = 0;
  int64_t collectives = 0;
  int64_t sent_bytes = 0;
  double bubble = 0;  // The fraction of the step in which the busiest stage waits for the others.
  double predicted_step_ms = 0;
  Parallel parallel;        // With nothing unset.
  std::string explanation;  // Of all this in words, with the runners-up if the planner chose.
  std::string listing;      // Rank 0's actors and what each runs.
};

struct JobSpec;

// Nothing here fails before Compile or Plan.
class JobBuilder {
 public:
  explicit JobBuilder(Model model);
  JobBuilder(const JobBuilder& other);
  JobBuilder& operator=(const JobBuilder& other);
  ~JobBuilder();

  // Adds a further model function over the same weights and state, which Call runs by this name. It trains if
  // it has a loss. The calls from Input to FromAverage that follow are about it.
  JobBuilder& Entry(const std::string& name, Model model);

  // Axis 0 is the batch, over all ranks, and is the same for every input. A further size may be -1, for one
  // that varies between steps; each set of sizes gets a plan, so pad to a few.
  JobBuilder& Input(const std::string& name, const Shape& shape, DType dtype = DType::kF32);
  // An input with no batch axis, such as a position or a coefficient. Every rank must pass the same values.
  JobBuilder& SharedInput(const std::string& name, const Shape& shape, DType dtype = DType::kF32);
  // An input that is drawn once and stays on the device, so steps do not pass it. For benchmarks.
  JobBuilder& SyntheticInput(const std::string& name, const Shape& shape, DType dtype,
                             const Initializer& values);
  // Also compiles for this mode and batch size before the first step. The inputs' own batch size is always
  // prepared: for training if there is a loss, and otherwise for evaluation.
  JobBuilder& Prepare(Mode mode, int64_t batch);
  // Likewise for the inputs' whole shapes, where they are not the declared ones. A program whose inputs have
  // a -1 needs it at least once, and plans its layout for the first.
  JobBuilder& Prepare(Mode mode, const Shapes& shapes);

  // `loss` names a scalar output of the model. Each entry has one, so a second call is an error.
  JobBuilder& Minimize(const std::string& loss, const Optimizer& optimizer,
                       const Schedule& schedule = ConstantSchedule{});
  // Parameters whose names match any of these shell patterns get this optimizer, and this schedule if there
  // is one, in place of Minimize's. The first group that matches wins. Each pattern must match a parameter.
  JobBuilder& Group(const std::vector<std::string>& patterns, const Optimizer& optimizer,
                    const std::optional<Schedule>& schedule = std::nullopt);
  // Scales all gradients together so that their 2-norm is at most this.
  JobBuilder& ClipGradients(double max_norm);
  // Parameters whose names match this shell pattern are not trained; at least one must match. A batch
  // norm whose parameters are all frozen runs on its running statistics, and leaves them unchanged.
  JobBuilder& Freeze(const std::string& pattern);
  // The opposite: all parameters that match no such pattern are frozen.
  JobBuilder& Trainable(const std::string& pattern);
  // Adds adapters to the job's linear layers, and makes them Trainable.
  JobBuilder& Lora(const LoraOptions& options);
  // Gives training steps the output "grad_norm", the 2-norm of all gradients before clipping.
  JobBuilder& ReportGradientNorm();
  // Gives them an output "gradient/NAME" for each trained parameter that matches, also before clipping.
  JobBuilder& ReportGradients(const std::string& pattern);
  // Keeps a running average of the weights that training changes, float statistics included: after each
  // update, average = decay * average + (1 - decay) * weight. It begins at the weights, and again with
  // SetWeights.
  JobBuilder& Average(double decay);
  // Makes an entry without a loss run on that average.
  JobBuilder& FromAverage();

  // The scopes that match this shell pattern are Scope::Evaluating. The first model must have one.
  JobBuilder& Evaluating(const std::string& pattern);
  // Batch norm takes its statistics over all ranks' samples of a micro-batch.
  JobBuilder& SyncBatchNorm(bool enabled = true);
  // Without this, all ranks are data parallel.
  JobBuilder& Parallelize(const Parallel& parallel);
  JobBuilder& MixedPrecision(Precision precision);
  // Keeps the parameters whose names match this shell pattern in f16 or bf16, or again in f32. The last
  // pattern that matches wins. A model still sees f32. Those that train keep the rest of their digits as
  // optimizer state.
  JobBuilder& StoreParameters(const std::string& pattern, DType dtype);

  JobBuilder& Seed(uint64_t seed);
  JobBuilder& Device(DeviceKind device);
  // Refuses any kernel or collective whose results could differ from run to run. The CPU has none.
  JobBuilder& Deterministic(bool enabled = true);
  // Compute threads for each CPU rank. By default the ranks on a host divide its cores.
  JobBuilder& Threads(int threads);
  // Refuses a plan that needs more on one rank. By default the limit is the memory that is free.
  JobBuilder& MemoryLimit(int64_t bytes);
  // How long the job may make no progress before it stops and says who waits for what.
  JobBuilder& Timeout(double seconds);

  // Records the first steps for Program::Trace.
  JobBuilder& Trace(bool enabled = true);
  // Skips an optional compiler pass.
  JobBuilder& DisablePass(const std::string& name);
  // Writes the graph after each pass into this folder.
  JobBuilder& DumpPasses(const std::string& folder);
  // What errors in the model quote in place of C++ source lines, such as "job.yaml:2:3".
  JobBuilder& Location(const std::string& location);

  // Every rank calls this with the same job, and all get the same error if any fails.
  absl::StatusOr<Program> Compile(const Cluster& cluster = {}) const;
  // For inference. Here inputs need share no batch axis. The cluster's ranks are all tensor parallel.
  absl::StatusOr<Predictor> CompilePredictor(const PredictorOptions& options = {},
                                             const Cluster& cluster = {}) const;
  // Compiles and checks the job for this many ranks, without devices and without allocating its tensors.
  absl::StatusOr<PlanSummary> Plan(int ranks = 1) const;

 private:
  friend JobSpec& JobSpecOf(JobBuilder& builder) { return *builder.spec_; }
  friend const JobSpec& JobSpecOf(const JobBuilder& builder) { return *builder.spec_; }

  std::unique_ptr<JobSpec> spec_;
};

}  // namespace sluice
