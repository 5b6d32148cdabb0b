// Opens a job's `data.train` or `data.eval`.
#pragma once

#include <memory>
#include <string>

#include "job/config/job_file.h"
#include "job/data/sources/stock_source.h"
#include "job/setup/model/job_model.h"

namespace sluice {

// That section, and the dotted name of a key below it.
const config::Source& SourceKeys(const JobFile& file, Mode mode);
std::string SourceKey(Mode mode, std::string_view name);

// Reads only headers, or all of a text or chat. Null for synthetic data. Refuses keys of `data` that the
// source has no use for.
absl::StatusOr<std::shared_ptr<StockSource>> OpenSource(const JobFile& file, const JobModel& model,
                                                        Mode mode);

}  // namespace sluice
