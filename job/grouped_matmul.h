// Many matrix products of differing shapes at once, as in a mixture of experts.
#pragma once

#include <vector>

#include "job/scope.h"

namespace sluice {

// a[i] b[i] + bias[i] for each of at most 4,096 members: [M,K] times [K,N], plus [N]. Any size may be 0.
// `bias` may be empty. All are f32, f16 or bf16 alike; sums are taken in f32 and rounded once.
// There is a result for each of `a`, even after an error.
std::vector<Value> GroupedMatMul(const std::vector<Value>& a, const std::vector<Value>& b,
                                 const std::vector<Value>& bias = {}, Caller caller = Caller::current());

}  // namespace sluice
