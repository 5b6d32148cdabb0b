#include "job/data/text/corpus/chats.h"

#include <algorithm>
#include <ranges>
#include <span>

#include "absl/strings/ascii.h"
#include "core/base/status.h"

namespace sluice::corpus {
namespace {

// The template runs twice for each assistant message, over all before it.
constexpr size_t kMaxMessages = 1024;

// A rendering of the messages up to some one.
class ChatDocument {
 public:
  static absl::StatusOr<ChatDocument> Of(std::string text, const Tokenizer& tokenizer, int64_t length) {
    ChatDocument document;
    ASSIGN_OR_RETURN(document.ids_, tokenizer.Encode(text, /*add_special_tokens=*/false));
    RETURN_IF_ERROR(CheckFits("chat", std::ssize(document.ids_), length));
    document.text_ = std::move(text);
    return document;
  }

  const std::string& text() const { return text_; }
  // In bytes, and from the last to the first.
  void Train(size_t begin, size_t end) { answers_.emplace_back(begin, end); }

  // Unless it has no target.
  absl::Status AddTo(Encoded& chat, const Tokenizer& tokenizer) {
    std::vector<bool> trained(ids_.size());
    for (const auto& [begin, end] : answers_ | std::views::reverse) {
      ASSIGN_OR_RETURN(const int64_t first, TokensBefore(begin, tokenizer));
      ASSIGN_OR_RETURN(const int64_t last, TokensBefore(end, tokenizer));
      for (int64_t i = std::max<int64_t>(first, 1); i < last; ++i) trained[i] = true;
    }
    if (std::ranges::count(trained, true) == 0) return absl::OkStatus();
    chat.ids.insert(chat.ids.end(), ids_.begin(), ids_.end());
    chat.trained.insert(chat.trained.end(), trained.begin(), trained.end());
    chat.ends.push_back(std::ssize(chat.ids));
    return absl::OkStatus();
  }

 private:
  // How many tokens the text up to this byte shares with the whole. Mostly those since the last such place
  // tell, which keeps the work linear.
  absl::StatusOr<int64_t> TokensBefore(size_t byte, const Tokenizer& tokenizer) {
    if (byte == text_.size()) return std::ssize(ids_);
    for (Place from = known_.byte <= byte ? known_ : Place();; from = {}) {
      ASSIGN_OR_RETURN(const Ids part,
                       tokenizer.Encode(std::string_view(text_).substr(from.byte, byte - from.byte), false));
      const int64_t same =
          std::ranges::mismatch(part, std::span(ids_).subspan(from.token)).in1 - part.begin();
      if (same == std::ssize(part)) known_ = {byte, from.token + same};
      if (same == std::ssize(part) || from.byte == 0) return from.token + same;
    }
  }

  struct Place {
    size_t byte = 0;
    int64_t token = 0;
  };

