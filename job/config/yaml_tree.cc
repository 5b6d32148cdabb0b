#include "job/config/yaml_tree.h"

#include <algorithm>
#include <map>
#include <sstream>
#include <stdexcept>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "core/base/status.h"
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
    return Invalid(PositionOf(error.mark), ": not valid YAML: ", absl::CHexEscape(error.msg));
  }
  return document;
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
  return absl::StrCat("\"", absl::CHexEscape(node.text.substr(0, kLongest)),
                      node.text.size() > kLongest ? "...\"" : "\"");
}

}  // namespace sluice
