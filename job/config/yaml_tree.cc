#include "job/config/yaml_tree.h"

#include <algorithm>
#include <map>
#include <sstream>
#include <stdexcept>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/base/status.h"
#include "utf8_validity.h"
#include "yaml-cpp/eventhandler.h"
#include "yaml-cpp/exceptions.h"
#include "yaml-cpp/parser.h"

namespace sluice {
namespace {

using Kind = YamlNode::Kind;

// Far more than any section has, and it bounds what merges can multiply.
constexpr size_t kMaxKeys = 256;
// An alias counts as a copy of what it names, since a few bytes can name a tree of any size or depth.
constexpr int64_t kMaxDepth = 32;
constexpr int64_t kMaxYamlValues = 1 << 16;
constexpr int64_t kMaxTextBytes = 1 << 22;

struct Extent {
  int64_t depth = 1;
  int64_t values = 1;
  int64_t text_bytes = 0;
};

// The only way to stop the parser from inside. The message begins with the position.
struct PastLimit : std::runtime_error {
  using runtime_error::runtime_error;
};

std::string PositionOf(const YAML::Mark& mark) { return absl::StrCat(mark.line + 1, ":", mark.column + 1); }

const YamlNode::Entry* Find(const YamlNode& map, const std::string& key) {
  const auto found =
      std::ranges::find_if(map.entries, [&](const auto& entry) { return entry.key->text == key; });
  return found == map.entries.end() ? nullptr : &*found;
}

// Applies `<<: *anchor`: the map's own keys win, and then earlier anchors.
absl::Status ApplyMerge(YamlNode& map) {
  const YamlNode::Entry* entry = Find(map, "<<");
  if (entry == nullptr) return absl::OkStatus();
  const YamlNode::Entry merge = *entry;
  map.entries.erase(map.entries.begin() + (entry - map.entries.data()));
  for (const auto& source :
       merge.value->kind == Kind::kList ? merge.value->items : std::vector{merge.value}) {
    if (source->kind != Kind::kMap) {
      return Invalid(merge.key->position, ": << merges mappings, not ", Describe(*source));
    }
    for (const YamlNode::Entry& inherited : source->entries) {
      if (map.entries.size() <= kMaxKeys && Find(map, inherited.key->text) == nullptr) {
        map.entries.push_back(inherited);
      }
    }
  }
  return absl::OkStatus();
}

// Turns a map's items, which are keys and values in turn, into its entries.
absl::Status PairUp(YamlNode& map) {
  for (size_t i = 0; i + 1 < map.items.size() && map.entries.size() <= kMaxKeys; i += 2) {
    const YamlNode::Pointer& key = map.items[i];
    if (key->kind != Kind::kScalar) return Invalid(key->position, ": expected a key, not ", Describe(*key));
    if (const YamlNode::Entry* first = Find(map, key->text)) {
      return Invalid(key->position, ": repeated key ", Describe(*key), "; it was first given at ",
                     first->key->position);
    }
    map.entries.push_back({key, map.items[i + 1]});
  }
  map.items.clear();
  RETURN_IF_ERROR(ApplyMerge(map));
  if (map.entries.size() <= kMaxKeys) return absl::OkStatus();
  return Invalid(map.position, ": a mapping may have at most ", kMaxKeys, " keys");
}

// yaml-cpp's own tree lets keys repeat and aliases form cycles.
class TreeBuilder final : public YAML::EventHandler {
 public:
  absl::StatusOr<YamlNode::Pointer> document() const {
    RETURN_IF_ERROR(status_);
    return document_;
  }

