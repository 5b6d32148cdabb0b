#include "test/job/onnx/model_file.h"

#include "core/base/status.h"
#include "test/job/files/scratch.h"

namespace sluice::test {
namespace {

int CodeOf(DType dtype) {
  constexpr int kCodes[] = {1, 11, 10, 16, 7, 6, 2, 9};
  return kCodes[static_cast<size_t>(dtype)];
}

}  // namespace

ModelFile::ModelFile(int opset) {
  model_.add_opset_import()->set_version(opset);
  onnx::file::Port& output = *graph().add_output();
  output.set_name("y");
  output.mutable_type()->mutable_tensor_type()->set_elem_type(CodeOf(DType::kF32));
}

ModelFile& ModelFile::Input(const std::string& name, const Shape& shape, DType dtype) {
  onnx::file::Port& port = *graph().add_input();
  port.set_name(name);
  auto& type = *port.mutable_type()->mutable_tensor_type();
  type.set_elem_type(CodeOf(dtype));
  auto& dims = *type.mutable_shape();
  for (const int64_t size : shape)
    size < 0 ? dims.add_dim()->set_dim_param("n") : dims.add_dim()->set_dim_value(size);
  return *this;
}

ModelFile& ModelFile::Store(const std::string& name, const Tensor& tensor) {
  onnx::file::Tensor& stored = *graph().add_initializer();
  stored.set_name(name);
  stored.set_data_type(CodeOf(tensor.dtype()));
  for (const int64_t size : tensor.shape()) stored.add_dims(size);
  stored.set_raw_data(std::string(static_cast<const char*>(tensor.data()), tensor.bytes()));
  return *this;
}

ModelFile& ModelFile::Store(const std::string& name, const Shape& list) {
  return Store(name, Tensor::Of({std::ssize(list)}, list));
}

ModelFile& ModelFile::Node(const std::string& type, const Names& inputs, const Names& outputs,
                           const Attributes& attributes) {
  onnx::file::Node& node = *graph().add_node();
  node.set_op_type(type);
  node.set_name("to_" + outputs[0]);
  for (const std::string& name : inputs) node.add_input(name);
  for (const std::string& name : outputs) node.add_output(name);
  for (const auto& [name, value] : attributes) {
    onnx::file::Attribute& attribute = *node.add_attribute();
    attribute.set_name(name);
    constexpr int kTypes[] = {2, 1, 3, 7};
    attribute.set_type(kTypes[value.index()]);
    if (const auto* integer = std::get_if<int>(&value)) attribute.set_i(*integer);
    if (const auto* real = std::get_if<float>(&value)) attribute.set_f(*real);
    if (const auto* text = std::get_if<std::string>(&value)) attribute.set_s(*text);
    if (const auto* list = std::get_if<Shape>(&value))
      attribute.mutable_ints()->Add(list->begin(), list->end());
  }
  return *this;
}

absl::StatusOr<OnnxModel> ModelFile::Load(const Names& also_trained) const {
  return OnnxModel::Load(WriteBytes("model/m.onnx", model_.SerializeAsString()), also_trained);
}

absl::StatusOr<Tensor> ModelFile::Run(const Tensors& inputs) const {
  ASSIGN_OR_RETURN(const OnnxModel model, Load());
  ASSIGN_OR_RETURN(const Tensors outputs, Predict(model, inputs));
  return outputs.at("y");
}

absl::StatusOr<Tensors> Predict(const OnnxModel& model, const Tensors& inputs, DeviceKind device) {
  ASSIGN_OR_RETURN(const Predictor predictor,
                   model.Job().Device(device).Threads(1).MemoryLimit(int64_t{1} << 28).CompilePredictor());
  return predictor.Run(inputs);
}

void ExpectOnnxRuntimesResults(const std::string& folder, DeviceKind device) {
  const OnnxModel model = Must(OnnxModel::Load(folder + "operators.onnx"));
  Tensors expected = Must(LoadSafetensors(folder + "operators.safetensors"));
  Tensors inputs;
  for (const OnnxModel::Port& port : model.inputs()) inputs.insert(expected.extract(port.name));
  const Tensors outputs = Must(Predict(model, inputs, device));
  ASSERT_EQ(outputs.size(), expected.size());
  for (const auto& [name, tensor] : expected) {
    EXPECT_EQ(outputs.at(name).dtype(), tensor.dtype()) << name;
    EXPECT_TRUE(Near({{name, outputs.at(name)}}, {{name, tensor}}, 1e-5));
  }
}

}  // namespace sluice::test
