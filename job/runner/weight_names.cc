// Finds a model's weights among tensors from outside, whose names follow the habits of other programs.
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "core/backend/host_tensor.h"
#include "core/base/status.h"
#include "job/io/mapped_pages.h"
#include "job/runner/weights.h"

namespace sluice {
namespace {

using Wanted = std::map<std::string, TensorType>;

constexpr std::string_view kBatchCount = "num_batches_tracked";

// DistributedDataParallel and torch.compile each put a prefix before the names. Hugging Face leaves its own
// out when it saves a model without the head.
std::string ModelsName(std::string_view stored, const Wanted& wanted) {
  while (!wanted.contains(std::string(stored)) &&
         (absl::ConsumePrefix(&stored, "module.") || absl::ConsumePrefix(&stored, "_orig_mod."))) {
  }
  std::string name(stored);
  return !wanted.contains(name) && wanted.contains("transformer." + name) ? "transformer." + name : name;
}

// The model's weight that has `sibling` in place of this name's `suffix`, or "".
std::string Sibling(std::string_view name, std::string_view suffix, std::string_view sibling,
                    const Wanted& wanted) {
  if (!absl::ConsumeSuffix(&name, suffix)) return "";
  std::string found = ModelsName(absl::StrCat(name, sibling), wanted);
  return wanted.contains(found) ? found : "";
}

// Nothing is computed from these: a count that an imported model lacks, and GPT-2's causal masks.
bool IsNoWeight(std::string_view name, const Wanted& wanted) {
  return name.ends_with(kBatchCount) || !Sibling(name, "attn.bias", "attn.c_attn.weight", wanted).empty() ||
         !Sibling(name, "attn.masked_bias", "attn.c_attn.weight", wanted).empty();
}

// With each of its slices in place of a weight that is given so.
Wanted AsSlices(const Wanted& whole, const Tensors& given) {
  Wanted wanted = whole;
  for (const auto& [stored_name, tensor] : given) {
    if (!stored_name.ends_with(']') || whole.contains(stored_name)) continue;
    const auto stack = wanted.extract(ModelsName(stored_name.substr(0, stored_name.rfind('[')), whole));
    if (stack.empty()) continue;
    const auto& [dtype, shape, layout] = stack.mapped();
    for (int64_t i = 0; !shape.empty() && i < shape[0]; ++i)
      wanted[SliceName(stack.key(), i)] = {dtype, {shape.begin() + 1, shape.end()}};
  }
  return wanted;
}

}  // namespace

std::string SliceName(std::string_view weight, int64_t index) {
  return absl::StrCat(weight, "[", index, "]");
}

absl::StatusOr<Tensors> MatchWeights(const Wanted& wanted, const Tensors& given, Coverage coverage) {
  const Wanted sliced = AsSlices(wanted, given);
  for (const auto& [name, tensor] : given) RETURN_IF_ERROR(CheckOnHost(name, tensor));
  Tensors matched;
  std::vector<std::string> missing;
  std::vector<std::string> extra;
  std::vector<std::string> misshapen;
  const auto take = [&](const std::string& stored_name, const std::string& name) {
    const Tensor& tensor = given.at(stored_name);
    const auto type = sliced.find(name);
    if (type == sliced.end() || !matched.emplace(name, tensor).second) {
      extra.push_back(stored_name);
    } else if (tensor.shape() != type->second.shape ||
               IsFloat(tensor.dtype()) != IsFloat(type->second.dtype)) {
      misshapen.push_back(absl::StrCat(stored_name, " is ",
                                       ToString(TensorType{tensor.dtype(), tensor.shape()}),
                                       " but the model's is ", ToString(type->second)));
    }
  };
  std::map<std::string, std::string> tied;  // From a head's stored name to its embedding.
  for (const auto& [stored_name, tensor] : given) {
    const std::string name = ModelsName(stored_name, sliced);
    if (!sliced.contains(name)) {
      if (IsNoWeight(name, sliced)) continue;
      if (std::string table = Sibling(name, "lm_head.weight", "transformer.wte.weight", sliced);
          !table.empty()) {
        tied[stored_name] = std::move(table);
        continue;
      }
    }
    take(stored_name, name);
  }
  // A file may have either of the two, or both.
  for (const auto& [head, table] : tied) {
    if (!matched.contains(table)) take(head, table);
    if (!SameValues(matched.at(table), given.at(head))) {
      return Invalid("the weights do not fit the model; ", head, " differs from ", table,
                     ", but the model's head is tied to that embedding");
    }
  }
  for (const auto& [name, type] : sliced) {
    if (matched.contains(name) || (coverage == Coverage::kSome && wanted.contains(name))) continue;
    // Old PyTorch files lack this count, and PyTorch itself loads them strictly all the same.
    if (name.ends_with(kBatchCount))
      matched.emplace(name, Tensor(type.dtype, type.shape));
    else
      missing.push_back(name);
  }

  std::string problems;
  const auto list = [&](std::string_view what, const std::vector<std::string>& names) {
    if (!names.empty())
      absl::StrAppend(&problems, "; ", names.size(), " ", what, ": ", absl::StrJoin(names, ", "));
  };
  list("missing", missing);
  list("not in the model", extra);
  list("of another shape or type", misshapen);
  if (!problems.empty()) return Invalid("the weights do not fit the model", problems);
  absl::Status fits;
  for (const auto& [name, tensor] : matched) {
    VisitInPieces(tensor, [&](int64_t /*first*/, const Tensor& rows) {
      fits.Update(CheckFits(name, rows, sliced.at(name).dtype));
    });
    RETURN_IF_ERROR(fits);
  }
  return matched;
}

}  // namespace sluice