  void OnDocumentStart(const YAML::Mark& /*mark*/) override {}
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    Open(Kind::kNull, mark, anchor);
    Close();
  }
  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& value) override {
    CheckTag(mark, tag);
    Open(Kind::kScalar, mark, anchor, value);
    Close();
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) {
      return status_.Update(Invalid(PositionOf(mark), ": an alias cannot be inside its own anchor"));
    }
    Count(mark, found->second.extent);
    Add(found->second);
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    CheckTag(mark, tag);
    Open(Kind::kList, mark, anchor);
  }
  void OnSequenceEnd() override { Close(); }
  void OnMapStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    CheckTag(mark, tag);
    Open(Kind::kMap, mark, anchor);
  }
  void OnMapEnd() override {
    status_.Update(PairUp(open_.back().node));
    Close();
  }

 private:
  struct OpenNode {
    YamlNode node;
    YAML::anchor_t anchor;
    Extent extent;
  };
  struct Subtree {
    YamlNode::Pointer node;
    Extent extent;
  };

  // "?" and "!" stand for plain and quoted text.
  void CheckTag(const YAML::Mark& mark, const std::string& tag) {
    if (tag.empty() || tag == "?" || tag == "!" || tag.starts_with("tag:yaml.org,")) return;
    status_.Update(Invalid(PositionOf(mark), ": the tag ", tag, " is not supported"));
  }

  void Count(const YAML::Mark& mark, const Extent& added) {
    const auto limit = [&](int64_t amount, int64_t most, std::string_view fault, std::string_view unit) {
      if (amount <= most) return;
      throw PastLimit(absl::StrCat(PositionOf(mark), ": ", fault,
                                   "; with its aliases written out, a document may have at most ", most, " ",
                                   unit));
    };
    limit(std::ssize(open_) + added.depth, kMaxDepth, "nested too deeply", "levels");
    limit(values_ += added.values, kMaxYamlValues, "too large", "keys and values");
    limit(text_bytes_ += added.text_bytes, kMaxTextBytes, "too large", "bytes of text");
  }

  void Open(Kind kind, const YAML::Mark& mark, YAML::anchor_t anchor, const std::string& text = "") {
    const Extent extent{.text_bytes = std::ssize(text)};
    Count(mark, extent);
    open_.push_back({{.kind = kind, .position = PositionOf(mark), .text = text}, anchor, extent});
  }

  void Close() {
    const Subtree closed{std::make_shared<const YamlNode>(std::move(open_.back().node)), open_.back().extent};
    if (open_.back().anchor != YAML::NullAnchor) anchors_[open_.back().anchor] = closed;
    open_.pop_back();
    Add(closed);
  }

  void Add(const Subtree& child) {
    if (open_.empty()) {
      document_ = child.node;
      return;
    }
    OpenNode& parent = open_.back();
    parent.node.items.push_back(child.node);
    parent.extent.depth = std::max(parent.extent.depth, child.extent.depth + 1);
    parent.extent.values += child.extent.values;
    parent.extent.text_bytes += child.extent.text_bytes;
  }

  absl::Status status_;
  int64_t values_ = 0;
  int64_t text_bytes_ = 0;
  std::vector<OpenNode> open_;
  std::map<YAML::anchor_t, Subtree> anchors_;
  YamlNode::Pointer document_;
};

struct Advice {
  std::string_view text;
  std::string_view advice;
};

// What word processors, web pages and other keyboards put in place of ASCII.
constexpr std::string_view kCurlyQuote = "a curly quote; type a plain one";
constexpr std::string_view kDash = "a typographic dash; type a plain -";
constexpr std::string_view kFullWidth = "a full-width character; type a plain one";
constexpr std::string_view kInvisible = "an invisible character; delete it";
constexpr Advice kLookAlikes[] = {
    {"\u00a0", "a no-break space; type a plain one"},
    {"\u202f", "a no-break space; type a plain one"},
    {"\u3000", kFullWidth},
    {"\xef\xbc", kFullWidth},  // The first bytes of U+FF00 to U+FF7F.
    {"\xef\xbd", kFullWidth},
    {"\u2018", kCurlyQuote},
    {"\u2019", kCurlyQuote},
    {"\u201c", kCurlyQuote},
    {"\u201d", kCurlyQuote},
    {"\u2013", kDash},
    {"\u2014", kDash},
    {"\u2212", kDash},
    {"\u200b", kInvisible},
    {"\ufeff", kInvisible},
    {"\x1a", kInvisible},
};

