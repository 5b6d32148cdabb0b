// A job file's `data.train` or `data.eval`: a source, fitted to the model and cut into batches. Errors quote
// the key at fault.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "job/config/job_file.h"
#include "job/data/batches.h"
#include "job/data/sources/photo_source.h"
#include "job/data/sources/sample_source.h"
#include "job/program.h"
#include "job/setup/model/job_model.h"

namespace sluice {

class Dataset {
 public:
  // Reads headers only. `file` must outlive the data set.
  static absl::StatusOr<Dataset> Open(const JobFile& file, const JobModel& model, Mode mode);

  // Reads or scans the rest, and checks the labels. Call it once, before Request.
  absl::Status Load(int local_ranks = 1);

  Mode mode() const { return mode_; }

  // Null for any other source.
  const PhotoSource* photos() const { return photos_; }
  // One batch that is drawn on the device and stays there.
  bool synthetic() const { return source_ == nullptr; }
  // Whether a step's rows come from files, which may turn out to be bad.
  bool reads_files() const { return !synthetic() && content() != SourceKind::Content::kHeldImages; }
  // After Load: values that change with the samples, by the last part of a key.
  Notes identity() const { return synthetic() ? Notes() : source_->identity(); }
  const Batches& batches() const { return batches_; }
  // As the model gets them.
  Shape InputShape(int64_t rows) const;
  Shape TargetShape(int64_t rows) const;
  DType input_type() const { return input_type_; }
  DType target_type() const;
  // Whether the model gives its classes on axis 1 of more than two, as for segmentation.
  bool classes_first() const { return classes_first_; }
  int64_t classes() const { return outputs_.empty() ? 1 : outputs_.back(); }
  // Integer inputs are below this.
  int64_t vocabulary() const { return vocabulary_.value_or(classes()); }

  // The program's inputs for so many samples, and room for them.
  std::map<std::string, TensorType> RowTypes(int64_t rows) const;
  Tensors NewRows(int64_t rows) const;
  // Fills `rows` from the batch of `step`, beginning at its `first_row`.
  absl::Status Read(int64_t step, int64_t first_row, const Tensors& rows) const;
  // A batch of the first samples' inputs as the model gets them, for use without a program. Not if synthetic.
  absl::StatusOr<Tensor> FirstInputs() const;
  // With all but `consume` filled in. It refers to this data set.
  StepRequest Request(int64_t step) const;

 private:
  Dataset(const JobFile& file, Mode mode) : file_(&file), mode_(mode) {}
  absl::Status OpenSource(const JobModel& model);
  absl::Status FindClasses(const JobModel& model);
  absl::Status FitTo(const JobModel& model);
  bool classifies() const;
  SourceKind::Content content() const { return SourceKindOf(SourceKeys(*file_, mode_)).content; }

  const JobFile* file_;
  Mode mode_;
  std::unique_ptr<SampleSource> source_;
  const PhotoSource* photos_ = nullptr;
  Shape input_sample_;
  Shape target_sample_;
  Batches batches_;
  DType input_type_ = DType::kF32;
  Shape outputs_;  // The model's, for one sample, with any classes last.
  bool classes_first_ = false;
  std::optional<int64_t> vocabulary_;
};

}  // namespace sluice
