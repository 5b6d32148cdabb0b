// Runs a case of the op table on any device, through the interfaces that the runtime uses.
#pragma once

#include "absl/status/status.h"
#include "core/backend/device.h"
#include "test/kernels/op_table.h"

namespace sluice::test {

// The case's spec, with the outputs that its shape rule gives and the layouts that `target` wants.
absl::StatusOr<KernelSpec> SpecOf(const OpCase& entry, const Target& target);

// Says where the first element is that is not within `tolerance`, as OpCase defines it. Integers, infinities
// and NaN must match exactly.
absl::Status Compare(const Arrays& actual, const Arrays& expected, double tolerance);

// What one launch of the case's kernel gives.
absl::StatusOr<Arrays> OutputsOf(Device& device, Stream& stream, const OpCase& entry);

// Launches the kernel with separate outputs, and again with each legal way to write them over inputs. The
// outputs and workspace start poisoned. Fails if the outputs are not as expected, if two launches differ
// in any bit, or if an input or a byte beside any buffer changes. A view is checked by its layout.
// Without a stream, it makes one.
absl::Status RunCase(Device& device, const OpCase& entry, const Arrays& expected, Stream* stream = nullptr);
inline absl::Status RunCase(Device& device, const OpCase& entry) {
  return RunCase(device, entry, entry.Expected());
}

}  // namespace sluice::test
