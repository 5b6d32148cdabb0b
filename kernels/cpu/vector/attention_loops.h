// Not built.
#pragma once
namespace sluice::cpu {
struct AttentionLoops {};
}  // namespace sluice::cpu
