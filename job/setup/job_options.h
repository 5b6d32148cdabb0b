// A job file, and what a command line adds to it.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

namespace sluice {

struct JobOptions {
  std::string path;
  std::vector<std::string> overrides;  // KEY=VALUE
  std::vector<std::string> disabled_passes;
  std::optional<std::string> dump_folder;
  // If the run is to resume: the tensors of its checkpoint, if it has one.
  std::optional<std::set<std::string>> resumed;
};

}  // namespace sluice
