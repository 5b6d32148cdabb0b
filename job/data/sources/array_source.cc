#include "job/data/sources/array_source.h"

#include <algorithm>
#include <utility>

#include "absl/crc/crc32c.h"
#include "core/backend/host_tensor.h"
#include "core/base/status.h"
#include "job/nn/losses.h"

namespace sluice {

OpenedSource ArraySource::Whole(const std::shared_ptr<ArraySource>& source) {
  std::set<std::string> names;
  for (const auto& [name, array] : source->arrays_) names.insert(name);
  RETURN_IF_ERROR(source->Keep(names));
  return source;
}

Columns ArraySource::columns() const {
  Columns columns;
  for (const auto& [name, array] : arrays_) {
    ColumnType& type = columns[name];
    if (!array.column.ok()) continue;
    const DType stored = (*array.column)->dtype();
    type = {array.given_as.value_or(stored == DType::kF64 ? DType::kF32 : stored),
            (*array.column)->sample_shape()};
  }
  return columns;
}

absl::Status ArraySource::Keep(const std::set<std::string>& names) {
  std::erase_if(arrays_, [&](const auto& array) { return !names.contains(array.first); });
  if (arrays_.empty()) return Invalid("there is no data: the source has no column");
  for (const auto& [name, array] : arrays_) RETURN_IF_ERROR(Annotate(array.label, array.column.status()));
  const std::string& first = arrays_.begin()->first;
  for (const auto& [name, array] : arrays_) {
    const Column& column = **array.column;
    if (name == first && ElementCount(column.shape()) == 0)
      return Blame(name,
                   Invalid("there is no data: \"", name, "\" has the shape ", ToString(column.shape())));
    if (column.samples() != samples())
      return Blame(name, Invalid("\"", name, "\" has ", column.samples(), " samples, but \"", first,
                                 "\" has ", samples()));
    if (storage_ == Storage::kMemory || storage_ == Storage::kTokenShards) continue;
    if (std::ranges::count(watched_, array.path, &Watched::path) > 0) continue;
    absl::StatusOr<WatchedFile> file = WatchedFile::Open(array.path);
    RETURN_IF_ERROR(Annotate(array.label, file.status()));
    watched_.push_back({array.label, array.path, *std::move(file)});
  }
  return absl::OkStatus();
}

absl::Status ArraySource::CheckValues(const std::string& name, const ColumnUse& use) const {
  const Array& array = arrays_.at(name);
  Column& column = **array.column;
  if (storage_ == Storage::kTokenFiles || storage_ == Storage::kTokenShards) {
    const std::optional<int64_t> limit = use.vocabulary ? use.vocabulary : use.classes;
    return limit ? Annotate(array.label, column.CheckTokens(*limit)) : absl::OkStatus();
  }
  if (use.vocabulary) RETURN_IF_ERROR(Blame(name, column.CheckTokens(*use.vocabulary)));
  const std::set<int64_t> ignored{kIgnoredTarget, use.ignore.value_or(kIgnoredTarget)};
  if (use.probabilities) return Blame(name, CheckProbabilities(column, use.distributions, ignored));
  return use.classes ? Blame(name, CheckLabels(column, *use.classes, ignored)) : absl::OkStatus();
}

absl::Status ArraySource::Load(const Needs& needs) {
  if (!loaded_) {
    for (Watched& each : watched_) RETURN_IF_ERROR(Annotate(each.label, each.file.Load()));
    for (const auto& [name, array] : arrays_) RETURN_IF_ERROR(Annotate(array.label, (*array.column)->Load()));
    loaded_ = true;
  }
  for (const auto& [name, use] : needs.uses) RETURN_IF_ERROR(CheckValues(name, use));
  return absl::OkStatus();
}

absl::Status ArraySource::Read(std::span<const int64_t> samples, int64_t /*epoch*/,
                               const Tensors& rows) const {
  absl::Status status;
  for (const auto& [name, array] : arrays_) {
    if (rows.contains(name))
      status.Update(Annotate(array.label, (*array.column)->Read(samples, rows.at(name))));
  }
  // Afterwards, so that it covers these rows. A change also explains any error in them.
  for (Watched& each : watched_) {
    if (loaded_) RETURN_IF_ERROR(Annotate(each.label, each.file.CheckUnchanged()));
  }
  return status;
}

Notes ArraySource::identity() const {
  absl::crc32c_t held{0};
  for (const auto& [name, array] : arrays_) held = absl::ExtendCrc32c(held, (*array.column)->held());
  Notes notes{
      {kContents, watched_.empty() ? absl::StrCat("hash ", absl::Hex(static_cast<uint32_t>(held))) : "hash"}};
  for (const Watched& each : watched_) {
    absl::StrAppend(&notes[kContents], " ", absl::Hex(each.file.digest()));
    if (each.file.digest_is_whole()) continue;
    std::string& times = notes[kModified];
    absl::StrAppend(&times, times.empty() ? "" : " ", each.file.modified());
  }
  return notes;
}

absl::Status ArraySource::Blame(const std::string& column, const absl::Status& status) const {
  const Array& array = arrays_.at(column);
  return Annotate(array.label, Annotate(array.path, status));
}

OpenedSource sources::InMemory(const Tensors& columns) {
  ArraySource::Arrays arrays;
  for (const auto& [name, tensor] : columns) {
    RETURN_IF_ERROR(CheckOnHost(name, tensor));
    arrays[name].column = ColumnOfTensor(name, tensor);
  }
  return ArraySource::Whole(std::make_shared<ArraySource>(std::move(arrays), ArraySource::Storage::kMemory));
}

}  // namespace sluice
