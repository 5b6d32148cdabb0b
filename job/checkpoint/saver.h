// Copies a rank's share of the state between two steps, and writes it while later steps run.
#pragma once

#include <memory>
#include <set>
#include <string>
#include <thread>

#include "absl/status/status.h"
#include "actor/variable_store.h"
#include "job/checkpoint/archive.h"
#include "job/cluster.h"
#include "job/compile/job_compiler.h"
#include "job/io/file_system.h"
#include "job/program.h"

namespace sluice::checkpoint {

// All ranks make the same calls, each from one thread. A save that fails stops the job.
class Saver {
 public:
  // The device must outlive it.
  Saver(Cluster cluster, Device& device, double timeout_seconds);
  // Waits.
  ~Saver();

  // Needs the store to itself until it returns, and follows a Wait that succeeded. Without room for a copy of
  // the share, it writes straight from the store, and returns when that is done.
  absl::Status Start(VariableStore& store, const JobCompiler& compiler, const std::string& folder,
                     const SaveOptions& options);
  // Gives up on a save that makes no progress for the timeout, or that outlasts the job's failure by seconds.
  absl::Status Wait();

  // Keeps a damaged checkpoint from counting among those that are kept.
  void Distrust(const std::string& path) {
    damaged_.insert(path);
    folder_.clear();
  }

  // For tests: from now on, the saves that start in this process write through `files`.
  static void WriteThrough(FileSystem& files);

 private:
  struct Shares;
  class Writing;

  Cluster cluster_;
  Device& device_;
  double timeout_seconds_;
  int64_t available_bytes_;  // Before the job took any.
  std::shared_ptr<const Shares> shares_;
  Memory buffer_;  // For the shares, if there is room.
  std::string folder_;
  std::shared_ptr<Archive::Kept> kept_;  // There.
  std::set<std::string> damaged_;
  std::shared_ptr<Writing> writing_;
  std::thread writer_;
  absl::Status failure_;
};

}  // namespace sluice::checkpoint
