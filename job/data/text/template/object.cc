#include "job/data/text/template/object.h"

#include <algorithm>
#include <numeric>

#include "job/data/text/template/characters.h"

namespace sluice::jinja {
namespace {

thread_local std::optional<int64_t> bytes_left;

// A key's place, or the end.
Object::Entries::const_iterator FindEntry(const Object::Entries& entries, std::string_view key) {
  const auto found = std::ranges::find_if(entries, [&](const auto& entry) { return entry.first == key; });
  SpendBytes((found - entries.begin() + 1) * (key.size() + kBytesPerProbe));
  return found;
}

void MergeRepeatedKeys(Object::Entries& entries) {
  std::vector<size_t> order(entries.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {},
                    [&](size_t i) { return std::pair<std::string_view, size_t>(entries[i].first, i); });
  std::vector<bool> repeated(entries.size());
  for (size_t i = order.size(); i-- > 1;) {
    repeated[order[i]] = entries[order[i]].first == entries[order[i - 1]].first;
    if (repeated[order[i]]) entries[order[i - 1]].second = entries[order[i]].second;
  }
  std::erase_if(entries, [&](const auto& entry) { return repeated[&entry - entries.data()]; });
}

}  // namespace

Budget::Budget() { bytes_left = kMaxSteps * kBytesPerStep; }
Budget::~Budget() { bytes_left.reset(); }

void SpendBytes(size_t bytes) {
  if (!bytes_left) return;
  *bytes_left -= static_cast<int64_t>(bytes);
  if (*bytes_left < 0) Throw("it takes more than ", kMaxSteps, " steps");
}

void Append(std::string& text, std::string_view more) {
  SpendBytes(more.size());
  if (text.size() + more.size() > kMaxStringBytes)
    Throw("it makes a text of more than ", kMaxStringBytes, " bytes");
  text += more;
}

Object Object::Undefined(std::string_view name) {
  Object value = String(name);
  value.kind_ = Kind::kUndefined;
  return value;
}

Object Object::String(std::string_view text) {
  SpendBytes(kBytesPerStep + text.size());
  return Object(Kind::kString, 0, std::make_shared<std::string>(text));
}

// So no value holds itself, and recursion over one is shallow.
int Object::DepthOfHolder() const {
  if (kind_ >= Kind::kNamespace) Throw("to keep ", Description(), " in another value is not supported");
  if (depth_ == kMaxDepth) Throw("values nest more than ", kMaxDepth, " levels deep");
  return depth_ + 1;
}

Object Object::List(Items items, Kind kind) {
  SpendSteps(1 + items.size());
  Object list(kind);
  for (const Object& item : items) list.depth_ = std::max(list.depth_, item.DepthOfHolder());
  list.contents_ = std::make_shared<Items>(std::move(items));
  return list;
}

Object Object::Dict(Entries entries, Kind kind) {
  SpendSteps(1 + entries.size());
  MergeRepeatedKeys(entries);
  Object dict(kind);
  for (const auto& [key, value] : entries) dict.depth_ = std::max(dict.depth_, value.DepthOfHolder());
  dict.contents_ = std::make_shared<Entries>(std::move(entries));
  return dict;
}

std::string Object::Description() const {
  constexpr const char* kNames[] = {"an undefined value",
                                    "none",
                                    "a boolean",
                                    "an integer",
                                    "a float",
                                    "a string",
                                    "a list",
                                    "a tuple",
                                    "a view of a dict",
                                    "a generator",
                                    "a dict",
                                    "a namespace",
                                    "a loop",
                                    "a function"};
  if (defined() || contents_ == nullptr) return kNames[static_cast<int>(kind_)];
  return absl::StrCat("the undefined \"", *static_cast<const std::string*>(contents_.get()), "\"");
}

void Object::Expect(bool holds, std::string_view wanted) const {
  if (!holds) Throw("expected ", wanted, ", but found ", Description());
}

int64_t Object::integer() const {
  Expect(is_integral(), "an integer");
  return bits_;
}

double Object::number() const {
  Expect(is_number(), "a number");
  return is_integral() ? static_cast<double>(bits_) : std::bit_cast<double>(bits_);
}

const std::string& Object::string() const {
  Expect(is(Kind::kString), "a string");
  return *static_cast<const std::string*>(contents_.get());
}

const Object::Items& Object::items() const {
  Expect(has_items(), "a list");
  return *static_cast<const Items*>(contents_.get());
}

const Object::Entries& Object::entries() const {
  Expect(is(Kind::kDict) || is(Kind::kNamespace), "a dict");
  return *static_cast<const Entries*>(contents_.get());
}

bool Object::IsTrue() const {
  if (is_number()) return number() != 0;
  if (is(Kind::kString)) return !string().empty();
  if (is(Kind::kDict)) return !entries().empty();
  if (has_items()) return is(Kind::kGenerator) || !items().empty();
  return given();
}

bool Object::operator==(const Object& other) const {
  SpendSteps();
  if (is_integral() && other.is_integral()) return bits_ == other.bits_;
  if (is_number() && other.is_number()) return number() == other.number();
  if (kind_ != other.kind_) return false;
  if (!given()) return true;
  if (is(Kind::kList) || is(Kind::kTuple)) return items() == other.items();
  if (is(Kind::kString)) {
    if (string().size() == other.string().size()) SpendBytes(string().size());
    return string() == other.string();
  }
  if (!is(Kind::kDict)) Throw("to compare ", Description(), " is not supported");
  return entries().size() == other.entries().size() && std::ranges::all_of(entries(), [&](const auto& entry) {
           return other.Member(entry.first) == entry.second;
         });
}

Object Object::Iterated() const {
  if (has_items()) return *this;
  Items parts;
  if (is(Kind::kDict)) {
    for (const auto& [key, value] : entries()) parts.push_back(String(key));
  } else if (defined()) {
    Expect(is(Kind::kString), "something to go through");
    for (std::string_view rest = string(); !rest.empty(); rest.remove_prefix(parts.back().string().size()))
      parts.push_back(String(FirstCharacter(rest)));
  }
  return List(std::move(parts));
}

Object Object::LoopField(std::string_view name) const {
  const Items& all = *static_cast<const Items*>(contents_.get());
  const int64_t after = std::ssize(all) - 1 - bits_;
  if (name == "index0") return Integer(bits_);
  if (name == "index") return Integer(bits_ + 1);
  if (name == "revindex0") return Integer(after);
  if (name == "revindex") return Integer(after + 1);
  if (name == "first") return Bool(bits_ == 0);
  if (name == "last") return Bool(after == 0);
  if (name == "length") return Integer(std::ssize(all));
  if (name == "previtem") return bits_ == 0 ? Undefined(name) : all[bits_ - 1];
  if (name == "nextitem") return after == 0 ? Undefined(name) : all[bits_ + 1];
  Throw("\"loop.", name, "\" is not supported");
}

Object Object::Member(std::string_view name) const {
  if (is(Kind::kLoop)) return LoopField(name);
  if (!is(Kind::kDict) && !is(Kind::kNamespace)) return Undefined(name);
  const auto found = FindEntry(entries(), name);
  return found == entries().end() ? Undefined(name) : found->second;
}

void Object::SetMember(std::string_view name, Object value) const {
  Expect(is(Kind::kNamespace), "a namespace");
  value.DepthOfHolder();
  Entries& all = *static_cast<Entries*>(contents_.get());
  const size_t place = FindEntry(all, name) - all.cbegin();
  if (place == all.size()) all.emplace_back(name, Object());
  all[place].second = std::move(value);
}

}  // namespace sluice::jinja
