// What crosses between C and C++: errors and tensors.
#pragma once

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "core/tensor.h"
#include "job/c.h"
#include "job/cluster.h"

namespace sluice::c {

// The body of each function that can fail. It refuses any of the named arguments that is null.
using Arguments = std::initializer_list<std::pair<const char*, const void*>>;
sluice_error* Guarded(Arguments required, absl::FunctionRef<absl::Status()> work) noexcept;

// They share the caller's memory. Null stands for none.
absl::StatusOr<Tensors> Borrow(const sluice_tensors* tensors);
absl::Status Give(absl::StatusOr<Tensors> tensors, sluice_tensors** result);

absl::StatusOr<Cluster> ClusterOf(int ranks);

}  // namespace sluice::c
