#include "job/image/recipe.h"

namespace sluice::image {

class Preparer::Impl {};
Preparer::Preparer(const Recipe& /*recipe*/) {}
Preparer::~Preparer() = default;
absl::StatusOr<Box> Preparer::Prepare(std::string_view, uint64_t, uint8_t*) { return absl::UnimplementedError("Not built"); }
absl::Status Preparer::Prepare(std::string_view, uint64_t, float*) { return absl::UnimplementedError("Not built"); }
Shift DrawShift(uint64_t, int) { return {}; }

}  // namespace sluice::image
