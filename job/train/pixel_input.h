// How photographs travel from the loader to the model: as [N,H,W,3], which is the order that kernels want.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "core/backend/tensor_type.h"
#include "job/data/image/recipe.h"
#include "job/scope.h"

namespace sluice {

class PixelInput {
 public:
  // Bytes are a quarter as much to copy, and the device then normalises them.
  PixelInput(const image::Recipe& recipe, bool as_bytes) : recipe_(recipe), as_bytes_(as_bytes) {}

  // The program's inputs, apart from the targets.
  std::map<std::string, TensorType> Types(int64_t rows) const;
  // From those inputs: normalised f32 [N,3,H,W].
  Value Images(const Scope& scope, const Inputs& inputs) const;

 private:
  bool has_boxes() const { return as_bytes_ && recipe_.kind == image::Recipe::Kind::kSwin; }

  image::Recipe recipe_;
  bool as_bytes_;
};

}  // namespace sluice
