#include "job/step_inputs.h"

#include <algorithm>

#include "core/status.h"
#include "job/nn/losses.h"

namespace sluice {

absl::Status CheckTensors(const std::vector<Port>& ports, const Tensors& tensors, int64_t rows) {
  for (const auto& [name, tensor] : tensors) {
    if (std::ranges::count(ports, name, &Port::name) == 0)
      return Invalid("a step takes no input \"", name, "\"");
  }
  for (const Port& port : ports) {
    const auto found = tensors.find(port.name);
    if (found == tensors.end()) return Invalid("the input \"", port.name, "\" is missing");
    TensorType wanted = port.type;
    wanted.shape[0] = rows;
    if (const TensorType given{found->second.dtype(), found->second.shape()}; given != wanted) {
      return Invalid("the input \"", port.name, "\" is ", ToString(given), ", but must be ",
                     ToString(wanted));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckClasses(const std::vector<Port>& ports, const Tensors& tensors, int64_t first_row) {
  for (const Port& port : ports) {
    if (!port.classes) continue;
    const Tensor tensor = tensors.at(port.name).Cast(DType::kI64);
    const std::span<const int64_t> targets = tensor.values<int64_t>();
    const auto wrong = std::ranges::find_if(targets, [classes = *port.classes](int64_t target) {
      return target != kIgnoredTarget && (target < 0 || target >= classes);
    });
    if (wrong == targets.end()) continue;
    const int64_t row = first_row + (wrong - targets.begin()) / (tensor.size() / tensor.shape()[0]);
    return Invalid("the input \"", port.name, "\" has the class ", *wrong, " in sample ", row,
                   " of the batch, but classes are 0 to ", *port.classes - 1, ", or ", kIgnoredTarget,
                   " for none");
  }
  return absl::OkStatus();
}

}  // namespace sluice
