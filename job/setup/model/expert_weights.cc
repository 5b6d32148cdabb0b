#include "job/setup/model/expert_weights.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"

namespace sluice {
namespace {

constexpr std::string_view kExperts = ".mlp.experts.";
constexpr std::string_view kOurBlock = ".mlp.";
constexpr std::string_view kMixtralsBlock = ".block_sparse_moe.";
constexpr std::pair<std::string_view, std::string_view> kMixtralsMatrices[] = {
    {"gate_proj", "w1"}, {"down_proj", "w2"}, {"up_proj", "w3"}};

// Number `index` of the matrices of `rows` that the stack's memory holds.
Tensor MatrixIn(const Tensor& stack, int64_t index, int64_t rows) {
  const Shape shape{rows, stack.shape()[2]};
  auto* const data = static_cast<std::byte*>(stack.data());
  void* const first = data == nullptr ? nullptr : data + index * ElementCount(shape) * SizeOf(stack.dtype());
  return {stack.dtype(), shape, {std::make_shared<Tensor>(stack), first}};
}

}  // namespace

Tensors StackedExperts(const Tensors& stored) {
  Tensors weights;
  for (const auto& [given, tensor] : stored) {
    const std::string name = absl::StrReplaceAll(given, {{kMixtralsBlock, kOurBlock}});
    const size_t found = name.find(kExperts);
    const std::string start = name.substr(0, found == std::string::npos ? found : found + kExperts.size());
    std::string_view rest = std::string_view(name).substr(start.size());
    // A state_dict of transformers 5 has each expert's two matrices one after the other.
    if (rest == "gate_up_proj" && tensor.shape().size() == 3 && tensor.shape()[1] % 2 == 0) {
      for (int64_t i = 0; i < 2 * tensor.shape()[0]; ++i)
        weights[absl::StrCat(start, i % 2 == 0 ? "gate_proj[" : "up_proj[", i / 2, "]")] =
            MatrixIn(tensor, i, tensor.shape()[1] / 2);
    } else if (absl::ConsumeSuffix(&rest, ".weight") && rest.find('.') != std::string_view::npos) {
      std::string_view matrix = rest.substr(rest.find('.') + 1);
      for (const auto& [ours, theirs] : kMixtralsMatrices) matrix = matrix == theirs ? ours : matrix;
      weights[absl::StrCat(start, matrix, "[", rest.substr(0, rest.find('.')), "]")] = tensor;
    } else {
      weights[name] = tensor;
    }
  }
  return weights;
}

Tensors SeparateExperts(const Tensors& weights, bool mixtral) {
  Tensors stored;
  for (const auto& [name, tensor] : weights) {
    const std::string renamed = mixtral ? absl::StrReplaceAll(name, {{kOurBlock, kMixtralsBlock}}) : name;
    if (name.find(kExperts) == std::string::npos || tensor.shape().size() != 3) {
      stored[renamed] = tensor;
      continue;
    }
    const size_t dot = renamed.rfind('.');
    std::string_view matrix = std::string_view(renamed).substr(dot + 1);
    for (const auto& [ours, theirs] : kMixtralsMatrices) matrix = mixtral && matrix == ours ? theirs : matrix;
    for (int64_t i = 0; i < tensor.shape()[0]; ++i)
      stored[absl::StrCat(renamed.substr(0, dot), ".", i, ".", matrix, ".weight")] =
          MatrixIn(tensor, i, tensor.shape()[1]);
  }
  return stored;
}

}  // namespace sluice
