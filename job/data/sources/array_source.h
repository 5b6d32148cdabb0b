// Sources whose inputs and targets are each one array.
#pragma once

#include <memory>
#include <string>

#include "job/data/column.h"
#include "job/data/sources/sample_source.h"

namespace sluice {

struct SourceArray {
  std::string key;  // That names its file, as "idx.images".
  std::string path;
  absl::StatusOr<std::unique_ptr<Column>> column;
};

absl::StatusOr<std::unique_ptr<SampleSource>> OpenArraySource(const JobFile& file, const JobModel& model,
                                                              Mode mode, SourceArray inputs,
                                                              SourceArray targets);

}  // namespace sluice
