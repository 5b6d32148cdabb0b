// A model from an ONNX file, to serve or to train.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/tensor.h"
#include "job/builder.h"
#include "job/scope.h"

namespace sluice {

// Copies share the file's content, which never changes.
class OnnxModel {
 public:
  struct Port {
    std::string name;
    DType dtype = DType::kF32;  // As the model computes it: f32 where the file says f64.
    // With -1 for a symbolic size. Absent where the file does not give the rank.
    std::optional<Shape> shape;
  };

  // Reads the file and its external weights. The error lists every node that cannot run. Initialisers
  // that match a shell pattern of `also_trained` are parameters even if they look like constants.
  static absl::StatusOr<OnnxModel> Load(const std::string& path,
                                        const std::vector<std::string>& also_trained = {});

  const std::vector<Port>& inputs() const;
  const std::vector<Port>& outputs() const;
  // The initialisers that training changes unless they are frozen, and those that are running statistics.
  // Together they are the model's weights, under these names, and start from the file's values.
  const std::vector<std::string>& parameters() const;
  const std::vector<std::string>& statistics() const;
  // The other initialisers that have a name of the model's own, such as masks and index tables. They are
  // constants, but a framework that loads the weights may expect them too.
  const Tensors& buffers() const;
  // What someone who trains it should know, such as that the exporter has folded batch norm away.
  const std::vector<std::string>& training_warnings() const;

  // Adds the model to the one that is being built, like a layer.
  Outputs operator()(const Scope& scope, const std::map<std::string, Value>& inputs) const;

  // A job of this model alone with its inputs declared, for CompilePredictor.
  JobBuilder Job() const;

 private:
  struct Content;
  explicit OnnxModel(std::shared_ptr<const Content> content) : content_(std::move(content)) {}

  std::shared_ptr<const Content> content_;
};

}  // namespace sluice
