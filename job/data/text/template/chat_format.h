// What a model folder says of its text, beyond tokenizer.json.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "job/data/text/template/object.h"
#include "job/data/text/template/template.h"

namespace sluice {

// A JSON object; an empty one if there is no such file.
absl::StatusOr<jinja::Object> ReadSettings(const std::string& folder, const std::string& name);

// A dict from "eos_token" and the like to the texts of those that the folder names.
absl::StatusOr<jinja::Object> ReadSpecialTokens(const std::string& folder);

// What is behind ChatTemplate, for messages with any members. Any thread may render.
class ChatFormat {
 public:
  static absl::StatusOr<ChatFormat> Load(const std::string& folder);

  // `tools` is none or a list.
  absl::StatusOr<std::string> Render(std::span<const jinja::Object> messages, const jinja::Object& tools,
                                     bool add_generation_prompt) const;
  // Of the template and the special tokens.
  uint64_t hash() const { return hash_; }

 private:
  std::string name_;
  jinja::Template template_;
  jinja::Object special_tokens_;
  uint64_t hash_ = 0;
};

}  // namespace sluice
