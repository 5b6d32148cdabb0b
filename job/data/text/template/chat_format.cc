#include "job/data/text/template/chat_format.h"

#include <filesystem>

#include "core/base/hash.h"
#include "core/base/status.h"
#include "job/chat.h"
#include "job/data/text/template/characters.h"
#include "job/io/file_system.h"

namespace sluice {
namespace {

using jinja::Object;

constexpr char kTokenizerConfig[] = "tokenizer_config.json";

// Its name for errors, and its text.
absl::StatusOr<std::pair<std::string, std::string>> FindTemplate(const std::filesystem::path& folder) {
  if (const std::string path = folder / "chat_template.jinja"; IsListed(path)) {
    ASSIGN_OR_RETURN(std::string text, ReadFile(path, jinja::kMaxTemplateBytes));
    return std::pair(path, std::move(text));
  }
  ASSIGN_OR_RETURN(const Object config, ReadSettings(folder, kTokenizerConfig));
  const Object text = config.Member("chat_template");
  const std::string name = absl::StrCat((folder / kTokenizerConfig).string(), ": chat_template");
  if (text.is(Object::Kind::kString)) return std::pair(name, text.string());
  if (text.given())
    return Invalid(name, " is ", text.Description(),
                   ", not a string; save the one to use as chat_template.jinja");
  return Invalid(folder.string(),
                 " has no chat template: no chat_template.jinja, and no \"chat_template\" in ",
                 kTokenizerConfig);
}

}  // namespace

absl::StatusOr<Object> ReadSettings(const std::string& folder, const std::string& name) {
  const std::string path = std::filesystem::path(folder) / name;
  if (!IsListed(path)) return Object::Dict({});
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path, jinja::kMaxStringBytes));
  absl::StatusOr<Object> settings = jinja::ParseJson(text);
  RETURN_IF_ERROR(Annotate(path, settings.status()));
  if (!settings->is(Object::Kind::kDict)) return Invalid(path, " is not a JSON object");
  return settings;
}

absl::StatusOr<Object> ReadSpecialTokens(const std::string& folder) {
  ASSIGN_OR_RETURN(const Object config, ReadSettings(folder, kTokenizerConfig));
  // As in transformers, the older file counts only in a folder of its time, and then comes first.
  Object older;
  if (!config.Member("added_tokens_decoder").defined()) {
    ASSIGN_OR_RETURN(older, ReadSettings(folder, "special_tokens_map.json"));
  }
  Object::Entries tokens;
  for (const char* name :
       {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}) {
    Object token = (older.Member(name).defined() ? older : config).Member(name);
    if (!token.given()) continue;
    if (token.is(Object::Kind::kDict)) token = token.Member("content");
    if (!token.is(Object::Kind::kString))
      return Invalid(folder, ": the tokenizer's ", name, " is ", token.Description(), ", not a string");
    tokens.emplace_back(name, token);
  }
  return Object::Dict(std::move(tokens));
}

absl::StatusOr<ChatFormat> ChatFormat::Load(const std::string& folder) {
  ChatFormat format;
  std::string source;
  ASSIGN_OR_RETURN(std::tie(format.name_, source), FindTemplate(folder));
  absl::StatusOr<jinja::Template> parsed = jinja::Template::Parse(source);
  RETURN_IF_ERROR(Annotate(format.name_, parsed.status()));
  format.template_ = *std::move(parsed);
  ASSIGN_OR_RETURN(format.special_tokens_, ReadSpecialTokens(folder));
  format.hash_ = StableHash(source);
  for (const auto& [name, token] : format.special_tokens_.entries())
    format.hash_ = StableHash(token.string(), StableHash(name, format.hash_));
  return format;
}

absl::StatusOr<std::string> ChatFormat::Render(std::span<const Object> messages, const Object& tools,
                                               bool add_generation_prompt) const {
  Object::Entries variables = special_tokens_.entries();
  variables.insert(variables.end(), {{"messages", Object::List({messages.begin(), messages.end()})},
                                     {"tools", tools},
                                     {"documents", Object::None()},
                                     {"add_generation_prompt", Object::Bool(add_generation_prompt)}});
  absl::StatusOr<std::string> text = template_.Render(variables);
  RETURN_IF_ERROR(Annotate(name_, text.status()));
  return text;
}

absl::StatusOr<ChatTemplate> ChatTemplate::Load(const std::string& folder) {
  ASSIGN_OR_RETURN(ChatFormat format, ChatFormat::Load(folder));
  return ChatTemplate(std::make_shared<ChatFormat>(std::move(format)));
}

absl::StatusOr<std::string> ChatTemplate::Render(const std::vector<ChatMessage>& messages,
                                                 bool add_generation_prompt) const {
  Object::Items items;
  for (const auto& [role, content] : messages) {
    if (jinja::FindBadUtf8(role) || jinja::FindBadUtf8(content))
      return Invalid("message ", items.size() + 1, " is not UTF-8");
    items.push_back(Object::Dict({{"role", Object::String(role)}, {"content", Object::String(content)}}));
  }
  return format_->Render(items, Object::None(), add_generation_prompt);
}

}  // namespace sluice
