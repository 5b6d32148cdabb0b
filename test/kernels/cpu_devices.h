// The CPU devices that a kernel is tested on.
#pragma once

#include <memory>
#include <vector>

#include "kernels/cpu/runtime/isa.h"

namespace sluice::cpu {
SLUICE_DECLARE_VECTOR_CODE(sixteen_lanes);
}  // namespace sluice::cpu

namespace sluice::test {

// Each copy of the vector code that this machine can run, with one thread and with three.
inline const std::vector<std::unique_ptr<Device>>& CpuDevices() {
  static const auto kDevices = [] {
    std::vector<const cpu::VectorCode*> codes = cpu::SupportedVectorCode();
    if (codes.back()->lanes < 16) codes.push_back(&cpu::sixteen_lanes::kVectorCode);
    std::vector<std::unique_ptr<Device>> devices;
    for (const int threads : {1, 3}) {
      for (const cpu::VectorCode* code : codes) devices.push_back(cpu::CreateDeviceWith(*code, threads, 1));
    }
    return devices;
  }();
  return kDevices;
}

}  // namespace sluice::test
