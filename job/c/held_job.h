// A job file's model, loss and optimizer, for a caller that brings each batch itself.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "job/setup/model/job_model.h"

namespace sluice::c {

// As the functions of job/c.h.
class HeldJob {
 public:
  static absl::StatusOr<std::unique_ptr<HeldJob>> Open(const std::string& text, const Tensors& example,
                                                       const Cluster& cluster);

  absl::StatusOr<Tensors> Run(Mode mode, Tensors inputs, int64_t batch);
  absl::StatusOr<Tensors> Predict(Tensors inputs, int64_t batch);
  absl::StatusOr<Tensors> Weights(WeightSet set);
  absl::Status SetWeights(const Tensors& weights);
  absl::Status Save(const std::string& folder);
  // The steps behind the checkpoint, if the folder has one.
  absl::StatusOr<std::optional<int64_t>> Restore(const std::string& folder);
  absl::Status SaveOnnx(const std::string& path);
  // An error if the job only predicts.
  absl::StatusOr<Program*> program();

 private:
  absl::Status Read(const std::string& text);
  absl::StatusOr<JobBuilder> BuildTraining(const Tensors& example);
  absl::StatusOr<Shapes> ServedShapes(const Tensors& example);
  // What a checkpoint must know of the buffers that are compiled in.
  Notes ConstantHashes() const;
  // Casts them to the types that the model takes, where that loses only digits.
  void Convert(Tensors& inputs) const;

  Cluster cluster_;
  JobFile file_;
  std::optional<JobModel> model_;
  std::map<std::string, DType> types_;  // Of the inputs.
  std::set<std::string> own_folders_;   // That it has saved to, or restored from.
  std::optional<Program> program_;
  std::optional<Predictor> predictor_;
};

}  // namespace sluice::c
