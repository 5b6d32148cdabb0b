// Takes weights from another library's names to ours, and back.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "core/tensor.h"

namespace sluice {

// The starts of names. # is a number, and so is $, which we count from 1 and they from 0. Rows that have one
// name of ours are its parts along axis 0, in order.
struct Renaming {
  std::string_view ours;
  std::string_view theirs;
};

// The word for the names that transformers saves. Checkpoints hold it.
inline constexpr char kTransformersNaming[] = "transformers";

// Without what DistributedDataParallel and torch.compile put before it.
std::string Unwrapped(const std::string& name);
bool HasNameThatBegins(const Tensors& weights, std::string_view start);

// Joins the parts. A tensor that no rule names keeps its name, for the message that lists such.
absl::StatusOr<Tensors> ToOurNames(const Tensors& weights, std::span<const Renaming> rules);
Tensors ToTheirNames(const Tensors& weights, std::span<const Renaming> rules);

}  // namespace sluice
