// Finds the parameters that a run was meant to train, but whose gradients were always zero.
#pragma once

#include <string>
#include <vector>

#include "job/program.h"

namespace sluice {

// It finds none unless the program has Training::reports_squares.
class IdleParameters {
 public:
  explicit IdleParameters(Program& program);

  void See(const Tensors& outputs);
  // Empty if there are none.
  std::string Warning() const;

 private:
  std::vector<std::string> names_;
  std::vector<bool> idle_;  // Empty before the first step.
};

}  // namespace sluice
