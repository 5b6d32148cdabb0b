// Sources whose columns are each one array.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "job/data/changes.h"
#include "job/data/column.h"
#include "job/data/sources/stock_source.h"

namespace sluice {

class ArraySource : public StockSource {
 public:
  struct Array {
    std::string label;
    std::string path;
    absl::StatusOr<std::unique_ptr<Column>> column;  // An error counts only if the column is kept.
    std::optional<DType> given_as;                   // If not as it is stored.
  };
  using Arrays = std::map<std::string, Array>;
  enum class Storage : uint8_t {
    kFiles,
    kTokenFiles,   // Their errors name the file themselves.
    kTokenShards,  // Likewise, and they notice changes themselves.
    kMemory,
  };

  explicit ArraySource(Arrays arrays, Storage storage = Storage::kFiles)
      : arrays_(std::move(arrays)), storage_(storage) {}
  // With all its columns.
  static OpenedSource Whole(const std::shared_ptr<ArraySource>& source);

  int64_t samples() const override { return (*arrays_.begin()->second.column)->samples(); }
  Columns columns() const override;
  absl::Status Read(std::span<const int64_t> samples, int64_t epoch, const Tensors& rows) const override;

  absl::Status Keep(const std::set<std::string>& names) override;
  absl::Status Load(const Needs& needs) override;
  Notes identity() const override;
  DType StoredType(const std::string& column) const override { return (*arrays_.at(column).column)->dtype(); }
  bool reads_files() const override { return storage_ != Storage::kMemory; }
  absl::Status Blame(const std::string& column, const absl::Status& status) const override;

 private:
  struct Watched {
    std::string label;
    std::string path;
    WatchedFile file;
  };

  absl::Status CheckValues(const std::string& name, const ColumnUse& use) const;

  Arrays arrays_;
  Storage storage_;
  bool loaded_ = false;
  mutable std::vector<Watched> watched_;
};

}  // namespace sluice
