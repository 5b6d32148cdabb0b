#pragma once

namespace sluice::cpu {

struct SmallProductLoops {};

}  // namespace sluice::cpu
