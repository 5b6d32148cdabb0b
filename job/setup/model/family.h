// What a job needs to know of one kind of model. Each kind is one file in ../families.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "job/config/job_file.h"
#include "job/data/sources/stock_source.h"
#include "job/onnx/model.h"
#include "nlohmann/json_fwd.hpp"
#include "scheduler/options.h"

namespace sluice {

// What a built-in model calls its output. Its input is kInput.
inline constexpr char kOutput[] = "output";

struct Pretrained;

class Family {
 public:
  using Port = OnnxModel::Port;

  struct Traits {
    std::vector<Port> inputs{{.name = kInput}};
    std::vector<Port> optional_inputs;  // Like the first, and given if the data has such columns.
    std::vector<Port> outputs{{.name = kOutput, .meaning = OnnxModel::Meaning::kLogits}};
    Shape sample;  // Of the first input, with -1 for a size that may be any.
    // The key that gives the number of values in a sample, if their shape is all the same to the model.
    std::string flat_sample_key;
    std::optional<int64_t> sample_outputs;  // Where that saves recording the model.
    bool language = false;                  // It takes token ids, and has its classes on the last axis.
    bool imported = false;                  // Its own file has its first weights and its inputs' exact types.
    // The scope of a classifier's last layer, here and in transformers. Such a family has the key `classes`.
    std::string head;
    std::string transformers_head;
    bool head_may_be_absent = false;  // From the weights.
    // The keys that weights may decide, and that the files which we save therefore record.
    std::vector<std::string> recorded_keys;
    std::vector<std::string> lora_targets;  // PEFT's usual ones. Without any, the family takes no adapters.
    bool inputs_first = false;              // In the weights of its linear layers.
  };

  // `model` must outlive the result, which follows any later changes to it.
  static std::unique_ptr<Family> Of(const config::Model& model);
  // Gives `model`, which has none, the family that a config.json describes.
  static absl::Status Choose(const nlohmann::json& config, config::Model& model);
  // For a variable's initializer. `key` is the family's in `model`.
  template <typename Kind>
  static bool Register(const std::string& key) {
    return Makers().emplace(key, [] { return std::unique_ptr<Family>(new Kind); }).second;
  }
  virtual ~Family() = default;

  // Reads the files that its keys name. `weights` may be null; `saved` names the tensors of a run that is
  // resumed.
  virtual absl::Status Open(const JobFile& /*file*/, JobFile::Use /*use*/, const Pretrained* /*weights*/,
                            const std::set<std::string>& /*saved*/) {
    return absl::OkStatus();
  }

  virtual Traits traits() const = 0;
  // Those of the outputs `logits` that are probabilities give their logarithms.
  virtual Outputs Forward(const Scope& scope, const std::map<std::string, Value>& inputs,
                          const std::set<std::string>& logits) const = 0;

  // Null unless the model is imported.
  virtual const OnnxModel* onnx() const { return nullptr; }

  // Gives `keys` what they leave to a folder's config.json. Refuses other values, and arithmetic that the
  // family lacks.
  virtual absl::Status FollowConfig(const nlohmann::json& /*config*/, config::Model& /*keys*/) const {
    return absl::OkStatus();
  }

  virtual bool Recognises(const nlohmann::json& /*config*/) const { return false; }
  // Gives `keys` what else a job that named the family would have to say itself, dropout included.
  virtual absl::Status Complete(const Pretrained& /*folder*/, JobFile::Use /*use*/,
                                config::Model& /*keys*/) const {
    return absl::OkStatus();
  }
  // Adds what transformers needs to load the weights that we save. `config` is their folder's, or empty.
  virtual void WriteConfig(nlohmann::json& /*config*/) const {}

  // A word for the form of these weights' names, which checkpoints keep. It is empty for the family's own.
  virtual std::string NamingOf(const Tensors& /*weights*/) const { return ""; }
  // From and to that form. The second may be given any part of the weights.
  virtual absl::StatusOr<Tensors> FromFile(Tensors weights, const std::string& /*naming*/) const {
    return weights;
  }
  virtual Tensors ToFile(Tensors weights, const std::string& /*naming*/) const { return weights; }
  // A pattern in the family's own names, from one that may be written as its files have them.
  virtual std::string OwnPattern(const std::string& pattern) const { return pattern; }

  // Which tensors train, where the user cannot tell.
  struct TrainingNotes {
    std::string lines;
    std::string log;
  };
  virtual TrainingNotes DescribeTraining(const Training& /*training*/) const { return {}; }
  // By dotted key: what a checkpoint must know of the model besides its keys.
  virtual absl::StatusOr<Notes> Identity() const { return Notes(); }

 protected:
  const config::Model& model() const { return *model_; }

 private:
  static std::map<std::string, std::unique_ptr<Family> (*)()>& Makers();

  const config::Model* model_ = nullptr;
};

// "model.resnet"
std::string FamilyKey(const config::Model& model);

}  // namespace sluice
