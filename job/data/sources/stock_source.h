// What the trainer asks of a source beyond the public Source, and how job files find the stock ones.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "job/config/job.pb.h"
#include "job/program.h"
#include "job/source.h"

namespace sluice {

// The columns of a source that has just two.
inline constexpr char kInput[] = "input";
inline constexpr char kTarget[] = "target";
// Beside those: of texts and chats, and of labelled texts.
inline constexpr char kPosition[] = "position";
inline constexpr char kMask[] = "mask";

// In an identity: a digest of the samples' bytes; and, where that leaves some out, their file's time.
inline constexpr char kContents[] = "contents";
inline constexpr char kModified[] = "modified";

// Gives what errors begin with: for one of a source's own settings, as "path"; for all of it, by ""; or for
// one that sources share, as "data.image.resize".
using Labels = std::function<std::string(std::string_view setting)>;
// For a caller in C++.
std::string PlainLabel(std::string_view setting);

// The values that a model allows in a column.
struct ColumnUse {
  std::optional<int64_t> classes;  // Labels are below this, or ignored.
  std::optional<int64_t> ignore;
  std::optional<int64_t> vocabulary;     // Token ids are below this.
  bool probabilities = false;            // Floats are from 0 to 1, or ignored,
  std::optional<int64_t> distributions;  // and those of a sample add up to this.
};

// The calls come in this order, and Read after Load.
class StockSource : public Source {
 public:
  struct Needs {
    std::map<std::string, ColumnUse> uses;
    bool numbers_classes = false;  // The training set has no names for them.
    uint64_t seed = 0;
    int64_t batch = 1;
    bool gpu = false;
    int local_ranks = 1;  // That share this host's cores.

    // For a source whose Read has threads, unless the user says how many.
    int ReadingThreads() const;
  };

  // `source` itself, if it is one.
  static std::shared_ptr<StockSource> Of(std::shared_ptr<Source> source);

  // Drops the other columns, and their faults with them.
  virtual absl::Status Keep(const std::set<std::string>& /*names*/) { return absl::OkStatus(); }
  // Read converts to the types of `wanted`, unless this refuses them.
  virtual absl::Status Accept(const Columns& /*wanted*/) const { return absl::OkStatus(); }
  // Reads or scans what opening did not, and checks it.
  virtual absl::Status Load(const Needs& /*needs*/) { return absl::OkStatus(); }

  // Values that change with the samples, by the last part of a key.
  virtual Notes identity() const { return {}; }
  // In the order of their labels, if it has names for them.
  virtual std::vector<std::string> class_names() const { return {}; }
  // Lines for the user, about what it found.
  virtual std::vector<std::string> notices() const { return {}; }
  // Calls `work` for each item, on the threads that Read uses.
  virtual void Share(int64_t items, absl::FunctionRef<void(int64_t item)> work) const;

  virtual DType StoredType(const std::string& column) const { return columns().at(column).dtype; }
  // Whether Read may take long, or meet bad data.
  virtual bool reads_files() const { return true; }
  // Puts a column's setting and file before an error.
  virtual absl::Status Blame(const std::string& /*column*/, const absl::Status& status) const {
    return status;
  }
};

// A key of `data.train`. Each is one file in this folder, but that photographs share one.
struct SourceKind {
  enum class Content : uint8_t {
    kArrays,
    kSequences,   // Of tokens, whose classes are on the last axis.
    kHeldImages,  // Arrays in memory, which take some keys of `data.image`.
    kPhotos,
  };
  // Its own keys, and what the rest of the job adds to them.
  struct Request {
    const config::Source& keys;
    Labels labels;
    sources::ImageOptions image;
    sources::TextOptions text;         // But for the length.
    std::vector<std::string> classes;  // Those of the training set, for an evaluation.
    std::optional<int64_t> length;     // Of the model's sequences.
    bool has_tokenizer = false;

    // The source's own key, if it is given, or else that one.
    absl::StatusOr<int64_t> Length(bool given, int64_t own) const;
  };

  std::string_view key;
  Content content = Content::kArrays;
  // Null for a batch that is drawn on the device.
  OpenedSource (*open)(const Request& request) = nullptr;
};

// For a variable's initializer.
bool RegisterSource(const SourceKind& kind);
const SourceKind& SourceKindOf(const config::Source& keys);

inline bool HasPhotos(const config::Source& keys) {
  return SourceKindOf(keys).content == SourceKind::Content::kPhotos;
}

}  // namespace sluice
