// Reads tokenizer.json within limits, and gives its settings by name.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "nlohmann/json_fwd.hpp"

namespace sluice::tokenizing {

inline constexpr int64_t kMaxFileBytes = int64_t{1} << 27;
inline constexpr int kValueBits = 23;  // A file has at most 2^23 values.

// In quotes, escaped, and cut short if it is long.
std::string Quoted(std::string_view text);

// Many strings in one allocation, which stays where it is when they are moved.
class Strings {
 public:
  void Add(std::string_view text) {
    bytes_.insert(bytes_.end(), text.begin(), text.end());
    bounds_.push_back(bytes_.size());
  }
  size_t size() const { return bounds_.size() - 1; }
  std::string_view operator[](size_t i) const {
    return {bytes_.data() + bounds_[i], bytes_.data() + bounds_[i + 1]};
  }

 private:
  std::vector<char> bytes_;
  std::vector<uint32_t> bounds_ = {0};
};

// The model's "vocab" and "merges". They are nearly all of a file, and so get no JSON values.
struct Tables {
  Strings tokens;
  std::vector<uint64_t> ids;  // Of the tokens.
  Strings merges;             // Left, right, left, right...
};

// A value in the file. One that is missing counts as null.
//
// The file keeps its first fault. A getter that finds one returns something harmless, so that a reader need
// check only before it relies on what it got.
class Setting {
 public:
  Setting(const nlohmann::json& json, std::string path, absl::Status& fault)
      : json_(&json), path_(std::move(path)), fault_(&fault) {}

  bool IsNull() const;
  Setting operator[](std::string_view key) const;
  std::vector<Setting> Items() const;
  // Without `otherwise`, null is a fault.
  bool Flag(std::optional<bool> otherwise = {}) const;
  std::string Text(std::optional<std::string_view> otherwise = {}) const;
  std::string Character() const;
  int64_t Number(int64_t most) const;

  // Refuses any other key than these and "type".
  void Knows(std::initializer_list<std::string_view> keys) const;
  // Refuses all but null and this value, which is in JSON.
  void Requires(std::string_view value) const;
  // Its steps if it is a Sequence, which lists them under `key`, or else itself. No type may come twice,
  // which bounds what the steps can make of a text.
  std::vector<Setting> Steps(std::string_view key) const;

  template <typename... Words>
  void Refuse(const Words&... words) const {
    if (ok())
      *fault_ = absl::InvalidArgumentError(absl::StrCat(path_.empty() ? "the file" : path_, " ", words...));
  }
  // `supported` names the values that would do.
  void Unsupported(std::string_view supported) const;
  // Of the whole file, so far.
  bool ok() const { return fault_->ok(); }

 private:
  void Expected(std::string_view what) const;
  void AddSteps(std::string_view key, std::vector<Setting>& steps) const;

  const nlohmann::json* json_;
  std::string path_;
  absl::Status* fault_;
};

struct Document {
  std::shared_ptr<const nlohmann::json> settings;
  Tables tables;
};

absl::StatusOr<Document> ReadDocument(std::string_view text);

}  // namespace sluice::tokenizing
