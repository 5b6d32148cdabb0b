// Takes a caller's tensors to a step's buffers.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "actor/executor.h"
#include "job/runner/ready_step.h"

namespace sluice {

class Feed {
 public:
  // For `inputs` of the step's types, which must outlive it. They have the `whole` batch, or this rank's
  // rows. Checks their indices.
  static absl::StatusOr<Feed> Of(const ReadyStep& step, const Tensors& inputs, bool whole, int ranks,
                                 Executor& executor);

  // Those on the GPU, which the step uses where they are. Empty if there are none.
  const std::vector<void*>& loans() const { return loans_; }
  // All the others.
  void CopyTo(std::span<void* const> buffers) const;

 private:
  std::vector<std::span<const char>> pieces_;  // For each buffer.
  std::vector<void*> loans_;
  std::vector<Tensor> downloads_;
};

}  // namespace sluice
