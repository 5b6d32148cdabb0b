#include "job/cluster.h"

#include <algorithm>
#include <cmath>
#include <mutex>

#include "comm/control/frame.h"
#include "comm/control/peers.h"
#include "core/base/status.h"
#include "job/ranks/cluster_state.h"
#include "kernels/cpu/device.h"
#include "kernels/cpu/runtime/host.h"

namespace sluice {
namespace {

std::unique_ptr<Peers> Alone() { return std::move(InProcessPeers(1)[0]); }

absl::StatusOr<Cluster::State> Join() {
  ASSIGN_OR_RETURN(const RankEnvironment environment, ReadRankEnvironment());
  ASSIGN_OR_RETURN(std::unique_ptr<Peers> peers, JoinPeers(environment));
  return Cluster::State{std::move(peers), environment.local_rank, environment.local_size};
}

}  // namespace

Cluster::Cluster() : state_(std::make_shared<State>(Alone())) {}
Cluster::Cluster(std::shared_ptr<State> state) : state_(std::move(state)) {}

Cluster Cluster::FromEnvironment() {
  // A process is one rank, and can join only once.
  static std::mutex mutex;
  static std::shared_ptr<State> joined;
  const std::lock_guard lock(mutex);
  if (joined != nullptr) return Cluster(joined);
  absl::StatusOr<State> state = Join();
  if (!state.ok()) {
    Cluster failed;
    failed.Fail(state.status());
    return failed;
  }
  Cluster cluster(std::make_shared<State>(*std::move(state)));
  if (cluster.size() > 1) joined = cluster.state_;
  return cluster;
}

std::vector<Cluster> Cluster::InProcess(int ranks) {
  std::vector<Cluster> clusters;
  for (std::unique_ptr<Peers>& peers : InProcessPeers(ranks)) {
    const int rank = peers->rank();
    clusters.push_back(Cluster(std::make_shared<State>(std::move(peers), rank, ranks, true)));
  }
  return clusters;
}

int Cluster::rank() const { return state_->peers->rank(); }
int Cluster::size() const { return state_->peers->size(); }
absl::Status Cluster::status() const { return state_->peers->status(); }
void Cluster::Fail(const absl::Status& status) const { state_->peers->Fail(status); }

absl::Status Cluster::Agree(const absl::Status& status) const {
  return AgreeOn(Peers::Channel::kMain, *this, status);
}

absl::Status AgreeOn(Peers::Channel channel, const Cluster& cluster, const absl::Status& status) {
  RETURN_IF_ERROR(cluster.status());
  ASSIGN_OR_RETURN(const std::vector<std::string> all,
                   StateOf(cluster).peers->AllGatherOn(channel, PackStatus(status)));
  for (const std::string& message : all) RETURN_IF_ERROR(UnpackStatus(message));
  return absl::OkStatus();
}

int RanksSharingCores(const Cluster& cluster) {
  const Cluster::State& rank = StateOf(cluster);
  // Wherever they run, a node's ranks share its quota.
  const std::optional<double> quota = cpu::CpuQuota();
  const int by_quota = quota ? static_cast<int>(std::ceil(rank.local_size * AvailableCores() / *quota)) : 1;
  return std::max(rank.peers->RanksSharingCores(), std::min(by_quota, rank.local_size));
}

}  // namespace sluice
