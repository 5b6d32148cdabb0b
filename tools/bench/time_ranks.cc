// How the control plane and checkpoints grow with the ranks. Run it under `sluice launch`.
#include <cstdio>
#include <ctime>
#include <string>

#include "core/base/status.h"
#include "job/sluice.h"
#include "job/train/report.h"

namespace sluice {
namespace {

constexpr int kTensors = 20;

// Ranks outnumber cores here, so it is a rank's processor time that tells what it would take by itself.
absl::Status Report(const char* what, int repeats, const std::function<absl::Status()>& work) {
  Stopwatch clock;
  const std::clock_t start = std::clock();
  for (int i = 0; i < repeats; ++i) RETURN_IF_ERROR(work());
  const double busy = 1e3 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
  const Cluster cluster = Cluster::FromEnvironment();
  if (cluster.rank() == 0 || cluster.rank() == cluster.size() - 1) {
    std::printf("%s on rank %d: %.1f ms of its processor, in %.0f ms\n", what, cluster.rank(), busy / repeats,
                clock.LapMilliseconds() / repeats);
  }
  return cluster.Agree(absl::OkStatus());
}

absl::Status Measure(const std::string& folder) {
  RETURN_IF_ERROR(Report("joining", 1, [] { return Cluster::FromEnvironment().status(); }));
  const Cluster cluster = Cluster::FromEnvironment();
  RETURN_IF_ERROR(Report("an agreement", 10, [&] { return cluster.Agree(absl::OkStatus()); }));
  if (folder.empty()) return absl::OkStatus();
  JobBuilder job([](const Scope& scope, const Inputs& in) -> Outputs {
    Value x = in["x"];
    for (int i = 0; i < kTensors; ++i)
      x = x * (scope / i).Parameter("weight", {4096}, Initializer::Constant(1));
    return {{"loss", Mean(x)}};
  });
  job.Input("x", {cluster.size(), 4096}).Minimize("loss", Sgd{}).Parallelize({.shard = Shard::kParameters});
  ASSIGN_OR_RETURN(Program program, job.Device(DeviceKind::kCpu).Threads(1).Compile(cluster));
  RETURN_IF_ERROR(Report("a save", 1, [&] {
    RETURN_IF_ERROR(program.Save(folder));
    return program.Wait();
  }));
  return Report("a restore", 1, [&] { return program.Restore(folder).status(); });
}

}  // namespace
}  // namespace sluice

int main(int argc, char** argv) {
  if (argc > 2) {
    std::fprintf(stderr,
                 "usage: sluice launch --nproc-per-node N time_ranks [NEW_FOLDER, for checkpoints]\n");
    return 2;
  }
  const absl::Status status = sluice::Measure(argc == 2 ? argv[1] : "");
  if (!status.ok()) std::fprintf(stderr, "time_ranks: %s\n", std::string(status.message()).c_str());
  return status.ok() ? 0 : 1;
}
