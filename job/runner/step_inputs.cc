#include "job/runner/step_inputs.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "job/nn/losses.h"
#include "job/record/index_checks.h"

namespace sluice {
namespace {

TensorType TypeOfTensor(const Tensor& tensor) { return {tensor.dtype(), tensor.shape()}; }

template <typename Named>
absl::Status CheckKnown(std::string_view what, const std::vector<Named>& known, const Tensors& tensors) {
  for (const auto& [name, tensor] : tensors) {
    if (std::ranges::count(known, name, &Named::name) == 0) {
      const auto print = [](std::string* out, const Named& each) { out->append(each.name); };
      return Invalid("a step has no ", what, " \"", name, "\"; it has: ", absl::StrJoin(known, ", ", print));
    }
    if (tensor.data() == nullptr && tensor.size() != 0)
      return Invalid("the ", what, " \"", name, "\" is ", ToString(TypeOfTensor(tensor)),
                     ", but its data is null");
  }
  return absl::OkStatus();
}

// `wanted` may have kAnySize.
absl::Status CheckTensor(std::string_view what, const std::string& name, const TensorType& wanted,
                         const Tensors& tensors) {
  const auto found = tensors.find(name);
  if (found == tensors.end()) return Invalid("the ", what, " \"", name, "\" is missing");
  const TensorType given = TypeOfTensor(found->second);
  const auto allows = [](int64_t size, int64_t actual) {
    return actual >= 0 && (size == kAnySize || size == actual);
  };
  if (given.dtype == wanted.dtype && std::ranges::equal(wanted.shape, given.shape, allows))
    return absl::OkStatus();
  const auto print = [](std::string* out, int64_t size) {
    *out += size == kAnySize ? "any" : absl::StrCat(size);
  };
  return Invalid("the ", what, " \"", name, "\" is ", ToString(given), ", but must be ", NameOf(wanted.dtype),
                 "[", absl::StrJoin(wanted.shape, ",", print), "]");
}

absl::Status CheckRange(const Port& port, const Tensor& given, int64_t first_row) {
  const Tensor tensor = given.Cast(DType::kI64);
  const std::span<const int64_t> values = tensor.values<int64_t>();
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const int64_t value = values[i];
    const auto row = [&] {
      return first_row + (tensor.shape().empty() ? 0 : i / (tensor.size() / tensor.shape()[0]));
    };
    if (port.classes && value != kIgnoredTarget && (value < 0 || value >= *port.classes)) {
      return Invalid("the input \"", port.name, "\" has the class ", value, " in sample ", row(),
                     " of the batch, but ", ClassesAllowed(*port.classes));
    }
    if (port.indexed && (value < (port.from_end ? -*port.indexed : 0) || value >= *port.indexed)) {
      return Invalid("the input \"", port.name, "\" has the index ", value, " in sample ", row(),
                     " of the batch, but the axis that it indexes has ", *port.indexed, " entries");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckTensors(const std::vector<Port>& ports, const Tensors& tensors, int64_t rows) {
  RETURN_IF_ERROR(CheckKnown("input", ports, tensors));
  for (const Port& port : ports) {
    TensorType wanted = port.type;
    wanted.shape[0] = rows;
    RETURN_IF_ERROR(CheckTensor("input", port.name, wanted, tensors));
  }
  return absl::OkStatus();
}

absl::Status CheckDeclared(const std::vector<InputSpec>& inputs, const Tensors& tensors) {
  RETURN_IF_ERROR(CheckKnown("input", inputs, tensors));
  for (const InputSpec& input : inputs) {
    TensorType wanted{input.dtype, input.shape};
    if (!wanted.shape.empty()) wanted.shape[0] = kAnySize;
    RETURN_IF_ERROR(CheckTensor("input", input.name, wanted, tensors));
  }
  return absl::OkStatus();
}

absl::Status CheckOutputs(const std::vector<Port>& ports, const Tensors& tensors) {
  RETURN_IF_ERROR(CheckKnown("output", ports, tensors));
  for (const Port& port : ports) {
    if (!tensors.contains(port.name)) continue;
    RETURN_IF_ERROR(CheckTensor("output", port.name, port.type, tensors));
    if (tensors.at(port.name).read_only())
      return Invalid("the output \"", port.name, "\" is given a read-only tensor, but must be written");
  }
  return absl::OkStatus();
}

absl::Status CheckIndices(const std::vector<Port>& ports, const Tensors& tensors, int64_t first_row) {
  for (const Port& port : ports) {
    if ((port.classes || port.indexed) && tensors.contains(port.name))
      RETURN_IF_ERROR(CheckRange(port, tensors.at(port.name), first_row));
  }
  return absl::OkStatus();
}

}  // namespace sluice
