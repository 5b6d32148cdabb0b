// Reads a checkpoint's variables, or any region of one, whatever layout saved them.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "job/checkpoint/manifest.h"
#include "job/io/file_system.h"

namespace sluice::checkpoint {

// For one thread at a time. It keeps one file open, since there may be thousands.
class Reader {
 public:
  // Finds the parts that hold these regions of variables. Reads only the files' headers.
  static absl::StatusOr<Reader> Open(const std::string& path, const Manifest& manifest,
                                     const std::map<std::string, Region>& regions);

  bool Has(const std::string& name) const { return wanted_.contains(name); }
  // The region that was asked for.
  absl::StatusOr<Tensor> Read(const std::string& name);

 private:
  struct Source {
    Manifest::Part part;
    int64_t offset = 0;  // In its file.
  };
  struct Wanted {
    DType dtype = DType::kF32;
    Region region;
    std::vector<Source> sources;
  };

  absl::Status ReadPart(const Source& source, const Region& region, const Tensor& into);

  std::string path_;
  std::map<std::string, Wanted> wanted_;
  std::unique_ptr<InputFile> file_;
};

// The model's weights in a checkpoint whose checksums hold, without the optimizer's state. Those that one
// rank had whole are mapped, as by SafetensorsFile::Map.
absl::StatusOr<Tensors> WeightsIn(const std::string& path);

}  // namespace sluice::checkpoint