  std::string text_;
  Ids ids_;
  std::vector<std::pair<size_t, size_t>> answers_;
  Place known_;
};

absl::Status CheckMessage(const jinja::Object& message) {
  using Kind = jinja::Object::Kind;
  if (!message.is(Kind::kDict)) return Invalid("it is ", message.Description(), ", not a JSON object");
  const jinja::Object role = message.Member("role");
  if (!role.is(Kind::kString)) return WrongMember("role", role, "a string");
  const std::string lower = absl::AsciiStrToLower(role.string());
  if (lower == "assistant" && lower != role.string())
    return Invalid("its role is \"", role.string(), "\", but must be in lower case");
  if (const jinja::Object weight = message.Member("weight");
      weight.given() && !(weight.is_number() && (weight.number() == 0 || weight.number() == 1)))
    return Invalid("its \"weight\" must be 0 or 1");
  // Many templates would write anything else as Python prints it.
  const jinja::Object content = message.Member("content");
  const bool of_tools = message.Member("tool_calls").IsTrue() || role.string().starts_with("tool") ||
                        role.string() == "ipython";
  return content.is(Kind::kString) || of_tools ? absl::OkStatus()
                                               : WrongMember("content", content, "a string");
}

absl::Status CheckMessages(const jinja::Object& messages) {
  if (!messages.has_items()) return WrongMember("messages", messages, R"(a list of {"role", "content"})");
  const jinja::Object::Items& all = messages.items();
  if (all.size() > kMaxMessages)
    return Invalid("the chat has ", all.size(), " messages; it may have at most ", kMaxMessages);
  for (size_t i = 0; i < all.size(); ++i) {
    if (const absl::Status status = CheckMessage(all[i]); !status.ok())
      return Annotate(absl::StrCat("message ", i + 1), status);
  }
  return absl::OkStatus();
}

bool IsAnswer(const jinja::Object& message) {
  const jinja::Object weight = message.Member("weight");
  return message.Member("role").string() == "assistant" && (!weight.given() || weight.IsTrue());
}

// A template without tools would teach the model to answer each call with nothing.
absl::Status CheckCallsAreShown(std::span<const jinja::Object> messages, const jinja::Object& tools,
                                const ChatFormat& format, const absl::StatusOr<std::string>& whole) {
  const auto caller = std::ranges::find_if(
      messages, [](const jinja::Object& message) { return message.Member("tool_calls").IsTrue(); });
  if (caller == messages.end() || (!whole.ok() && caller->Member("content").given())) return absl::OkStatus();
  jinja::Object::Entries entries = caller->entries();
  std::erase_if(entries, [](const auto& entry) { return entry.first == "tool_calls"; });
  jinja::Object::Items without(messages.begin(), messages.end());
  without[caller - messages.begin()] = jinja::Object::Dict(std::move(entries));
  if (format.Render(without, tools, false) != whole) return absl::OkStatus();
  return Invalid(
      "message ", caller - messages.begin() + 1,
      " has \"tool_calls\", which the model's chat template does not show; write them into \"content\"");
}

std::string_view AdviceOnChangedPrompt(std::span<const jinja::Object> messages) {
  if (IsAnswer(messages[0])) return "; put a system or user message first";
  return messages[0].Member("role").string() == "system"
             ? "; if it moves the system message, put that text into the first user message"
             : "";
}

}  // namespace

absl::Status CheckFits(std::string_view what, int64_t tokens, int64_t length) {
  if (tokens <= length) return absl::OkStatus();
  return Invalid("the ", what, " has ", tokens, " tokens, but `length` is ", length,
                 "; raise that, or shorten the ", what);
}

absl::Status WrongMember(std::string_view key, const jinja::Object& value, std::string_view wanted) {
  if (!value.defined()) return Invalid("missing key \"", key, "\", which must be ", wanted);
  return Invalid("\"", key, "\" is ", value.Description(), ", but must be ", wanted);
}

absl::StatusOr<Encoded> EncodeChat(const jinja::Object& line, const ChatFormat& format,
                                   const Tokenizer& tokenizer, int64_t length) {
  const jinja::Object list = line.Member("messages");
  RETURN_IF_ERROR(CheckMessages(list));
  const std::span<const jinja::Object> messages = list.items();
  if (std::ranges::none_of(messages, IsAnswer))
    return Invalid("the chat has no targets: no message has the role \"assistant\" and a weight above 0");
  if (line.Member("system").IsTrue())
    return Invalid("\"system\" is a key of the line, but must be the role of the first message");
  const jinja::Object tools = line.Member("tools").defined() ? line.Member("tools") : jinja::Object::None();
  if (tools.given() && !tools.has_items()) return WrongMember("tools", tools, "a list");

  Encoded chat;
  const absl::StatusOr<std::string> rendered = format.Render(messages, tools, false);
  RETURN_IF_ERROR(CheckCallsAreShown(messages, tools, format, rendered));
  ASSIGN_OR_RETURN(const std::string whole, rendered);
  ASSIGN_OR_RETURN(ChatDocument document, ChatDocument::Of(whole, tokenizer, length));
  for (size_t count = messages.size(); count > 0; --count) {
    if (!IsAnswer(messages[count - 1])) continue;
    ASSIGN_OR_RETURN(const std::string prompt, format.Render(messages.first(count - 1), tools, true));
    ASSIGN_OR_RETURN(const std::string answered,
                     count == messages.size() ? whole : format.Render(messages.first(count), tools, false));
    if (!answered.starts_with(prompt)) {
      return Invalid("cannot tell what message ", count,
                     " adds, since the template then changes the text before it",
                     AdviceOnChangedPrompt(messages));
    }
    if (!document.text().starts_with(answered)) {
      RETURN_IF_ERROR(document.AddTo(chat, tokenizer));
      ASSIGN_OR_RETURN(document, ChatDocument::Of(answered, tokenizer, length));
    }
    document.Train(prompt.size(), answered.size());
  }
  RETURN_IF_ERROR(document.AddTo(chat, tokenizer));
  if (chat.ends.empty()) return Invalid("the chat has no targets: its assistant messages add no tokens");
  return chat;
}

}  // namespace sluice::corpus
