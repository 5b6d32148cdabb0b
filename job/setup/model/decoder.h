// A family of causal language models, which can take packed text and generate.
#pragma once

#include <optional>

#include "job/nn/sequences.h"
#include "job/setup/model/family.h"

namespace sluice {

class Decoder : public Family {
 public:
  virtual Value Logits(const Scope& scope, Value tokens, const nn::Sequences& sequences) const = 0;
  // The most tokens in a text, if there is a limit.
  virtual std::optional<int64_t> context() const = 0;

  Outputs Forward(const Scope& scope, const std::map<std::string, Value>& inputs,
                  const std::set<std::string>& /*logits*/) const override {
    return {{kOutput, Logits(scope, inputs.at(kInput), SequencesOf(inputs))}};
  }

 protected:
  static nn::Sequences SequencesOf(const std::map<std::string, Value>& inputs) {
    return inputs.contains(kPosition) ? nn::Sequences::Packed(inputs.at(kPosition)) : nn::Sequences();
  }
  static Traits CommonTraits() {
    return {.inputs = {{kInput, DType::kI64}},
            .optional_inputs = {{kPosition, DType::kI64}},
            .sample = {-1},
            .language = true};
  }
};

}  // namespace sluice
