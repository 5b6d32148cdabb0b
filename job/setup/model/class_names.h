// How many classes a job's model has, and what they are called.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "job/config/job_file.h"

namespace sluice {

struct ClassNames {
  // Those of `model.class_names`, or else of `data.train`'s folder, which inference can do without.
  // With the folder of a `tokenizer`, the labels of text count as that folder's would.
  static absl::StatusOr<ClassNames> OfJob(const JobFile& file, JobFile::Use use,
                                          const std::string& tokenizer);

  // Refuses a model whose `outputs`, which `key` decides, are too few, or not those that a file names.
  absl::Status CheckFit(const JobFile& file, const std::string& key, int64_t outputs) const;

  std::vector<std::string> names;  // Printable. Empty if the job has none.
  int64_t folders = 0;
};

// The key of a built-in classifier's count, as "model.vit.classes", and its value if the job gives one.
std::string ClassCountKey(const config::Model& model);
std::optional<int> GivenClassCount(const config::Model& model);
// These two are for a family with a head.
int ClassCount(const config::Model& model);
void SetClassCount(config::Model& model, int count);

// UTF-8 on one line: the name itself, or else with C's escapes.
std::string Printable(const std::string& name);

}  // namespace sluice
