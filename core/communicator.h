// How ranks reach each other: small control messages through Peers, tensors through a Communicator.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "core/device.h"
#include "core/tensor.h"

namespace sluice {

// This rank's link to the others, and the one place where the job's first failure is kept.
// Destroying it says goodbye; a rank that vanishes without that fails the job.
class Peers {
 public:
  virtual ~Peers() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Every rank's message, in rank order. All ranks call it in the same order, one thread at a time.
  // Returns an error rather than wait for a rank that has failed or left.
  virtual absl::StatusOr<std::vector<std::string>> AllGather(const std::string& message) = 0;

  // Stops the job: every rank's status() soon has this code and message. The first failure wins.
  virtual void Fail(const absl::Status& status) = 0;
  // Cheap enough to poll. Both this and Fail may be called from any thread.
  virtual absl::Status status() const = 0;
};

// Lets tests run several ranks on one GPU, which is correct but very slow.
inline bool RanksMayShareGpus() {
  const char* setting = std::getenv("SLUICE_TEST_SHARE_GPU");
  return setting != nullptr && std::string_view(setting) == "1";
}

// Collectives over all ranks, which issue them in one order, each from one thread. A call that has to
// wait gives up once Peers::status() is an error. Must not outlive its Peers or its Device.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // Sums `count` elements of f32, f64, i64, i32 or u8 in place, as work on `stream`. Every rank gets
  // the same bits.
  virtual absl::Status AllReduce(Stream& stream, void* data, int64_t count, DType dtype) = 0;

  // An error in work that was issued earlier. Any thread may ask.
  virtual absl::Status Poll() = 0;
  // Ends unfinished collectives after a failure. No other thread may be inside the communicator.
  virtual void Abort() = 0;
};

}  // namespace sluice
