#include "test/gpu_sim/simulation.h"

#include <utility>

#include "test/gpu_sim/cpu_functions.h"
#include "test/gpu_sim/libraries/driver.h"
#include "test/gpu_sim/machine.h"

namespace sluice::gpu_sim {

Simulation::Simulation(Options options) : machine_(std::make_unique<Machine>(std::move(options))) {
  SetDriver(0, machine_->options().gpus);
}

Simulation::~Simulation() { SetDriver(0, 0); }

void Simulation::SetWarm(bool warm) { Call()->SetWarm(warm); }

void Simulation::Wreck() { Call()->Wreck(); }

void Simulation::HostAccess(const void* address, int64_t bytes, bool writes) {
  Call()->HostAccess({address, bytes, writes});
}

std::vector<Fault> Simulation::faults() const { return Call()->faults(); }
Counts Simulation::TakeCounts() { return std::exchange(Call()->counts(), {}); }

std::vector<std::string> Simulation::KernelsNeverLaunched() const {
  std::vector<std::string> names;
  for (const auto& [entry, own] : OwnFunctions()) {
    if (!Call()->launched().contains(entry)) names.push_back(own.name);
  }
  return names;
}

}  // namespace sluice::gpu_sim
