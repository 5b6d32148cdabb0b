#pragma once

#include <string_view>

#include "core/base/status.h"
#include "core/tensor.h"

namespace sluice {

// For a user's tensor whose elements the host is about to read.
inline absl::Status CheckOnHost(std::string_view what, const Tensor& tensor) {
  if (tensor.gpu()) return Invalid(what, " is on GPU ", *tensor.gpu(), ", but must be in the host's memory");
  if (tensor.data() == nullptr && tensor.size() != 0)
    return Invalid(what, " has the shape ", ToString(tensor.shape()), ", but its data is null");
  return absl::OkStatus();
}

}  // namespace sluice