constexpr std::string_view kNoAnchor = "no anchor has this name; a pattern that begins with * needs quotes";
constexpr std::string_view kEscape = "in double quotes a backslash begins an escape; separate folders with /";
constexpr std::string_view kUnclosed =
    "a comma or a closing bracket is missing, or text that has brackets needs quotes";
// By how the parser's message begins.
const Advice kParserErrors[] = {
    {YAML::ErrorMsg::UNKNOWN_ANCHOR, kNoAnchor},
    {YAML::ErrorMsg::ALIAS_NOT_FOUND, kNoAnchor},
    {YAML::ErrorMsg::INVALID_ESCAPE, kEscape},
    {YAML::ErrorMsg::INVALID_HEX, kEscape},
    {YAML::ErrorMsg::INVALID_UNICODE, "this \\u escape is not a whole character; write the character itself"},
    {YAML::ErrorMsg::END_OF_MAP_FLOW, kUnclosed},
    {YAML::ErrorMsg::END_OF_SEQ_FLOW, kUnclosed},
    {YAML::ErrorMsg::END_OF_MAP, "this is not indented like the keys beside it, or follows a complete value"},
    {YAML::ErrorMsg::MAP_VALUE,
     "a key cannot be here; check its indentation, and the colon and space of the key before"},
};

// Where `line` opens a quote that it does not close.
size_t UnclosedQuote(std::string_view line) {
  for (size_t at = 0; at < line.size() && line[at] != '#'; ++at) {
    const bool opens =
        (line[at] == '"' || line[at] == '\'') && (at == 0 || absl::StrContains(" \t[{,:", line[at - 1]));
    if (!opens) continue;
    const size_t close = line.find(line[at], at + 1);
    if (close == std::string_view::npos) return at;
    at = close;
  }
  return std::string_view::npos;
}

// The commonest slips make the parser fail later, and in words such as "illegal map value".
absl::Status SyntaxError(std::string text, const YAML::Exception& error) {
  constexpr std::string_view kInvalid = ": not valid YAML: ";
  const bool wide = std::erase(text, '\0') > 0;  // Which leaves the ASCII of UTF-16.
  if (wide && absl::StrContains(text, '\r') && !absl::StrContains(text, '\n'))
    return Invalid("1:1", kInvalid, "in UTF-16, lines must end in LF or CRLF; save the file as UTF-8");
  const std::vector<std::string_view> lines = absl::StrSplit(absl::StripPrefix(text, "\ufeff"), '\n');
  // Indentation means nothing in JSON.
  const bool json = absl::StripLeadingAsciiWhitespace(absl::StripPrefix(text, "\ufeff")).starts_with('{');
  for (int index = 0; index <= error.mark.line && index < std::ssize(lines); ++index) {
    const std::string_view line = lines[index].substr(0, lines[index].find('#'));
    const size_t indent = line.find_first_not_of(" \t");
    if (indent == std::string_view::npos) continue;
    const auto slip = [&](size_t column, const auto&... cause) {
      return Invalid(index + 1, ":", column + 1, kInvalid, cause...);
    };
    if (const size_t tab = line.find('\t'); tab < indent && !json)
      return slip(tab, "indent with spaces, not tabs");
    // Further up, one is more likely part of a name than the cause.
    for (const auto& [mark, advice] : kLookAlikes) {
      const size_t at = line.find(mark);
      if (at != std::string_view::npos && index + 1 >= error.mark.line) return slip(at, "this is ", advice);
    }
    for (const std::string_view mark : {"//", "/*"}) {
      const size_t at =
          line.substr(indent).starts_with(mark) ? indent : line.find(absl::StrCat(" ", mark, " "));
      if (at != std::string_view::npos)
        return slip(line.find(mark, at), "a comment begins with #, not ", mark);
    }
    if (line.substr(indent).starts_with("```")) return slip(indent, "remove the Markdown fence");
    if (line.starts_with("{\\rtf")) return slip(indent, "this is rich text; save the file as plain text");
    if (const size_t quote = UnclosedQuote(lines[index]); quote != std::string_view::npos)
      return slip(quote, "this quote is not closed");
  }
  for (const auto& [start, advice] : kParserErrors) {
    if (!error.msg.starts_with(start)) continue;
    // The parser takes a zero byte for a backslash.
    const bool binary = advice == kEscape && !absl::StrContains(text, '\\');
    return Invalid(PositionOf(error.mark), kInvalid,
                   binary ? "this is a zero byte; save the file as plain text" : advice);
  }
  return Invalid(PositionOf(error.mark), kInvalid, absl::Utf8SafeCHexEscape(error.msg));
}

}  // namespace

