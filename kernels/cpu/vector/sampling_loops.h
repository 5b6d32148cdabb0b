#pragma once

namespace sluice::cpu {

struct SamplingLoops {};

}  // namespace sluice::cpu
