// `sluice run`
#include "core/base/status.h"
#include "job/setup/job_setup.h"
#include "tools/cli/commands/commands.h"

namespace sluice {

absl::StatusOr<int> RanksOfJob(const JobOptions& options) {
  ASSIGN_OR_RETURN(const JobFile file, JobFile::Read(options.path, options.overrides));
  return file.job.launch().nproc_per_node();
}

absl::Status RunJob(const JobOptions& options, const RunOptions& flags, const Cluster& cluster, int* signal) {
  ASSIGN_OR_RETURN(Run run,
                   Run::In(flags.folder.value_or(RunFolder::DefaultFor(options.path)), flags, cluster));
  ASSIGN_OR_RETURN(const JobSetup setup, run.resumes()
                                             ? JobSetup::LoadToResume(options, run.folder(), cluster)
                                             : JobSetup::Load(options, cluster));
  ASSIGN_OR_RETURN(const RunEnd outcome, run.Train(setup));
  if (signal != nullptr) *signal = outcome.signal;
  return absl::OkStatus();
}

}  // namespace sluice
