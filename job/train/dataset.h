// A source, cut into batches.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "job/data/batches.h"
#include "job/data/sources/photo_source.h"
#include "job/program.h"
#include "job/record/job_spec.h"
#include "job/train/mixer.h"
#include "job/train/pixel_input.h"

namespace sluice {

class Dataset {
 public:
  struct Contents {
    std::shared_ptr<StockSource> source;  // Null for one batch that is drawn on the device and stays there.
    Columns columns;                      // As the model gets them.
    std::map<std::string, ColumnUse> uses;
  };

  // Both modes have the `mixer`, since they have the same inputs.
  Dataset(Contents contents, Mode mode, const Batches& batches, bool gpu, std::optional<Mixer> mixer);

  // Reads or scans the rest, and checks the labels. Call it once, before Request. It fills in `needs.uses`.
  absl::Status Load(StockSource::Needs needs = {});
  void set_uses(std::map<std::string, ColumnUse> uses) { contents_.uses = std::move(uses); }

  Mode mode() const { return mode_; }
  const Batches& batches() const { return batches_; }
  const Columns& columns() const { return contents_.columns; }
  ColumnUse use(const std::string& column) const {
    return contents_.uses.contains(column) ? contents_.uses.at(column) : ColumnUse();
  }
  const StockSource* source() const { return contents_.source.get(); }
  // Null for any other source.
  const PhotoSource* photos() const { return dynamic_cast<const PhotoSource*>(source()); }
  bool synthetic() const { return source() == nullptr; }
  bool reads_files() const { return !synthetic() && source()->reads_files(); }
  // Of the first column of token ids, or 0.
  int64_t tokens_per_sample() const;

  // The program's inputs for so many samples, and room for them.
  std::vector<InputSpec> Inputs(int64_t rows) const;
  Tensors NewRows(int64_t rows) const;
  // A model of those inputs, from one of the columns.
  Model Feeding(Model model) const;

  // Fills `rows` from the batch of `step`, beginning at its `first_row`.
  absl::Status Read(int64_t step, int64_t first_row, const Tensors& rows) const;
  absl::Status ReadUnmixed(int64_t step, int64_t first_row, const Tensors& rows) const;
  // The first `rows` of the first batch, as columns, for use without a program. Zeros if synthetic.
  absl::StatusOr<Tensors> FirstRows(int64_t rows) const;
  // With all but `consume` filled in. It refers to this data set.
  StepRequest Request(int64_t step) const;

 private:
  Contents contents_;
  Mode mode_;
  Batches batches_;
  bool gpu_;
  std::optional<PixelInput> pixels_;
  std::optional<Mixer> mixer_;
};

}  // namespace sluice
