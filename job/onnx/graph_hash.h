// Telling one ONNX graph from another that has the same weights.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "job/onnx/model.h"

namespace sluice {

// Of what the file at `path`, from which `model` was loaded, computes. The values of its weights, the order
// of its nodes and the names of what they make do not count. Checkpoints hold it, so it must never change.
absl::StatusOr<uint64_t> HashOfGraph(const std::string& path, const OnnxModel& model);

}  // namespace sluice
