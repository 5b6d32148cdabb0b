// What a Program holds: a rank's device, its plans, and the executor that runs them.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "actor/executor.h"
#include "job/checkpoint/saver.h"
#include "job/compile/job_compiler.h"
#include "job/planner/planner.h"
#include "job/program.h"
#include "job/ranks/backend.h"

namespace sluice {

class Program::Impl {
 public:
  struct Prepared {
    int plan = 0;
    std::vector<Port> inputs;
    std::vector<Port> outputs;
    std::vector<IndexRule> index_rules;
  };

  // All ranks call these two together, and all get the same error.
  static absl::StatusOr<std::unique_ptr<Impl>> Create(const JobSpec& spec, const Cluster& cluster);
  absl::StatusOr<const Prepared*> Find(StepKind kind);
  // Sets the `load` and `consume` of `callbacks` from the request's, and queues the step.
  absl::Status Submit(StepRequest request, StepCallbacks callbacks);

  // The batch sizes that are compiled for `mode`, and the job's own.
  std::vector<int64_t> KnownBatches(Mode mode) const;
  const JobCompiler& compiler() const { return compiler_; }

  const Decision& decision() const { return decision_; }
  const JobSpec& spec() const { return spec_; }
  const Cluster& cluster() const { return cluster_; }
  Device& device() const { return *backend_.device; }
  Executor& executor() const { return *executor_; }
  checkpoint::Saver& saver() { return saver_; }
  void AddNotice(std::string notice) { decision_.notices.push_back(std::move(notice)); }

 private:
  Impl(JobSpec spec, Cluster cluster, Backend backend, Decision decision);

  absl::Status Prepare(const std::vector<StepKind>& kinds);
  absl::Status CheckRanksMatch(const std::vector<StepKind>& kinds,
                               const std::vector<CompiledStep>& steps) const;
  absl::Status StartExecutor();

  JobSpec spec_;
  Cluster cluster_;
  Backend backend_;
  int64_t available_bytes_;  // For all plans together.
  Decision decision_;
  JobCompiler compiler_;
  std::map<StepKind, Prepared> prepared_;
  checkpoint::Saver saver_;
  std::unique_ptr<Communicator> communicator_;
  std::unique_ptr<Executor> executor_;  // Last, since its steps use all of the above.
};

}  // namespace sluice
