// A run's LoRA adapters, on the host.
#pragma once

#include <string>

#include "job/program.h"
#include "job/train/saved_form.h"

namespace sluice {

class Adapters {
 public:
  static constexpr char kWeightsFile[] = "adapter/adapter_model.safetensors";
  static constexpr char kConfigFile[] = "adapter/adapter_config.json";

  // Every rank calls it, and the one that `keeps` them gets them.
  static absl::StatusOr<Adapters> Gather(Program& program, WeightSet set, const SavedForm::Adapters& form,
                                         bool keeps);

  // A weight of the model, with its adapter's product added if it has one.
  Tensor Merged(const std::string& name, const Tensor& weight) const;
  absl::Status SaveForPeft(const std::string& run_folder) const;

 private:
  SavedForm::Adapters form_;
  Tensors weights_;
};

}  // namespace sluice
