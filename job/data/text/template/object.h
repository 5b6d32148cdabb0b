// The values of a template, which behave as Python's do, and the bounds on work with them.
#pragma once

#include <bit>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace sluice::jinja {

inline constexpr int kMaxDepth = 64;
inline constexpr int64_t kMaxStringBytes = int64_t{1} << 26;
inline constexpr int64_t kMaxSteps = int64_t{1} << 22;
inline constexpr int64_t kBytesPerStep = 64;
// What it counts as to look at one key or character.
inline constexpr int64_t kBytesPerProbe = 16;

// Thrown inside the interpreter. ParseJson and Template turn it into a status.
struct Error {
  std::string message;
};

template <typename... Parts>
[[noreturn]] void Throw(const Parts&... parts) {
  throw Error{absl::StrCat(parts...)};
}

// While it lives, this thread may take kMaxSteps. Making, copying or searching kBytesPerStep counts as one,
// so this bounds memory as well as time.
class Budget {
 public:
  Budget();
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget();
};
void SpendBytes(size_t bytes);
inline void SpendSteps(size_t steps = 1) { SpendBytes(steps * kBytesPerStep); }
// Within the budget and kMaxStringBytes.
void Append(std::string& text, std::string_view more);

// Copies share their contents, which never change, except for a namespace's.
class Object {
 public:
  enum class Kind : uint8_t {
    kUndefined,
    kNone,
    kBool,
    kInteger,
    kFloat,
    kString,
    kList,
    kTuple,
    kView,       // Of a dict.
    kGenerator,  // What a lazy filter gives.
    kDict,
    kNamespace,
    kLoop,
    kFunction,
  };
  using Items = std::vector<Object>;
  using Entries = std::vector<std::pair<std::string, Object>>;

  Object() = default;
  // `name` is for the error, if it is used.
  static Object Undefined(std::string_view name);
  static Object None() { return Object(Kind::kNone); }
  static Object Function() { return Object(Kind::kFunction); }
  static Object Bool(bool value) { return Object(Kind::kBool, value); }
  static Object Integer(int64_t value) { return Object(Kind::kInteger, value); }
  static Object Float(double value) { return Object(Kind::kFloat, std::bit_cast<int64_t>(value)); }
  static Object String(std::string_view text);
  static Object List(Items items, Kind kind = Kind::kList);
  // A repeated key keeps its first place and its last value.
  static Object Dict(Entries entries, Kind kind = Kind::kDict);
  // The variable `loop`, at one of a list's items.
  static Object Loop(const Object& list, int64_t index) { return Object(Kind::kLoop, index, list.contents_); }

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool defined() const { return !is(Kind::kUndefined); }
  // Neither undefined nor none.
  bool given() const { return defined() && !is(Kind::kNone); }
  bool is_integral() const { return is(Kind::kBool) || is(Kind::kInteger); }
  bool is_number() const { return is_integral() || is(Kind::kFloat); }
  bool has_items() const { return kind_ >= Kind::kList && kind_ <= Kind::kGenerator; }
  // For errors: "a list".
  std::string Description() const;

  // Each throws for another kind.
  int64_t integer() const;
  double number() const;
  const std::string& string() const;
  const Items& items() const;
  const Entries& entries() const;

  bool IsTrue() const;
  bool operator==(const Object& other) const;
  // What a `for` goes through, as a list.
  Object Iterated() const;
  // A dict's or a namespace's entry, or a field of `loop`. Otherwise undefined.
  Object Member(std::string_view name) const;
  void SetMember(std::string_view name, Object value) const;

 private:
  explicit Object(Kind kind, int64_t bits = 0, std::shared_ptr<void> contents = nullptr)
      : kind_(kind), bits_(bits), contents_(std::move(contents)) {}
  void Expect(bool holds, std::string_view wanted) const;
  int DepthOfHolder() const;
  Object LoopField(std::string_view name) const;

  Kind kind_ = Kind::kUndefined;
  int depth_ = 0;
  int64_t bits_ = 0;
  std::shared_ptr<void> contents_;
};

// As Python's str.
void Print(const Object& value, std::string& out);
std::string Printed(const Object& value);
// As Python's json.dumps.
std::string ToJson(const Object& value, std::optional<int64_t> indent = std::nullopt, bool ascii = false);
absl::StatusOr<Object> ParseJson(std::string_view text);

}  // namespace sluice::jinja
