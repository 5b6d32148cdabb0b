// What planning and preparing a grouped or routed product must agree on.
#pragma once

#include <string_view>

#include "core/backend/kernel_spec.h"

namespace sluice::cuda {

// Why it runs on our own kernel, without tensor cores. Empty if CUTLASS takes it.
std::string_view ObjectionToCutlass(const KernelSpec& spec);

// Offsets into a routed product's workspace, which begins with the count of each matrix's rows and a list of
// all rows. The rest is for CUTLASS.
struct RoutedSizes {
  explicit RoutedSizes(const KernelSpec& spec);

  int64_t problems = 0;
  int64_t zeros = 0;   // A row for the matrices that none chooses.
  int64_t firsts = 0;  // The first operand's rows, in the list's order.
  int64_t others = 0;  // Likewise the result's, or the second operand's of outer products.
  int64_t end = 0;
};

}  // namespace sluice::cuda
