#pragma once

#include <cstdint>
#include <utility>

#include "core/tensor.h"

namespace sluice {

// How a tensor gets its first values. They depend on the job's seed and the tensor's name alone.
struct Initializer {
  enum class Kind : uint8_t { kConstant, kUniform, kNormal, kValues };

  static Initializer Constant(double value) { return {Kind::kConstant, value, 0}; }
  // From [low, high). An integer tensor gets each whole number in it equally often.
  static Initializer Uniform(double low, double high) { return {Kind::kUniform, low, high - low}; }
  static Initializer Normal(double mean, double deviation) { return {Kind::kNormal, mean, deviation}; }
  // For a weight: these very values, in its shape.
  static Initializer Values(Tensor tensor) { return {Kind::kValues, 0, 0, std::move(tensor)}; }

  Kind kind = Kind::kConstant;
  double offset = 0;
  double scale = 0;
  Tensor values;
};

}  // namespace sluice
