#include "job/runner/feed.h"

#include <cstring>

#include "core/base/status.h"
#include "job/runner/step_inputs.h"

namespace sluice {

absl::StatusOr<Feed> Feed::Of(const ReadyStep& step, const Tensors& inputs, bool whole, int ranks,
                              Executor& executor) {
  Feed feed;
  feed.pieces_.resize(step.rows.size() * step.inputs.size());
  for (size_t number = 0; number < step.inputs.size(); ++number) {
    const Port& port = step.inputs[number];
    const Tensor* tensor = &inputs.at(port.name);
    if (tensor->size() == 0) continue;
    // The host checks indices, and that ranks share an input.
    if (tensor->gpu() && (port.holds_indices() || (!port.batched && ranks > 1))) {
      ASSIGN_OR_RETURN(feed.downloads_.emplace_back(), executor.Download(*tensor));
      tensor = &feed.downloads_.back();
    }
    const bool has_all = whole || !port.batched;
    if (port.holds_indices() && has_all) RETURN_IF_ERROR(CheckIndices(port, *tensor, 0));

    char* start = static_cast<char*>(tensor->gpu() ? tensor->gpu_data() : tensor->data());
    const int64_t row_bytes = port.batched ? tensor->bytes() / tensor->shape()[0] : 0;
    int64_t taken = 0;
    for (size_t buffer = number; const Range rows : step.rows) {
      const std::span piece(start + (whole ? rows.begin : taken) * row_bytes,
                            port.batched ? rows.size * row_bytes : tensor->bytes());
      if (port.holds_indices() && !has_all) {
        Shape shape = tensor->shape();
        shape[0] = rows.size;
        RETURN_IF_ERROR(CheckIndices(
            port, Tensor(tensor->dtype(), shape, {std::shared_ptr<void>(), piece.data()}), rows.begin));
      }
      if (tensor->gpu()) {
        feed.loans_.resize(feed.pieces_.size());
        if (!piece.empty()) feed.loans_[buffer] = piece.data();
      } else {
        feed.pieces_[buffer] = piece;
      }
      taken += rows.size;
      buffer += step.inputs.size();
    }
  }
  return feed;
}

void Feed::CopyTo(std::span<void* const> buffers) const {
  for (size_t i = 0; i < pieces_.size(); ++i) {
    if (!pieces_[i].empty()) std::memcpy(buffers[i], pieces_[i].data(), pieces_[i].size());
  }
}

}  // namespace sluice
