// Helpers for tests of the C++ API.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "job/sluice.h"

namespace sluice::test {

// Throws, which ends the test, on an error.
inline void Must(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

template <typename T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

// That it is the user's fault, and that the message has all these parts.
testing::AssertionResult Refused(const absl::Status& status, const std::vector<std::string>& parts);

// On the CPU, with one thread a rank, which is what the thread sanitizer can follow.
JobBuilder CpuJob(Model model);

// Runs `body` on a thread for each rank.
void OnRanks(int ranks, const std::function<void(const Cluster&)>& body);

// Values in [-1, 1) that depend on the name alone. make_expected.py has the same.
Tensor Noise(const std::string& name, const Shape& shape);
// Classes from 0 to 9.
Tensor Labels(const std::string& name, int64_t count);

std::vector<double> ValuesOf(const Tensor& tensor);
testing::AssertionResult Near(const Tensors& actual, const Tensors& expected, double tolerance);

}  // namespace sluice::test
