// YAML or JSON text as a tree that knows where each part was written.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace sluice {

struct YamlNode {
  enum class Kind : uint8_t { kNull, kScalar, kList, kMap };
  // Shared, since an alias is the very node that it names. There are no cycles.
  using Pointer = std::shared_ptr<const YamlNode>;
  struct Entry {
    Pointer key;  // A scalar, and the only one with its text.
    Pointer value;
  };

  Kind kind = Kind::kNull;
  std::string position;  // "4:3"
  std::string text;
  std::vector<Pointer> items;
  std::vector<Entry> entries;  // With `<<` merges applied.
};

// The one document in `text`; a null node if there is none. An error's message begins "line:column: ".
absl::StatusOr<YamlNode::Pointer> ParseYaml(const std::string& text);

// For messages: `"abc"`, `a list`.
std::string Describe(const YamlNode& node);

}  // namespace sluice
