// Reads JSON straight into a template's values, which keep the order of keys.
#include "nlohmann/json.hpp"

#include <limits>

#include "core/base/status.h"
#include "job/data/text/template/object.h"

namespace sluice::jinja {
namespace {

class ObjectBuilder final : public nlohmann::json::json_sax_t {
 public:
  const Object& result() const { return open_.front().items.front(); }

  bool null() override { return Add(Object::None()); }
  bool boolean(bool value) override { return Add(Object::Bool(value)); }
  bool number_integer(int64_t value) override { return Add(Object::Integer(value)); }
  bool number_unsigned(uint64_t value) override {
    return Add(value > std::numeric_limits<int64_t>::max() ? Object::Float(static_cast<double>(value))
                                                           : Object::Integer(static_cast<int64_t>(value)));
  }
  bool number_float(double value, const std::string& /*text*/) override { return Add(Object::Float(value)); }
  bool string(std::string& text) override { return Add(Object::String(text)); }
  bool binary(binary_t& /*bytes*/) override { return false; }

  bool start_object(size_t /*size*/) override { return Open(); }
  bool key(std::string& name) override {
    open_.back().entries.emplace_back(name, Object());
    return true;
  }
  bool end_object() override { return Close(Object::Dict(std::move(open_.back().entries))); }
  bool start_array(size_t /*size*/) override { return Open(); }
  bool end_array() override { return Close(Object::List(std::move(open_.back().items))); }

  bool parse_error(size_t byte, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    // The library's words are "... - REASON; last read: ALL OF A STRING".
    std::string_view reason = error.what();
    if (const size_t dash = reason.find(" - "); dash != std::string_view::npos)
      reason.remove_prefix(dash + 3);
    constexpr size_t kLongestReason = 120;
    Throw("it is not JSON at byte ", byte, ": ",
          reason.substr(0, std::min(reason.find("; last read"), kLongestReason)));
  }

 private:
  struct Container {
    Object::Items items;
    Object::Entries entries;
  };

  bool Add(Object value) {
    SpendSteps();
    Container& container = open_.back();
    (container.entries.empty() ? container.items.emplace_back() : container.entries.back().second) =
        std::move(value);
    return true;
  }
  bool Open() {
    if (open_.size() > kMaxDepth) Throw("values nest more than ", kMaxDepth, " levels deep");
    open_.emplace_back();
    return true;
  }
  bool Close(Object value) {
    open_.pop_back();
    return Add(std::move(value));
  }

  std::vector<Container> open_{1};
};

}  // namespace

absl::StatusOr<Object> ParseJson(std::string_view text) {
  // The library would take it for the end.
  if (const size_t zero = text.find('\0'); zero != std::string_view::npos)
    return Invalid("it is not JSON at byte ", zero + 1, ", which is zero");
  try {
    const Budget budget;
    ObjectBuilder builder;
    nlohmann::json::sax_parse(text, &builder);
    return builder.result();
  } catch (const Error& error) {
    return Invalid(error.message);
  }
}

}  // namespace sluice::jinja
