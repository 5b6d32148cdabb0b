#include "job/checkpoint/reader.h"

#include <algorithm>
#include <vector>

#include "core/base/status.h"
#include "job/checkpoint/archive.h"
#include "job/io/safetensors_file.h"

namespace sluice::checkpoint {

absl::StatusOr<Reader> Reader::Open(const std::string& path, const Manifest& manifest,
                                    const std::map<std::string, Region>& regions) {
  Reader reader;
  reader.path_ = path;
  std::map<int64_t, std::map<std::string, Region>> by_file;
  const auto overlap = [](const Indices& a, const Indices& b) { return !OverlapsOf(a, b).empty(); };
  for (const auto& [name, region] : regions) {
    const Manifest::Variable& variable = manifest.variables.at(name);
    reader.wanted_[name] = {variable.type.dtype, region};
    for (const auto& [file, stored] : variable.parts) {
      if (std::ranges::equal(stored, region, overlap)) by_file[file][name] = stored;
    }
  }
  for (const auto& [number, parts] : by_file) {
    ASSIGN_OR_RETURN(const SafetensorsFile file, SafetensorsFile::Open(FilePath(path, number)));
    for (const auto& [name, stored] : parts) {
      Wanted& wanted = reader.wanted_.at(name);
      const auto found = file.entries.find(name);
      if (found == file.entries.end() || found->second.dtype != wanted.dtype ||
          found->second.shape != ShapeOf(stored)) {
        return Invalid(file.file->path(), " lacks the part of ", name, " that the manifest gives it");
      }
      wanted.sources.push_back({{number, stored}, found->second.offset});
    }
  }
  return reader;
}

absl::StatusOr<Tensor> Reader::Read(const std::string& name) {
  const Wanted& wanted = wanted_.at(name);
  Tensor tensor(wanted.dtype, ShapeOf(wanted.region));
  for (const Source& source : wanted.sources) RETURN_IF_ERROR(ReadPart(source, wanted.region, tensor));
  return tensor;
}

absl::Status Reader::ReadPart(const Source& source, const Region& region, const Tensor& into) {
  constexpr int64_t kBytesAtOnce = int64_t{4} << 20;
  const auto& [number, stored] = source.part;
  if (const std::string path = FilePath(path_, number); file_ == nullptr || file_->path() != path) {
    ASSIGN_OR_RETURN(file_, InputFile::Open(path));
  }
  if (stored == region) return file_->Read(source.offset, into.bytes(), into.data());
  // Whole rows, since shorter reads would cost more than they save.
  const Shape shape = ShapeOf(stored);
  const int64_t row_bytes = ElementCount(shape) / shape[0] * SizeOf(into.dtype());
  const int64_t rows_at_once = std::max<int64_t>(kBytesAtOnce / row_bytes, 1);
  Region rows = stored;
  for (const Overlap& each : OverlapsOf(stored[0], region[0])) {
    for (int64_t first = each.indices.begin; first < each.indices.end; first += rows_at_once) {
      rows[0] = {{first, std::min(first + rows_at_once, each.indices.end)}};
      const Tensor read(into.dtype(), ShapeOf(rows));
      const int64_t row = each.from + first - each.indices.begin;
      RETURN_IF_ERROR(file_->Read(source.offset + row * row_bytes, read.bytes(), read.data()));
      CopyOverlap(rows, read, region, into);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensors> WeightsIn(const std::string& path) {
  ASSIGN_OR_RETURN(const Manifest manifest, ReadManifest(path));
  for (const auto& [number, file] : manifest.files) RETURN_IF_ERROR(CheckContent(path, number, file));
  std::map<std::string, Region> regions;
  for (const auto& [name, variable] : manifest.variables) {
    if (!name.starts_with(kOptimizerPrefix)) regions[name] = WholeRegion(variable.type.shape);
  }
  ASSIGN_OR_RETURN(Reader reader, Reader::Open(path, manifest, regions));
  Tensors weights;
  std::map<int64_t, Tensors> mapped;
  for (const auto& [name, region] : regions) {
    const std::vector<Manifest::Part>& parts = manifest.variables.at(name).parts;
    if (parts.size() != 1) {
      ASSIGN_OR_RETURN(weights[name], reader.Read(name));
      continue;
    }
    Tensors& tensors = mapped[parts[0].file];
    if (tensors.empty()) {
      ASSIGN_OR_RETURN(const SafetensorsFile file, SafetensorsFile::Open(FilePath(path, parts[0].file)));
      ASSIGN_OR_RETURN(tensors, file.Map());
    }
    weights[name] = tensors.at(name);
  }
  return weights;
}

}  // namespace sluice::checkpoint
