#include "job/data/text/tokenizer/document.h"

#include <algorithm>
#include <utility>

#include "absl/strings/escaping.h"
#include "core/base/status.h"
#include "job/data/text/tokenizer/unicode.h"
#include "nlohmann/json.hpp"

namespace sluice::tokenizing {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxDepth = 16;
constexpr int64_t kMaxValues = int64_t{1} << kValueBits;
constexpr int64_t kMaxSettings = int64_t{1} << 21;

// Takes the parser's events. Each returns whether to go on.
class Reader final : public nlohmann::json_sax<Json> {
 public:
  Reader(Json& root, Tables& tables) : root_(root), tables_(tables) {}

  const absl::Status& status() const { return status_; }

  bool null() override { return Add(nullptr); }
  bool boolean(bool value) override { return Add(value); }
  bool number_integer(int64_t value) override { return Add(value); }
  bool number_float(double value, const std::string& /*text*/) override { return Add(value); }
  bool binary(Json::binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*size*/) override { return Open(Json::object(), "vocab", Place::kVocab); }
  bool end_object() override { return Close(); }

  bool key(std::string& key) override {
    key_ = key;
    return true;
  }

  bool number_unsigned(uint64_t value) override {
    if (place_ != Place::kVocab) return Add(value);
    tables_.tokens.Add(key_);
    tables_.ids.push_back(value);
    return Count();
  }

  bool string(std::string& value) override {
    if (place_ == Place::kPair) {
      tables_.merges.Add(value);
      return Count();
    }
    if (place_ != Place::kMerges) return Add(value);
    if (value.starts_with("#version")) return true;
    if (std::ranges::count(value, ' ') != 1) return BadEntry();
    const std::string_view both = value;
    tables_.merges.Add(both.substr(0, both.find(' ')));
    tables_.merges.Add(both.substr(both.find(' ') + 1));
    ++merges_;
    return Count();
  }

  bool start_array(size_t /*size*/) override {
    if (place_ != Place::kMerges) return Open(Json::array(), "merges", Place::kMerges);
    place_ = Place::kPair;
    return true;
  }

  bool end_array() override {
    if (place_ != Place::kPair) return Close();
    if (tables_.merges.size() != 2 * (merges_ + 1)) return BadEntry();
    ++merges_;
    place_ = Place::kMerges;
    return true;
  }

  bool parse_error(size_t position, const std::string& /*token*/, const Json::exception& /*error*/) override {
    return Stop("the file is not valid JSON at byte ", position - 1);
  }

 private:
  enum class Place : uint8_t { kSettings, kVocab, kMerges, kPair };

  template <typename... Words>
  bool Stop(const Words&... words) {
    status_ = Invalid(words...);
    return false;
  }

  bool BadEntry() {
    if (place_ == Place::kVocab)
      return Stop("model.vocab must give ", Quoted(key_), " a whole number from 0 up");
    return Stop("model.merges[", merges_, "] must be two tokens, in a list or with a space between them");
  }

  bool Count() { return ++values_ <= kMaxValues || Stop("the file has more than ", kMaxValues, " values"); }

  bool Add(Json value) {
    if (place_ != Place::kSettings) return BadEntry();
    if (++settings_ > kMaxSettings)
      return Stop("the file has more than ", kMaxSettings, " values besides its vocabulary and merges");
    if (open_.empty()) {
      last_ = &root_;
    } else if (open_.back()->is_array()) {
      last_ = &open_.back()->emplace_back();
    } else {
      if (open_.back()->contains(key_)) return Stop("an object has the key ", Quoted(key_), " twice");
      last_ = &(*open_.back())[key_];
    }
    *last_ = std::move(value);
    return Count();
  }

  // As the model's `table`, it stays empty, and its entries go to the tables.
  bool Open(Json empty, std::string_view table, Place place) {
    if (!Add(std::move(empty))) return false;
    if (open_.size() == 1) in_model_ = key_ == "model" && last_->is_object();
    if (open_.size() == 2 && in_model_ && key_ == table) place_ = place;
    open_.push_back(last_);
    return open_.size() <= kMaxDepth || Stop("the file nests more than ", kMaxDepth, " levels deep");
  }

  bool Close() {
    open_.pop_back();
    place_ = Place::kSettings;
    return true;
  }

