// A job file's `data.train` or `data.eval`. Errors quote the key at fault.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "job/data/batches.h"
#include "job/data/column.h"
#include "job/files/job_file.h"
#include "job/program.h"

namespace sluice {

// The model's inputs, named as a `tensors` file names them.
inline constexpr char kInput[] = "input";
inline constexpr char kTarget[] = "target";

// The size of the model's output for one sample.
int64_t OutputWidth(const config::Model& model);

class Dataset {
 public:
  // Reads headers only. `file` must outlive the data set.
  static absl::StatusOr<Dataset> Open(const JobFile& file, Mode mode);

  // Reads or scans the rest, and checks the labels. Call it once, before Request.
  absl::Status Load();

  // One batch that is drawn on the device and stays there.
  bool synthetic() const { return inputs_.column == nullptr; }
  const Batches& batches() const { return batches_; }
  // As the model gets them.
  Shape InputShape(int64_t rows) const;
  Shape TargetShape(int64_t rows) const;
  DType target_type() const;

  // With all but `consume` filled in. It refers to this data set.
  StepRequest Request(int64_t step) const;

 private:
  struct Part {
    std::string key;
    std::string path;
    std::unique_ptr<Column> column;
    Shape sample_shape;
  };

  Dataset(const JobFile& file, Mode mode) : file_(&file), mode_(mode) {}
  absl::Status OpenSource(const config::Source& source, const std::string& key);
  absl::Status CheckColumns() const;
  absl::Status Blame(const Part& part, const absl::Status& status) const;
  bool classifies() const;

  const JobFile* file_;
  Mode mode_;
  Part inputs_;
  Part targets_;
  Batches batches_;
};

}  // namespace sluice
