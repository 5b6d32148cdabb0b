// The parts of reading a file that need its Protobuf messages.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "core/tensor.h"
#include "job/onnx/onnx.pb.h"

namespace sluice::onnx {

// In its computed type. External data must lie in the folder of `model_path`.
absl::StatusOr<Tensor> ReadTensor(const file::Tensor& stored, const std::string& model_path);

// Replaces each call of one of the model's own functions by that function's nodes.
absl::Status InlineFunctions(file::Model& model);

}  // namespace sluice::onnx