absl::StatusOr<YamlNode::Pointer> ParseYaml(const std::string& text) {
  // The parser holds all that is in brackets, at some hundred bytes a mark, before it reports any of it.
  if (std::ranges::count_if(text, [](char mark) { return absl::StrContains("[]{},", mark); }) >
      kMaxYamlValues) {
    return Invalid("1:1: too large; there may be at most ", kMaxYamlValues, " brackets and commas");
  }
  // UTF-16, which the parser decodes, has zero bytes and must stay as it is.
  const bool wide = text.find('\0') != std::string::npos;
  std::string lines = text;
  if (!wide) {
    absl::StrReplaceAll({{"\r\n", "\n"}, {"\r", "\n"}}, &lines);
    // If a line end comes last, the parser lets an unclosed quote swallow the rest of the file.
    absl::StripTrailingAsciiWhitespace(&lines);
  }
  std::istringstream stream(lines);
  auto document = std::make_shared<const YamlNode>(YamlNode{.position = "1:1"});
  try {
    YAML::Parser parser(stream);
    std::string previous;
    for (TreeBuilder builder; parser.HandleNextDocument(builder); builder = {}) {
      ASSIGN_OR_RETURN(const YamlNode::Pointer next, builder.document());
      // At a stray comma the parser makes empty documents for ever.
      if (next->position == previous) return Invalid(previous, ": not valid YAML: unexpected character");
      previous = next->position;
      if (next->kind == Kind::kNull) continue;
      if (document->kind != Kind::kNull) {
        return Invalid(next->position, ": a second YAML document begins here; there may be only one");
      }
      document = next;
    }
  } catch (const PastLimit& error) {
    return Invalid(error.what());
  } catch (const YAML::Exception& error) {
    return SyntaxError(lines, error);
  }
  return document;
}

std::optional<std::string> OddCharacters(std::string_view text) {
  if (!utf8_range::IsStructurallyValid(text)) return "bytes that are not UTF-8; save the file as UTF-8";
  for (const auto& [mark, advice] : kLookAlikes) {
    if (absl::StrContains(text, mark)) return std::string(advice);
  }
  if (absl::StrContains(text, " //") || absl::StrContains(text, " /* "))
    return "a comment that does not begin with #";
  return std::nullopt;
}

std::string Describe(const YamlNode& node) {
  constexpr size_t kLongest = 60;
  switch (node.kind) {
    case Kind::kNull:
      return "an empty value";
    case Kind::kList:
      return "a list";
    case Kind::kMap:
      return "a mapping";
    case Kind::kScalar:
      break;
  }
  // Escapes show what would be invisible, such as a no-break space.
  const std::optional<std::string> odd = OddCharacters(node.text);
  return absl::StrCat("\"", absl::CHexEscape(node.text.substr(0, kLongest)),
                      node.text.size() > kLongest ? "...\"" : "\"", odd ? " (it has " + *odd + ")" : "");
}

}  // namespace sluice
