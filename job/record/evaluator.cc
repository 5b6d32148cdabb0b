#include "job/record/evaluator.h"

#include <algorithm>
#include <set>

#include "core/base/status.h"
#include "kernels/cpu/device.h"

namespace sluice {
namespace {

// Shapes come from a few numbers. Anything this large is a mistake, and must not exhaust the memory.
constexpr int64_t kMaxBytes = int64_t{1} << 28;
constexpr int64_t kSmallBytes = 1 << 20;

}  // namespace

Evaluator::Work Evaluator::WorkFor(ValueId value) {
  for (; constants_seen_ < graph_.constants.size(); ++constants_seen_)
    Give(graph_.constants[constants_seen_].value, graph_.constants[constants_seen_].tensor);
  Work work;
  std::set<ValueId> wanted;
  const auto want = [&](ValueId each) {
    if (!known_.contains(each)) wanted.insert(each);
  };
  want(value);
  for (size_t index = graph_.nodes.size(); !wanted.empty() && index-- > 0;) {
    const Node& node = graph_.nodes[index];
    if (node.origin.synthetic) continue;
    size_t made = 0;
    for (const ValueId output : node.outputs) made += wanted.erase(output);
    if (made == 0) continue;
    work.nodes.push_back(index);
    std::ranges::for_each(node.inputs, want);
  }
  std::ranges::reverse(work.nodes);
  work.unknowns.assign(wanted.begin(), wanted.end());
  return work;
}

ValueIds Evaluator::Unknowns(ValueId value) { return WorkFor(value).unknowns; }

absl::StatusOr<Tensor> Evaluator::Evaluate(ValueId value) {
  const std::vector<size_t> nodes = WorkFor(value).nodes;
  std::map<ValueId, size_t> last_readers;  // Of what is not to be remembered.
  for (const size_t index : nodes) {
    for (const ValueId input : graph_.nodes[index].inputs) {
      if (threads_ && !known_.contains(input) && graph_.type(input).bytes() > kSmallBytes)
        last_readers[input] = index;
    }
  }
  for (const size_t index : nodes) {
    RETURN_IF_ERROR(Run(graph_.nodes[index]));
    for (const ValueId input : graph_.nodes[index].inputs) {
      if (last_readers.contains(input) && last_readers[input] == index) known_.erase(input);
    }
  }
  return known_.at(value);
}

absl::Status Evaluator::Run(const Node& node) {
  if (device_ == nullptr) {
    ASSIGN_OR_RETURN(device_, CreateCpuDevice(threads_.value_or(1), /*local_ranks=*/1));
  }
  KernelSpec spec = graph_.SpecOf(node);
  if (node.op->layouts != nullptr) node.op->layouts(spec, device_->target());
  for (const TensorType& output : spec.outputs) {
    if (!threads_ && output.bytes() > kMaxBytes) {
      return Invalid("it is computed from a tensor ", ToString(output), ", but at most ",
                     FormatBytes(kMaxBytes), " are evaluated while compiling");
    }
  }
  std::vector<Tensor> stored;
  if (node.op->kind == OpKind::kKernel) {
    ASSIGN_OR_RETURN(stored, Launch(spec, node.inputs));
  } else {
    stored = {known_.at(node.inputs[0])};
  }
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    const TensorType& type = spec.outputs[i];
    const auto whole = std::make_shared<Tensor>(stored[i]);
    Tensor& plain = known_[node.outputs[i]] = Tensor(type.dtype, type.shape, {whole, whole->data()});
    if (type.SameOrderAs(Layout())) continue;
    ASSIGN_OR_RETURN(plain, Allocate(type));
    Relayout(type, whole->data(), Layout(), plain.data());
  }
  return absl::OkStatus();
}

// The device's own memory, for its alignment. It may outlive the evaluator.
absl::StatusOr<Tensor> Evaluator::Allocate(const TensorType& type) {
  ASSIGN_OR_RETURN(Memory memory, device_->Allocate(type.bytes(), MemoryKind::kDevice));
  const auto owner = std::make_shared<std::pair<std::shared_ptr<Device>, Memory>>(device_, std::move(memory));
  return Tensor(type.dtype, type.shape, {owner, owner->second.get()});
}

absl::StatusOr<std::vector<Tensor>> Evaluator::Launch(const KernelSpec& spec, const ValueIds& inputs) {
  std::vector<Tensor> operands;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const TensorType& type = spec.inputs[i];
    const Tensor& given = known_.at(inputs[i]);
    Tensor& operand = operands.emplace_back(given);
    if (type.SameOrderAs(Layout()) && reinterpret_cast<uintptr_t>(given.data()) % kBufferAlignment == 0)
      continue;
    ASSIGN_OR_RETURN(operand, Allocate(type));
    Relayout({type.dtype, type.shape}, given.data(), type.layout, operand.data());
  }
  for (const TensorType& type : spec.outputs) {
    ASSIGN_OR_RETURN(operands.emplace_back(), Allocate(type));
  }
  std::vector<void*> addresses(operands.size());
  std::ranges::transform(operands, addresses.begin(), &Tensor::data);
  std::vector<Tensor> outputs(operands.begin() + std::ssize(inputs), operands.end());
  if (std::ranges::any_of(outputs, [](const Tensor& output) { return output.size() > 0; })) {
    ASSIGN_OR_RETURN(const Memory workspace,
                     device_->Allocate(device_->target().WorkspaceBytes(spec), MemoryKind::kDevice));
    ASSIGN_OR_RETURN(const std::unique_ptr<Stream> stream, device_->CreateStream());
    ASSIGN_OR_RETURN(const std::unique_ptr<Kernel> kernel, device_->Prepare(spec, *stream));
    const std::span<void* const> all = addresses;
    RETURN_IF_ERROR(
        kernel->Launch(*stream, {all.first(inputs.size()), all.subspan(inputs.size()), workspace.get()}));
  }
  return outputs;
}

}  // namespace sluice
