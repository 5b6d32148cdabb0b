// Shorthand for the results and handles of NVIDIA's libraries.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <string_view>
#include <type_traits>

#include "core/base/status.h"

namespace sluice::cuda {

inline absl::Status Check(cudaError_t error, std::string_view call) {
  if (error == cudaSuccess) return absl::OkStatus();
  // Otherwise the next library that looks would take this error for its own.
  cudaGetLastError();
  const absl::StatusCode code =
      error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kInternal;
  return {code, absl::StrCat(call, ": ", cudaGetErrorString(error))};
}

template <auto kDestroy>
struct Destroyer {
  void operator()(auto* handle) const { kDestroy(handle); }
};

// Owns one of the libraries' handles.
template <typename Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<kDestroy>>;

}  // namespace sluice::cuda
