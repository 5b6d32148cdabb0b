#include "job/train/skipped_images.h"

#include <vector>

#include "core/base/plural.h"
#include "core/base/status.h"
#include "job/nn/losses.h"

namespace sluice {

absl::StatusOr<int64_t> SkippedImages::See(const Dataset& data, int64_t step, const Tensor& targets) {
  const PhotoSource& photos = *data.photos();
  const int64_t per_epoch = data.batches().per_epoch();
  const std::vector<int64_t> samples = data.batches().Samples(step, 0, targets.size());
  int64_t skipped = 0;
  for (size_t row = 0; row < samples.size(); ++row) {
    if (targets.values<int64_t>()[row] != kIgnoredTarget) continue;
    ++skipped;
    const std::string name = photos.images().Name(samples[row]);
    if (!names_.insert(name).second) continue;
    const absl::Status cause = photos.loader().Check(samples[row], step / per_epoch);
    say_(absl::StrCat(
        "warning: skipping ",
        cause.ok() ? name + ": it could not be read at that time, or on another host" : cause.message()));
  }
  skipped_ += skipped;

  const bool empty = skipped == targets.size();
  const bool trains = data.mode() == Mode::kTrain;
  trained_ = trained_ || (trains && !empty);
  int64_t& empty_batches = empty_batches_[data.mode()];
  empty_batches = (step % per_epoch == 0 ? 0 : empty_batches) + (empty ? 1 : 0);
  if (empty_batches < per_epoch && (!trains || trained_ || step + 1 < steps_)) return skipped;
  const std::string_view span = !trains                      ? "the evaluation"
                                : empty_batches == per_epoch ? "an epoch"
                                                             : "the run";
  return photos.Blame(kInput, Invalid("every image of ", span, " was unreadable, and skipped"));
}

std::string SkippedImages::Summary() const {
  if (skipped_ == 0) return "";
  return absl::StrCat("; skipped ", Plural(skipped_, "sample"), " of ",
                      Plural(std::ssize(names_), "unreadable image"));
}

}  // namespace sluice
