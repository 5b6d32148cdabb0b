// Which column feeds each of a job's inputs, and what each term of its loss compares.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "job/setup/model/job_model.h"
#include "job/train/dataset.h"

namespace sluice {

struct Wiring {
  struct Term {
    const config::LossTerm* keys = nullptr;
    std::string key;  // "loss[1]"
    std::string output;
    std::string target;  // Empty if it has none.
    int64_t class_axis = -1;
    int64_t classes = 0;       // If its targets are labels.
    bool one_channel = false;  // They are 0 or 1, and lack the axis of their one class.
  };

  // Opens the source of `mode`. `file` must outlive the result.
  static absl::StatusOr<Wiring> Of(const JobFile& file, const JobModel& model, Mode mode);
  // With these examples in place of a source.
  static absl::StatusOr<Wiring> Of(const JobFile& file, const JobModel& model, const Tensors& examples);
  // Without the loss, for predictions.
  static absl::StatusOr<Wiring> OfInputs(const JobFile& file, const JobModel& model, Mode mode);

  // Of the columns, with the outputs of job/nn/figures.h.
  Model WithLoss(const JobFile& file, const JobModel& model) const;

  Dataset::Contents contents;
  std::map<std::string, std::string> inputs;  // The column of each.
  std::vector<Term> terms;
  std::vector<std::string> unused;  // Columns.
};

}  // namespace sluice
