// A model from an ONNX file, to serve or to train.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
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
  // What an output is, as far as the model's last operators show.
  enum class Meaning : uint8_t {
    kUnknown,
    kLogits,         // Of a linear layer or a convolution, or the logarithms of probabilities.
    kProbabilities,  // Of a softmax, or an average of several.
    kSigmoids,       // Probabilities that need not add up to 1.
  };

  struct Port {
    std::string name;
    DType dtype = DType::kF32;  // As the model computes it: f32 where the file says f64.
    // With -1 for a symbolic size. Absent where the file does not give the rank.
    std::optional<Shape> shape;
    Meaning meaning = Meaning::kUnknown;
  };

  // Reads the file and its external weights. The error lists every node that cannot run. Initialisers
  // that match a shell pattern of `also_trained` are parameters, whatever the file says or leaves open.
  // `saved` names the tensors of a run that is to be served or resumed, which stay weights as they are
  // stored.
  static absl::StatusOr<OnnxModel> Load(const std::string& path,
                                        const std::vector<std::string>& also_trained = {},
                                        const std::set<std::string>& saved = {});
  // For JobBuilder::Plan: it leaves the layers' weights unread, so in a job that ran they would start as
  // zeros.
  static absl::StatusOr<OnnxModel> LoadForPlanning(const std::string& path,
                                                   const std::vector<std::string>& also_trained = {},
                                                   const std::set<std::string>& saved = {});

  const std::vector<Port>& inputs() const;
  const std::vector<Port>& outputs() const;
  // The initialisers that training changes unless they are frozen, and those that are running statistics.
  // Together they are the model's weights, under these names, and start from the file's values.
  const std::vector<std::string>& parameters() const;
  const std::vector<std::string>& statistics() const;
  // The other initialisers that have a name of the model's own, such as masks and index tables. They are
  // constants, but a framework that loads the weights may expect them too.
  const Tensors& buffers() const;
  // Whether sluice.export wrote the file, and then the further names of tied tensors, with their first.
  bool is_lossless() const;
  std::map<std::string, std::string> ties() const;
  // What someone who trains it should know, such as that the exporter may have removed dropout.
  const std::vector<std::string>& training_warnings() const;
  // How many batch norms were exported in evaluation mode, and so keep their running statistics.
  int64_t fixed_batch_norms() const;

  // Adds the model to the one that is being built, like a layer. Training fails if the exporter has changed
  // the parameters, or if an initialiser that could be a buffer is neither frozen nor in `also_trained`.
  Outputs operator()(const Scope& scope, const std::map<std::string, Value>& inputs) const;
  // Likewise, but an output of probabilities gives their logarithms, which are what CrossEntropy takes.
  // That goes for all outputs, or `only` for those named.
  Outputs Logits(const Scope& scope, const std::map<std::string, Value>& inputs,
                 const std::optional<std::set<std::string>>& only = std::nullopt) const;
  // The same model without those two failures, for a job that compiles a training step but runs none.
  OnnxModel WithoutTrainingChecks() const;

  // A job of this model alone with its inputs declared, for CompilePredictor. Only there may a size depend on
  // the weights.
  JobBuilder Job() const;

  // Writes the graph for inference, with these parameters and statistics. Beyond 2 GB they go to `path`.data.
  absl::Status Save(const std::string& path, const Tensors& weights) const;

 private:
  struct Content;
  static absl::StatusOr<OnnxModel> Read(const std::string& path, const std::vector<std::string>& also_trained,
                                        const std::set<std::string>& saved, bool with_weights);
  explicit OnnxModel(std::shared_ptr<const Content> content) : content_(std::move(content)) {}

  std::shared_ptr<const Content> content_;
  bool check_training_ = true;
};

}  // namespace sluice