  Json& root_;
  Tables& tables_;
  absl::Status status_;
  std::vector<Json*> open_;
  Json* last_ = nullptr;
  std::string key_;
  Place place_ = Place::kSettings;
  bool in_model_ = false;
  size_t merges_ = 0;
  int64_t values_ = 0;
  int64_t settings_ = 0;
};

std::string_view StartOf(std::string_view text) {
  constexpr size_t kMaxShown = 200;
  return text.substr(0, ValidBytes(text.substr(0, kMaxShown)));
}

std::string Shown(const Json& json) {
  if (json.is_string()) return Quoted(json.get_ref<const std::string&>());
  if (json.is_structured()) return json.is_array() ? "a list" : "an object";
  return json.dump();
}

}  // namespace

std::string Quoted(std::string_view text) {
  const std::string_view shown = StartOf(text);
  return absl::StrCat("\"", absl::Utf8SafeCEscape(shown), shown.size() < text.size() ? "...\"" : "\"");
}

bool Setting::IsNull() const { return json_->is_null(); }

Setting Setting::operator[](std::string_view key) const {
  static const Json kNull;
  if (!json_->is_object()) Expected("an object");
  const auto found = json_->find(key);
  return {found == json_->end() ? kNull : *found, absl::StrCat(path_, path_.empty() ? "" : ".", StartOf(key)),
          *fault_};
}

std::vector<Setting> Setting::Items() const {
  std::vector<Setting> items;
  if (!json_->is_array()) Expected("a list");
  if (!ok()) return items;
  for (const Json& item : *json_)
    items.emplace_back(item, absl::StrCat(path_, "[", items.size(), "]"), *fault_);
  return items;
}

bool Setting::Flag(std::optional<bool> otherwise) const {
  if (json_->is_boolean()) return json_->get<bool>();
  if (!IsNull() || !otherwise) Expected("true or false");
  return otherwise.value_or(false);
}

std::string Setting::Text(std::optional<std::string_view> otherwise) const {
  if (json_->is_string()) return json_->get<std::string>();
  if (!IsNull() || !otherwise) Expected("a string");
  return std::string(otherwise.value_or(""));
}

std::string Setting::Character() const {
  std::string text = Text();
  if (!text.empty() && FirstCharacter(text).bytes == text.size()) return text;
  Expected("one character");
  return " ";
}

int64_t Setting::Number(int64_t most) const {
  if (json_->is_number_unsigned() && std::cmp_less_equal(json_->get<uint64_t>(), most))
    return json_->get<int64_t>();
  Expected(absl::StrCat("a whole number from 0 to ", most));
  return 0;
}

void Setting::Knows(std::initializer_list<std::string_view> keys) const {
  if (!json_->is_object()) return Expected("an object");
  for (const auto& [key, value] : json_->get_ref<const Json::object_t&>()) {
    if (key != "type" && std::ranges::find(keys, key) == keys.end())
      return Refuse("has the unknown key ", Quoted(key));
  }
}

void Setting::Requires(std::string_view value) const {
  if (!IsNull() && *json_ != Json::parse(value)) Unsupported(value);
}

std::vector<Setting> Setting::Steps(std::string_view key) const {
  std::vector<Setting> steps;
  if (!IsNull()) AddSteps(key, steps);
  return steps;
}

void Setting::AddSteps(std::string_view key, std::vector<Setting>& steps) const {
  // More than there are types, so that the search below stays short.
  constexpr size_t kMaxSteps = 16;
  const std::string type = (*this)["type"].Text();
  if (!ok() || steps.size() == kMaxSteps) return;
  if (type == "Sequence") {
    Knows({key});
    for (const Setting& step : (*this)[key].Items()) step.AddSteps(key, steps);
    return;
  }
  for (const Setting& earlier : steps) {
    if (earlier["type"].Text() == type)
      return Refuse("is a second ", Quoted(type), ", and only one is supported");
  }
  steps.push_back(*this);
}

void Setting::Unsupported(std::string_view supported) const {
  Refuse("is ", Shown(*json_), ", which is not supported; it must be ", supported);
}

void Setting::Expected(std::string_view what) const {
  Refuse("must be ", what, ", but is ", IsNull() ? "missing" : Shown(*json_));
}

absl::StatusOr<Document> ReadDocument(std::string_view text) {
  if (text.size() > kMaxFileBytes)
    return Invalid("the file has ", text.size(), " bytes, and may have ", kMaxFileBytes);
  const auto settings = std::make_shared<Json>();
  Document document{.settings = settings};
  Reader reader(*settings, document.tables);
  if (!Json::sax_parse(text, &reader)) return reader.status();
  return document;
}

}  // namespace sluice::tokenizing
