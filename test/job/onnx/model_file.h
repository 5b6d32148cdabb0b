// Writes small ONNX models for tests.
#pragma once

#include <map>
#include <string>
#include <variant>
#include <vector>

#include "job/onnx/onnx.pb.h"
#include "test/job/api/support.h"

namespace sluice::test {

// A model whose output is the f32 tensor "y".
class ModelFile {
 public:
  using Names = std::vector<std::string>;
  using Attributes = std::map<std::string, std::variant<int, float, std::string, Shape>>;

  explicit ModelFile(int opset = 20);

  // -1 is a symbolic size.
  ModelFile& Input(const std::string& name, const Shape& shape, DType dtype = DType::kF32);
  ModelFile& Store(const std::string& name, const Tensor& tensor);
  ModelFile& Store(const std::string& name, const Shape& list);
  // The node is named "to_" and its first output.
  ModelFile& Node(const std::string& type, const Names& inputs, const Names& outputs = {"y"},
                  const Attributes& attributes = {});

  onnx::file::Model& proto() { return model_; }
  onnx::file::Graph& graph() { return *model_.mutable_graph(); }

  // Through model/m.onnx in the current folder.
  absl::StatusOr<OnnxModel> Load(const Names& also_trained = {}) const;
  absl::StatusOr<Tensor> Run(const Tensors& inputs) const;

 private:
  onnx::file::Model model_;
};

absl::StatusOr<Tensors> Predict(const OnnxModel& model, const Tensors& inputs,
                                DeviceKind device = DeviceKind::kCpu);

// Runs the operators.onnx that make_expected.py wrote into `folder`.
void ExpectOnnxRuntimesResults(const std::string& folder, DeviceKind device);

}  // namespace sluice::test
