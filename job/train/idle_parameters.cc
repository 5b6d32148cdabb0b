#include "job/train/idle_parameters.h"

#include "absl/strings/str_join.h"
#include "job/runner/runner.h"

namespace sluice {

IdleParameters::IdleParameters(Program& program) {
  const Runner& runner = RunnerOf(program);
  for (const auto& [name, variable] : runner.compiler().variables()) {
    if (variable.kind == Variable::Kind::kParameter && !runner.spec().training.Freezes(name))
      names_.push_back(name);
  }
}

void IdleParameters::See(const Tensors& outputs) {
  const auto squares = outputs.find(kGradientSquaresOutput);
  if (squares == outputs.end()) return;
  idle_.resize(squares->second.size(), true);
  for (size_t i = 0; const float sum : squares->second.values<float>()) {
    if (sum != 0) idle_[i] = false;
    ++i;
  }
}

std::string IdleParameters::Warning() const {
  std::vector<std::string> idle;
  for (size_t i = 0; i < idle_.size(); ++i) {
    if (idle_[i]) idle.push_back(names_[i]);
  }
  if (idle.empty()) return "";
  return absl::StrCat(
      "warning: these parameters had a gradient of zero in every step: ", absl::StrJoin(idle, ", "),
      ". A bare export loses detach(), which can cause that; sluice.export keeps it");
}

}  // namespace sluice
