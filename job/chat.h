// Turns a conversation into the text that a chat model was trained on.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace sluice {

struct ChatMessage {
  std::string role;
  std::string content;
};

class ChatFormat;

// A model's Jinja template, run as transformers runs it, except that today's date is always 26 July 2024.
// Copies share it, and any thread may render.
class ChatTemplate {
 public:
  // From a model folder: chat_template.jinja, or tokenizer_config.json's; with its bos_token, eos_token and
  // the like. Jinja that is not supported is refused by name.
  static absl::StatusOr<ChatTemplate> Load(const std::string& folder);

  // The text has its special tokens already, so encode it without adding them.
  absl::StatusOr<std::string> Render(const std::vector<ChatMessage>& messages,
                                     bool add_generation_prompt) const;

 private:
  explicit ChatTemplate(std::shared_ptr<const ChatFormat> format) : format_(std::move(format)) {}

  std::shared_ptr<const ChatFormat> format_;
};

}  // namespace sluice
