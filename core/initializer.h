#pragma once

#include <cstdint>

namespace sluice {

// How a tensor gets its first values. They depend on the job's seed and the tensor's name alone.
struct Initializer {
  enum class Kind : uint8_t { kConstant, kUniform, kNormal };

  static Initializer Constant(double value) { return {Kind::kConstant, value, 0}; }
  // From [low, high). An integer tensor gets each whole number in it equally often.
  static Initializer Uniform(double low, double high) { return {Kind::kUniform, low, high - low}; }
  static Initializer Normal(double mean, double deviation) { return {Kind::kNormal, mean, deviation}; }

  Kind kind = Kind::kConstant;
  double offset = 0;
  double scale = 0;
};

}  // namespace sluice
