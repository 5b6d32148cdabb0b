#include "test/gpu_sim/simulation.h"

#include "test/gpu_sim/libraries/driver.h"
#include "test/gpu_sim/machine.h"

namespace sluice::gpu_sim {

std::ostream& operator<<(std::ostream& out, const Fault& fault) { return out << fault.message; }

Simulation::Simulation(Options options) : machine_(std::make_unique<Machine>(std::move(options))) {
  SetDriver(0, machine_->options().gpus);
}

Simulation::~Simulation() { SetDriver(0, 0); }

void Simulation::SetWarm(bool warm) { Call()->SetWarm(warm); }

void Simulation::HostAccess(const void* address, int64_t bytes, bool writes) {
  Call()->HostAccess({address, bytes, writes});
}

std::vector<Fault> Simulation::faults() const { return Call()->faults(); }
Counts Simulation::counts() const { return Call()->counts(); }

}  // namespace sluice::gpu_sim
