#include "job/data/text/template/builtins.h"

#include <algorithm>
#include <span>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "absl/time/time.h"
#include "job/data/text/template/characters.h"
#include "job/data/text/template/operators.h"

namespace sluice::jinja {
namespace {

using Self = const Object&;
using Args = const Builtin::Arguments&;

Object Stripped(std::string_view text, const Object& characters, bool left, bool right) {
  const auto goes = [&](std::string_view character) {
    SpendBytes(kBytesPerProbe);
    return characters.given() ? Search(characters.string(), character) != std::string_view::npos
                              : IsSpace(character);
  };
  while (left && !text.empty() && goes(FirstCharacter(text))) text.remove_prefix(FirstCharacter(text).size());
  while (right && !text.empty() && goes(LastCharacter(text))) text.remove_suffix(LastCharacter(text).size());
  return Object::String(text);
}

Object::Items Parts(std::string_view text, const Object& separator, const Object& most_cuts) {
  if (!separator.IsTrue()) Throw("to split or replace without a text to look for is not supported");
  Object::Items parts;
  size_t start = 0;
  while (!most_cuts.given() || std::ssize(parts) != most_cuts.integer()) {
    const size_t end = Search(text, separator.string(), start);
    if (end == std::string_view::npos) break;
    parts.push_back(Object::String(text.substr(start, end - start)));
    start = end + separator.string().size();
  }
  parts.push_back(Object::String(text.substr(start)));
  return parts;
}

Object Joined(const Object::Items& items, std::string_view separator) {
  SpendSteps(items.size());
  std::string text;
  for (const Object& item : items) {
    if (&item != items.data()) Append(text, separator);
    Print(item, text);
  }
  return Object::String(text);
}

Object HasEnd(Self text, const Object& ends, bool start) {
  const auto has = [&](const Object& end) {
    SpendBytes(kBytesPerStep + end.string().size());
    return start ? text.string().starts_with(end.string()) : text.string().ends_with(end.string());
  };
  return Object::Bool(ends.is(Object::Kind::kTuple) ? std::ranges::any_of(ends.items(), has) : has(ends));
}

Object InCase(std::string_view text, bool upper) {
  if (!std::ranges::all_of(text, absl::ascii_isascii))
    Throw("\"", upper ? "upper" : "lower", "\" is supported only for ASCII");
  return Object::String(upper ? absl::AsciiStrToUpper(text) : absl::AsciiStrToLower(text));
}

Object LengthOf(Self value, Args /*none*/) {
  if (!value.is(Object::Kind::kString)) return Object::Integer(std::ssize(value.Iterated().items()));
  SpendBytes(value.string().size());
  return Object::Integer(std::ssize(value.string()) -
                         std::ranges::count_if(value.string(), ContinuesCharacter));
}

Object ViewOf(Self dict, bool keys, bool values, Object::Kind kind = Object::Kind::kView) {
  Object::Items items;
  for (const auto& [key, value] : dict.entries()) {
    items.push_back(!keys     ? value
                    : !values ? Object::String(key)
                              : Object::List({Object::String(key), value}, Object::Kind::kTuple));
  }
  return Object::List(std::move(items), kind);
}

// `path` is like "function.name", or undefined for the item itself.
Object AtPath(Object item, const Object& path) {
  if (!path.defined()) return item;
  for (const std::string_view name : absl::StrSplit(path.string(), '.')) {
    if (!name.empty() && absl::ascii_isdigit(name[0])) Throw("a number as an attribute is not supported");
    item = Subscript(item, Object::String(name));
  }
  return item;
}

// The lazy filters take whatever is false for an empty list.
Object ListOrEmpty(Self value) { return value.IsTrue() ? value.Iterated() : Object::List({}); }

Object Selected(Self value, const Object& path, const Object& test, const Object& operand, bool wanted) {
  const Builtin* passes = test.defined() ? &FindBuiltin(Builtin::Kind::kTest, test.string()) : nullptr;
  Object::Items kept;
  for (const Object list = ListOrEmpty(value); const Object& item : list.items()) {
    SpendSteps();
    const Object tested = AtPath(item, path);
    if ((passes != nullptr ? passes->call(tested, {operand}) : tested).IsTrue() == wanted)
      kept.push_back(item);
  }
  return Object::List(std::move(kept), Object::Kind::kGenerator);
}

Object Mapped(Self value, Args in) {
  const Builtin* filter = in[0].defined() ? &FindBuiltin(Builtin::Kind::kFilter, in[0].string()) : nullptr;
  if (in[0].defined() == in[1].defined()) Throw("\"map\" is supported with a filter's name or an attribute");
  Object::Items items = ListOrEmpty(value).items();
  for (Object& item : items) item = filter != nullptr ? filter->call(item, {}) : AtPath(item, in[1]);
  return Object::List(std::move(items), Object::Kind::kGenerator);
}

Object Reversed(Self value, Args /*none*/) {
  if (value.is(Object::Kind::kString)) return Slice(value, {}, {}, Object::Integer(-1));
  Object::Items items = value.Iterated().items();
  std::ranges::reverse(items);
  return Object::List(std::move(items),
                      value.is(Object::Kind::kGenerator) ? Object::Kind::kList : Object::Kind::kGenerator);
}

Object EndOf(Self value, bool first) {
  const Object list = value.Iterated();
  return list.items().empty() ? Object() : first ? list.items().front() : list.items().back();
}

Object RangeOf(Self /*none*/, Args in) {
  const int64_t stop = in[in[1].defined() ? 1 : 0].integer();
  const int64_t step = in[2].defined() ? in[2].integer() : 1;
  if (step == 0) Throw("a range's step is 0");
  constexpr size_t kMostItems = 100'000;  // As in Jinja's sandbox.
  Object::Items items;
  for (__int128 at = in[1].defined() ? in[0].integer() : 0; step > 0 ? at < stop : at > stop; at += step) {
    if (items.size() == kMostItems) Throw("a range has more than ", kMostItems, " items");
    items.push_back(Object::Integer(static_cast<int64_t>(at)));
  }
  return Object::List(std::move(items), Object::Kind::kView);
}

// The clock would change a run's samples between its ranks and its starts. This is the date that Llama 3's
// templates use where they have no clock.
Object FixedTime(Self /*none*/, Args in) {
  const std::string& format = in[0].string();
  SpendSteps(format.size());
  for (size_t at = format.find('%'); at != std::string::npos; at = format.find('%', at + 2)) {
    if (std::string_view("aAbBdeHIjmMpSyY%").find(format[at + 1]) == std::string_view::npos)
      Throw("the time format \"", format.substr(at, 2), "\" is not supported");
  }
  const absl::TimeZone zone = absl::UTCTimeZone();
  return Object::String(absl::FormatTime(format, absl::FromCivil(absl::CivilDay(2024, 7, 26), zone), zone));
}

constexpr Builtin kFilters[] = {
    {"default",
     {"default_value", "boolean"},
     [](Self x, Args in) {
       return (in[1].IsTrue() ? x.IsTrue() : x.defined()) ? x : in[0].defined() ? in[0] : Object::String("");
     }},
    {"first", {}, [](Self x, Args) { return EndOf(x, true); }},
    {"items",
     {},
     [](Self x, Args) {
       return ViewOf(x.defined() ? x : Object::Dict({}), true, true, Object::Kind::kGenerator);
     }},
    {"join", {"d"}, [](Self x, Args in) { return Joined(x.Iterated().items(), Printed(in[0])); }},
    {"last", {}, [](Self x, Args) { return EndOf(x, false); }},
    {"length", {}, LengthOf},
    {"list", {}, [](Self x, Args) { return Object::List(x.Iterated().items()); }},
    {"lower", {}, [](Self x, Args) { return InCase(Printed(x), false); }},
    {"map", {"filter", "attribute"}, Mapped},
    {"reject", {"test", "value"}, [](Self x, Args in) { return Selected(x, {}, in[0], in[1], false); }},
    {"rejectattr",
     {"attr", "test", "value"},
     [](Self x, Args in) { return Selected(x, in[0], in[1], in[2], false); }},
    {"replace",
     {"old", "new", "count"},
     [](Self x, Args in) { return Joined(Parts(Printed(x), in[0], in[2]), in[1].string()); }},
    {"reverse", {}, Reversed},
    {"select", {"test", "value"}, [](Self x, Args in) { return Selected(x, {}, in[0], in[1], true); }},
    {"selectattr",
     {"attr", "test", "value"},
     [](Self x, Args in) { return Selected(x, in[0], in[1], in[2], true); }},
    {"string", {}, [](Self x, Args) { return Object::String(Printed(x)); }},
    {"tojson",
     {"ensure_ascii", "indent"},
     [](Self x, Args in) {
       return Object::String(
           ToJson(x, in[1].given() ? std::optional(in[1].integer()) : std::nullopt, in[0].IsTrue()));
     }},
    {"trim", {"chars"}, [](Self x, Args in) { return Stripped(Printed(x), in[0], true, true); }},
    {"upper", {}, [](Self x, Args) { return InCase(Printed(x), true); }},
};

template <Object::Kind... Kinds>
Object IsAnyOf(Self value, Args /*none*/) {
  return Object::Bool((value.is(Kinds) || ...));
}

using enum Object::Kind;

constexpr Builtin kTests[] = {
    {"boolean", {}, IsAnyOf<kBool>},
    {"defined", {}, [](Self x, Args) { return Object::Bool(x.defined()); }},
    {"eq", {"other"}, [](Self x, Args in) { return Object::Bool(x == in[0]); }},
    {"equalto", {"other"}, [](Self x, Args in) { return Object::Bool(x == in[0]); }},
    {"false", {}, [](Self x, Args) { return Object::Bool(x.is(kBool) && !x.IsTrue()); }},
    {"in", {"seq"}, [](Self x, Args in) { return FindOperator("in")(x, in[0]); }},
    {"integer", {}, IsAnyOf<kInteger>},
    {"iterable", {}, IsAnyOf<kUndefined, kString, kList, kTuple, kView, kGenerator, kDict, kLoop>},
    {"mapping", {}, IsAnyOf<kDict>},
    {"ne", {"other"}, [](Self x, Args in) { return Object::Bool(x != in[0]); }},
    {"none", {}, IsAnyOf<kNone>},
    {"number", {}, IsAnyOf<kBool, kInteger, kFloat>},
    {"sequence", {}, IsAnyOf<kUndefined, kString, kList, kTuple, kDict>},
    {"string", {}, IsAnyOf<kString>},
    {"true", {}, [](Self x, Args) { return Object::Bool(x.is(kBool) && x.IsTrue()); }},
    {"undefined", {}, IsAnyOf<kUndefined>},
};

constexpr Builtin kMethods[] = {
    {"endswith", {"suffix"}, [](Self x, Args in) { return HasEnd(x, in[0], false); }},
    {"get",
     {"key", "default"},
     [](Self x, Args in) {
       const Object found = x.entries().empty() ? Object() : x.Member(in[0].string());
       return found.defined() ? found : in[1].defined() ? in[1] : Object::None();
     }},
    {"items", {}, [](Self x, Args) { return ViewOf(x, true, true); }},
    {"join", {"iterable"}, [](Self x, Args in) { return Joined(in[0].Iterated().items(), x.string()); }},
    {"keys", {}, [](Self x, Args) { return ViewOf(x, true, false); }},
    {"lower", {}, [](Self x, Args) { return InCase(x.string(), false); }},
    {"lstrip", {"chars"}, [](Self x, Args in) { return Stripped(x.string(), in[0], true, false); }},
    {"replace",
     {"old", "new", "count"},
     [](Self x, Args in) { return Joined(Parts(x.string(), in[0], in[2]), in[1].string()); }},
    {"rstrip", {"chars"}, [](Self x, Args in) { return Stripped(x.string(), in[0], false, true); }},
    {"split",
     {"sep", "maxsplit"},
     [](Self x, Args in) { return Object::List(Parts(x.string(), in[0], in[1])); }},
    {"startswith", {"prefix"}, [](Self x, Args in) { return HasEnd(x, in[0], true); }},
    {"strip", {"chars"}, [](Self x, Args in) { return Stripped(x.string(), in[0], true, true); }},
    {"upper", {}, [](Self x, Args) { return InCase(x.string(), true); }},
    {"values", {}, [](Self x, Args) { return ViewOf(x, false, true); }},
};

constexpr Builtin kFunctions[] = {
    {"raise_exception",
     {"message"},
     [](Self, Args in) -> Object { Throw("the template says: ", Printed(in[0])); }},
    {"range", {"start", "stop", "step"}, RangeOf},
    {"strftime_now", {"format"}, FixedTime},
};

}  // namespace

const Builtin& FindBuiltin(Builtin::Kind kind, std::string_view name) {
  static constexpr std::pair<std::string_view, std::span<const Builtin>> kTables[] = {
      {"filter", kFilters}, {"test", kTests}, {"method", kMethods}, {"function", kFunctions}};
  const auto& [what, table] = kTables[static_cast<int>(kind)];
  const auto found = std::ranges::find(table, name, &Builtin::name);
  if (found == table.end()) Throw("the ", what, " \"", name, "\" is not supported");
  return *found;
}

bool IsFunction(std::string_view name) {
  return name == "namespace" || std::ranges::count(kFunctions, name, &Builtin::name) > 0;
}

}  // namespace sluice::jinja
