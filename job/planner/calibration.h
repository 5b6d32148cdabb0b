// Measures a machine's Rates with the real kernels and collectives, and keeps them for later jobs.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "core/backend/target.h"
#include "job/cluster.h"
#include "job/ranks/backend.h"
#include "job/record/job_spec.h"

namespace sluice {

// ---- calibration.cc. All ranks call these together, so each is timed while the others load the machine.

// Sets the rates of arithmetic and of memory, and the time of a launch.
absl::Status MeasureKernels(Device& device, const Cluster& cluster, Rates& rates);
// Times all-reduces among two or more ranks for about a second, and checks their sums.
absl::StatusOr<Rates::Link> MeasureLink(const JobSpec& spec, const Backend& backend, const Cluster& cluster);

// ---- saved_rates.cc

struct KnownRates {
  Rates rates;
  std::string notice;  // That the file was used, or why it was not. Empty if there is none.
};

// `built_in`, with what the file for this DeviceKey says in its place.
KnownRates LoadRates(const std::string& device_key, const Rates& built_in);

// Saves those of `rates` that differ from `built_in`, and returns the file's path. `device` is for people.
absl::StatusOr<std::string> SaveRates(const std::string& device_key, const std::string& device,
                                      const Rates& rates, const Rates& built_in);

}  // namespace sluice
