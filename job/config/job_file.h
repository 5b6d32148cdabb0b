// A job file, read and checked against job.proto.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "job/config/job.pb.h"

namespace sluice {

// Where each dotted key was given, such as "data.batch" at "job.yaml:7:3". The key "" is the whole job.
class KeyPlaces {
 public:
  // Forgets the keys below this one.
  void Set(const std::string& key, std::string place);
  // For a key that was left out, the place of the nearest section round it.
  std::string Of(std::string key) const;

  // "job.yaml:7:3: data.batch"
  std::string Label(const std::string& key) const { return Of(key) + ": " + key; }
  // Puts that before an error's message.
  absl::Status Blame(const std::string& key, const absl::Status& status) const;
  template <typename T>
  absl::StatusOr<T> Blame(const std::string& key, absl::StatusOr<T> result) const {
    if (result.ok()) return result;
    return Blame(key, result.status());
  }

 private:
  std::map<std::string, std::string> places_;
};

struct JobFile {
  enum class Use : uint8_t {
    kTraining,
    kInference,  // Needs only `model`. The path of an .onnx file or a folder stands for a job of that model.
  };

  // Each override is KEY=VALUE, with a dotted key and a YAML value. It replaces the key's whole value, and
  // any rival such as `epochs` for `steps`. Its paths are relative to the current folder.
  static absl::StatusOr<JobFile> Read(const std::string& path, const std::vector<std::string>& overrides = {},
                                      Use use = Use::kTraining);
  // Reads a job from text. Errors quote `name`.
  static absl::StatusOr<JobFile> Parse(const std::string& name, const std::string& text,
                                       Use use = Use::kTraining);

  config::Job job;  // Its paths are absolute.
  KeyPlaces places;
  bool is_bare_model = false;
};

// With defaults filled in, except those that `parallel.auto` chooses. Reading it gives the same job, from any
// folder.
std::string ToYaml(const config::Job& job);

// The same by dotted key, but without paths. A section that makes a choice has it as its value, as in
// {"optimizer", "sgd"}.
std::map<std::string, std::string> ValuesByKey(const config::Job& job);
// With kUnset for the keys that are left out, which tells them from those that a release did not have.
inline constexpr char kUnset[] = "not set";
std::map<std::string, std::string> ValuesOfAllKeys(config::Job job);
// The paths that ValuesByKey leaves out.
std::multimap<std::string, std::string> PathsByKey(const config::Job& job);

}  // namespace sluice
