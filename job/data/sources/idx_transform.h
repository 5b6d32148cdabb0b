// Pad-and-crop, flip and normalisation, for images that are arrays already.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "job/config/job_file.h"
#include "job/program.h"

namespace sluice {

class IdxTransform {
 public:
  // Nothing, if the job leaves these samples as they are. `dtype` is that of the model's input.
  static absl::StatusOr<std::optional<IdxTransform>> Of(const JobFile& file, Mode mode, const Shape& sample,
                                                        DType dtype);

  // `images` is f32 [N,C,H,W], and `rows` has the same shape.
  void Apply(const Tensor& images, std::span<const int64_t> samples, int64_t epoch, const Tensor& rows) const;

 private:
  uint64_t seed_ = 0;
  std::optional<int> padding_;  // Without it, nothing is random.
  std::vector<float> mean_;
  std::vector<float> std_;
};

}  // namespace sluice
