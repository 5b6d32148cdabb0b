// Not built.
#pragma once
namespace sluice::cpu {
struct CrossEntropyLoops {};
}  // namespace sluice::cpu
