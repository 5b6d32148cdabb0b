// The account of `data.image.skip_unreadable`. A skipped sample shows as an ignored target, and the targets
// are then among a step's outputs, so one rank can keep the account for all.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "job/train/dataset.h"

namespace sluice {

class SkippedImages {
 public:
  // Training ends after `steps`. `say` gets one warning for each image.
  SkippedImages(int64_t steps, std::function<void(const std::string&)> say)
      : steps_(steps), say_(std::move(say)) {}

  // Returns how many of these targets, the first of the batch of `step`, were skipped. It is an error if that
  // leaves an epoch, an evaluation or the whole run with nothing.
  absl::StatusOr<int64_t> See(const Dataset& data, int64_t step, const Tensor& targets);

  // To end a sentence with; or empty.
  std::string Summary() const;

 private:
  int64_t steps_;
  std::function<void(const std::string&)> say_;
  std::set<std::string> names_;
  int64_t skipped_ = 0;
  bool trained_ = false;
  std::map<Mode, int64_t> empty_batches_;  // Since this epoch began.
};

}  // namespace sluice
