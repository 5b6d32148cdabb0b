// Finds the tokens of a chat, and which of them are trained.
#pragma once

#include <cstdint>
#include <string_view>

#include "job/data/text/corpus/encoder.h"

namespace sluice::corpus {

// The targets are what each assistant message adds to the rendering of those before it with the generation
// prompt. Where later messages change that text, as when a template drops earlier reasoning, the chat
// becomes several documents, so that each message is trained after the text that would prompt it.
absl::StatusOr<Encoded> EncodeChat(const jinja::Object& line, const ChatFormat& format,
                                   const Tokenizer& tokenizer, int64_t length);

// Errors that other lines share. `what` is "chat" or "text".
absl::Status CheckFits(std::string_view what, int64_t tokens, int64_t length);
absl::Status WrongMember(std::string_view key, const jinja::Object& value, std::string_view wanted);

}  // namespace sluice::corpus
