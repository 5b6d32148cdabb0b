#include "job/runner/step_inputs.h"

#include <algorithm>

#include "core/base/status.h"
#include "job/nn/losses.h"
#include "job/record/index_checks.h"

namespace sluice {
namespace {

template <typename Named>
absl::Status CheckUsable(std::string_view what, const std::vector<Named>& known, const Tensors& tensors,
                         std::optional<int> gpu) {
  for (const auto& [name, tensor] : tensors) {
    RETURN_IF_ERROR(CheckKnown(what, name, known));
    if (tensor.gpu() && tensor.gpu() != gpu) {
      return Invalid("the ", what, " \"", name, "\" is on GPU ", *tensor.gpu(), ", but the job runs on ",
                     gpu ? absl::StrCat("GPU ", *gpu) : "the CPU");
    }
    if (tensor.data() == nullptr && tensor.gpu_data() == nullptr && tensor.size() != 0)
      return Invalid("the ", what, " \"", name, "\" is ",
                     ToString(TensorType{tensor.dtype(), tensor.shape()}), ", but its data is null");
  }
  return absl::OkStatus();
}

absl::Status CheckTensor(std::string_view what, const std::string& name, const TensorType& wanted,
                         const Tensors& tensors) {
  const auto found = tensors.find(name);
  if (found == tensors.end()) return Invalid("the ", what, " \"", name, "\" is missing");
  return CheckType(what, name, {found->second.dtype(), found->second.shape()}, wanted);
}

// Kernels read and write such tensors at the same time.
absl::Status CheckApartOnGpu(const std::string& name, const Tensor& output, const Tensors& others) {
  const auto begin = [](const Tensor& tensor) { return reinterpret_cast<intptr_t>(tensor.gpu_data()); };
  for (const auto& [other_name, other] : others) {
    if (&other == &output || !other.gpu() ||
        std::max(begin(output), begin(other)) >=
            std::min(begin(output) + output.bytes(), begin(other) + other.bytes()))
      continue;
    return Invalid("the output \"", name, "\" overlaps \"", other_name,
                   "\" on the GPU, but needs memory of its own");
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<Range> RowsOf(const Strategy& strategy, int rank, int64_t batch) {
  const Mesh mesh = strategy.mesh();
  Sharding samples(kMeshAxes);
  for (const size_t axis : kBatchAxes) samples[axis] = Placement::Split(0);
  std::vector<Range> runs;
  for (int micro = 0; micro < strategy.micro_batches; ++micro) {
    const Box box = mesh.BoxOf({batch}, samples, mesh.Neighbour(rank, kMicroAxis, micro));
    runs.push_back({box.starts[0], box.shape[0]});
  }
  return runs;
}

absl::Status CheckTensors(const std::vector<Port>& ports, const Tensors& tensors, int64_t rows,
                          std::optional<int> gpu) {
  RETURN_IF_ERROR(CheckUsable("input", ports, tensors, gpu));
  for (const Port& port : ports) {
    TensorType wanted = port.type;
    if (port.batched) wanted.shape[0] = rows;
    RETURN_IF_ERROR(CheckTensor("input", port.name, wanted, tensors));
  }
  return absl::OkStatus();
}

absl::Status CheckDeclared(const std::vector<InputSpec>& inputs, const Tensors& tensors,
                           std::optional<int> gpu) {
  RETURN_IF_ERROR(CheckUsable("input", inputs, tensors, gpu));
  for (const InputSpec& input : inputs) {
    TensorType wanted{input.dtype, input.shape};
    if (input.batched && !wanted.shape.empty()) wanted.shape[0] = kAnySize;
    RETURN_IF_ERROR(CheckTensor("input", input.name, wanted, tensors));
  }
  return absl::OkStatus();
}

absl::Status CheckOutputs(const std::vector<Port>& ports, const Tensors& tensors, const Tensors& inputs,
                          std::optional<int> gpu) {
  RETURN_IF_ERROR(CheckUsable("output", ports, tensors, gpu));
  for (const Port& port : ports) {
    if (!tensors.contains(port.name)) continue;
    RETURN_IF_ERROR(CheckTensor("output", port.name, port.type, tensors));
    const Tensor& output = tensors.at(port.name);
    if (output.read_only())
      return Invalid("the output \"", port.name, "\" is given a read-only tensor, but must be written");
    if (!output.gpu()) continue;
    RETURN_IF_ERROR(CheckApartOnGpu(port.name, output, inputs));
    RETURN_IF_ERROR(CheckApartOnGpu(port.name, output, tensors));
  }
  return absl::OkStatus();
}

absl::Status CheckIndices(const Port& port, const Tensor& given, int64_t first_row) {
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

}  // namespace sluice
