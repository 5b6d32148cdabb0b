// Not built.
#pragma once
namespace sluice::cpu {
struct NormLoops {};
}  // namespace sluice::cpu
