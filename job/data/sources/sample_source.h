// Where a data set's samples come from. Errors quote the key at fault.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "job/config/job_file.h"
#include "job/program.h"
#include "job/setup/model/job_model.h"

namespace sluice {

// In an identity: a digest of the samples' bytes; and, where that leaves some out, their file's time.
inline constexpr char kContents[] = "contents";
inline constexpr char kModified[] = "modified";

class SampleSource {
 public:
  // The inputs, or the targets.
  struct Part {
    std::string key;
    std::string path;
    DType dtype = DType::kF32;
    Shape sample_shape;  // As the model gets it.
  };
  struct Needs {
    std::optional<int64_t> classes;  // Targets are below this, if they are labels.
    int64_t vocabulary = 0;          // Token ids are below this.
    int local_ranks = 1;             // That share this host's cores.
  };

  virtual ~SampleSource() = default;

  virtual int64_t samples() const = 0;
  const Part& inputs() const { return inputs_; }
  const Part& targets() const { return targets_; }

  // Reads or scans what opening did not, and checks it. Call it once, before Read.
  virtual absl::Status Load(const Needs& needs) = 0;
  // Fills those of a step's inputs that `rows` has. For one thread at a time.
  virtual absl::Status Read(std::span<const int64_t> samples, int64_t epoch, const Tensors& rows) const = 0;

  // After Load: values that change with the samples, by the last part of a key.
  virtual Notes identity() const = 0;

  absl::Status Blame(const Part& part, const absl::Status& status) const;

 protected:
  // `file` must outlive the source.
  SampleSource(const JobFile& file, Mode mode) : file_(file), mode_(mode) {}

  const JobFile& file() const { return file_; }
  Mode mode() const { return mode_; }
  void Describe(Part inputs, Part targets);

 private:
  const JobFile& file_;
  Mode mode_;
  Part inputs_;
  Part targets_;
};

// `data.train` or `data.eval`, and the dotted name of a key below it.
const config::Source& SourceKeys(const JobFile& file, Mode mode);
std::string SourceKey(Mode mode, std::string_view name);

// A key of `data.train`. Each is one file in this folder, but that photographs share one.
struct SourceKind {
  enum class Content : uint8_t {
    kArrays,
    kSequences,   // Of tokens, whose classes are on the last axis.
    kHeldImages,  // Arrays in memory, which take some keys of `data.image`.
    kPhotos,
  };

  std::string_view key;
  Content content = Content::kArrays;
  // Reads headers only. Null for a batch that is drawn on the device.
  absl::StatusOr<std::unique_ptr<SampleSource>> (*open)(const JobFile& file, const JobModel& model,
                                                        Mode mode) = nullptr;
};

// For a variable's initializer.
bool RegisterSource(const SourceKind& kind);
const SourceKind& SourceKindOf(const config::Source& keys);

inline bool HasPhotos(const config::Source& keys) {
  return SourceKindOf(keys).content == SourceKind::Content::kPhotos;
}

}  // namespace sluice
