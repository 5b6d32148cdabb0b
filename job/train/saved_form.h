// How a run writes its model.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "job/io/safetensors_file.h"
#include "job/lora.h"

namespace sluice {

struct SavedForm {
  // They are merged into the model, and saved for PEFT as well.
  struct Adapters {
    LoraOptions options;
    bool inputs_first = false;  // In the layers' weights.
    std::string head;           // A scope that trains whole, if any.
    std::string base;           // The weights that they belong to.
  };

  Metadata metadata;
  std::optional<DType> floats;
  std::optional<int64_t> shard_bytes;
  std::optional<Adapters> adapters;
};

}  // namespace sluice
