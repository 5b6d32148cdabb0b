// What is behind a Program and a Predictor: a rank's device, one store of variables, the plans over it, and
// the executors that run them.
#pragma once

#include <atomic>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "actor/executor.h"
#include "job/checkpoint/saver.h"
#include "job/compile/job_compiler.h"
#include "job/planner/planner.h"
#include "job/program.h"
#include "job/ranks/backend.h"
#include "job/runner/fair_shared_mutex.h"
#include "job/runner/ready_step.h"

namespace sluice {

// All ranks make the same calls. Only a predictor may have several threads.
class Runner {
 public:
  using Step = std::shared_ptr<const ReadyStep>;

  // All ranks get the same error from these two.
  static absl::StatusOr<std::unique_ptr<Runner>> Create(const JobSpec& spec, const Cluster& cluster);
  // Compiles it if need be. A predictor gives its `inputs`, whose values may matter.
  absl::StatusOr<Step> Find(StepKind kind, const Tensors* inputs = nullptr);
  ~Runner();

  // The current weights are also where the average begins again.
  absl::Status SetWeights(const Tensors& weights, Coverage coverage = Coverage::kAll,
                          WeightSet set = WeightSet::kCurrent);
  absl::Status ResetState();

  // ---- steps.cc

  // Sets the `load` and `consume` of `callbacks` from the request's, and queues the step.
  absl::Status Submit(StepRequest request, StepCallbacks callbacks);
  // Queues a step whose `load` fills its buffers, and whose `consume` is spared a broken index rule.
  absl::Status Start(const Step& step, StepCallbacks callbacks, const Loans& loans = {});
  // Fills `outputs`; if `allocate`, with new tensors for them all.
  absl::Status Predict(const std::string& entry, const Tensors& inputs, Tensors& outputs, bool allocate,
                       const Inspection& inspect = {});

  // The entry's own batch size, and then those that are compiled for `mode`.
  std::vector<int64_t> KnownBatches(const EntrySpec& entry, Mode mode) const;
  const JobCompiler& compiler() const { return compiler_; }
  const Decision& decision() const { return decision_; }
  const JobSpec& spec() const { return spec_; }
  const Cluster& cluster() const { return cluster_; }
  Device& device() const { return *backend_.device; }
  // Not of a predictor on one rank.
  Executor& executor() const { return *sole_->executor; }
  checkpoint::Saver& saver() { return saver_; }
  void AddNotice(std::string notice) { decision_.notices.push_back(std::move(notice)); }

 private:
  // Runs one call at a time, in an arena of its own.
  struct Worker {
    Cluster cluster;
    std::unique_ptr<Executor> executor;
    std::map<Step, int> plans;
  };
  // Gives its worker back when it ends.
  using Lease = std::shared_ptr<Worker>;

  Runner(JobSpec spec, Cluster cluster, Backend backend, Decision decision,
         std::shared_ptr<VariableStore> store);

  // Each call then has a worker that is a job of its own, so that its failure stops no other.
  bool pools_workers() const { return spec_.predicts && cluster_.size() == 1; }
  Step Cached(const StepKind& kind, const Tensors* inputs);
  // These need `compiling_`, except within Create.
  absl::Status PrepareDeclared();
  absl::Status Prepare(const std::vector<StepKind>& kinds, Example& example);
  absl::Status UseEarlyWeights(const JobCompiler& compiler, Initialization& initialization) const;
  absl::StatusOr<Step> Admit(const StepKind& kind, CompiledStep compiled, const Example& example);
  absl::Status Initialize(Initialization initialization);
  void Remember(const std::vector<Step>& steps);

  // ---- workers.cc

  absl::StatusOr<std::unique_ptr<Worker>> NewWorker(const Cluster& cluster);
  absl::Status Connect();
  absl::StatusOr<Lease> TakeWorker();
  absl::Status Load(Worker& worker, const Step& step);
  // Makes replays of the plan, in the same way on all ranks.
  absl::Status Capture(Executor& executor, int plan) const;
  // Needs `lists_`.
  void DropEvicted(Worker& worker) const;

  // ---- steps.cc

  absl::Status StartOn(Worker& worker, const Step& step, StepCallbacks callbacks, const Loans& loans);
  absl::Status RunOn(Worker& worker, const Step& step, const StepCallbacks& callbacks, const Loans& loans);

  const JobSpec spec_;
  const Cluster cluster_;
  const Backend backend_;
  int64_t available_bytes_;  // For all plans together.
  Decision decision_;
  const std::shared_ptr<VariableStore> store_;
  checkpoint::Saver saver_;
  std::unique_ptr<Communicator> communicator_;
  std::atomic<int64_t> random_calls_ = 0;

  // The locks are taken in this order. A call whose plan is ready never waits for `compiling_`.
  std::mutex calling_;  // Of a predictor on several ranks.
  std::mutex compiling_;
  JobCompiler compiler_;
  std::optional<Tensors> early_weights_;  // Given before the model has said what its weights are.
  bool compiled_any_ = false;

  FairSharedMutex running_;  // Owned while a predictor's store changes.
  std::mutex loading_;

  std::mutex lists_;
  std::list<Step> steps_;  // The one used last comes first.
  // Last, since their steps use all of the above.
  std::vector<std::unique_ptr<Worker>> idle_;
  std::shared_ptr<Worker> sole_;
};

}  // namespace sluice
