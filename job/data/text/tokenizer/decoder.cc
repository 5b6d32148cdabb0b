#include "job/data/text/tokenizer/decoder.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <utility>

#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "job/data/text/tokenizer/unicode.h"

namespace sluice::tokenizing {
namespace {

// In this order, and within each token alone.
constexpr std::pair<std::string_view, std::string_view> kCleanups[] = {
    {" .", "."},   {" ?", "?"},           {" !", "!"},   {" ,", ","},     {" ' ", "'"},   {" n't", "n't"},
    {" 'm", "'m"}, {" do not", " don't"}, {" 's", "'s"}, {" 've", "'ve"}, {" 're", "'re"}};

// Of a token such as <0x0A>.
std::optional<char> FallbackByte(std::string_view token) {
  uint8_t byte = 0;
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return std::nullopt;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
  return static_cast<char>(byte);
}

// Moves all but an unfinished character. The longest start of a character that goes wrong is one U+FFFD.
void MoveCharacters(std::string& bytes, std::string& text) {
  std::string_view rest = bytes;
  while (true) {
    const size_t valid = ValidBytes(rest);
    text += rest.substr(0, valid);
    rest.remove_prefix(valid);
    if (rest.empty() || PlausibleBytes(rest) == rest.size()) break;
    AppendCharacter(kReplacement, text);
    rest.remove_prefix(std::max<size_t>(PlausibleBytes(rest), 1));
  }
  bytes.erase(0, bytes.size() - rest.size());
}

}  // namespace

Decoder::Decoder(const Setting& decoder) {
  if (decoder.IsNull()) return;
  const std::vector<Setting> steps = decoder.Steps("decoders");
  const std::string only = steps.size() == 1 ? steps[0]["type"].Text() : "";
  if (only == "ByteLevel") {
    style_ = Style::kByteLevel;
    CheckByteLevel(steps[0]);
  } else if (only == "WordPiece") {
    style_ = Style::kWordPiece;
    steps[0].Knows({"prefix", "cleanup"});
    prefix_ = steps[0]["prefix"].Text();
    cleanup_ = steps[0]["cleanup"].Flag();
  } else {
    style_ = Style::kSentencePiece;
    ReadSentencePiece(steps);
  }
}

void Decoder::ReadSentencePiece(const std::vector<Setting>& steps) {
  bool fused = false;
  for (const Setting& step : steps) {
    const std::string type = step["type"].Text();
    const bool may_respell = !fused && respelling_.from.empty();
    if (type == "Replace" && may_respell) {
      respelling_ = ReadReplace(step);
      respell_bytes_ = byte_fallback_;
    } else if (type == "Metaspace" && may_respell) {
      const Metaspace rule = ReadMetaspace(step);
      respelling_ = {rule.mark, " "};
      respell_bytes_ = byte_fallback_;
      drop_first_marks_ = rule.prepend != Metaspace::Prepend::kNever;
    } else if (!fused && (type == "ByteFallback" || type == "Fuse")) {
      step.Knows({});
      (type == "Fuse" ? fused : byte_fallback_) = true;
    } else if (type == "Strip" && fused) {
      step.Knows({"content", "start", "stop"});
      step["stop"].Requires("0");
      strip_ = step["content"].Character();
      max_stripped_ = step["start"].Number(INT32_MAX);
    } else {
      step["type"].Unsupported(
          "ByteLevel or WordPiece alone, or else ByteFallback and one of Replace and Metaspace, then Fuse, "
          "then Strip");
    }
  }
}

void Decoder::Add(std::string_view token, Progress& progress, std::string& text) const {
  switch (style_) {
    case Style::kSpaced:
      return absl::StrAppend(&text, std::exchange(progress.started, true) ? " " : "", token);
    case Style::kByteLevel:
      AppendLetterBytes(token, progress.held);
      return MoveCharacters(progress.held, text);
    case Style::kWordPiece:
      return AddWordPiece(token, !std::exchange(progress.started, true), text);
    case Style::kSentencePiece:
      return AddSentencePiece(token, progress, text);
  }
}

void Decoder::AddWordPiece(std::string_view token, bool first, std::string& text) const {
  const bool spaced = !first && !absl::ConsumePrefix(&token, prefix_);
  std::string piece = absl::StrCat(spaced ? " " : "", token);
  for (const auto& [from, to] : kCleanups) {
    if (cleanup_ && piece.find(from) != std::string::npos) absl::StrReplaceAll({{from, to}}, &piece);
  }
  text += piece;
}

// To Hugging Face, one bad byte spoils its whole run of byte tokens. A stream cannot wait for the run's end.
void Decoder::AddSentencePiece(std::string_view token, Progress& progress, std::string& text) const {
  const std::optional<char> byte = byte_fallback_ ? FallbackByte(token) : std::nullopt;
  if (!byte) {
    Flush(progress, text);
    return Emit(token, true, progress, text);
  }
  std::string& held = progress.held;
  if (progress.streaming && PlausibleBytes(held + *byte) <= held.size()) Flush(progress, text);
  held += *byte;
  if (progress.streaming && (ValidBytes(held) > 0 || PlausibleBytes(held) == 0)) Flush(progress, text);
}

void Decoder::Flush(Progress& progress, std::string& text) const {
  if (progress.held.empty()) return;
  const std::string held = std::exchange(progress.held, {});
  if (ValidBytes(held) == held.size()) return Emit(held, respell_bytes_, progress, text);
  for (size_t i = style_ == Style::kByteLevel ? 1 : held.size(); i > 0; --i)
    Emit("\uFFFD", respell_bytes_, progress, text);
}

void Decoder::Emit(std::string_view piece, bool respell, Progress& progress, std::string& text) const {
  const bool drop_marks = !std::exchange(progress.started, true) && drop_first_marks_;
  while (!piece.empty()) {
    std::string_view character = piece.substr(0, FirstCharacter(piece).bytes);
    piece.remove_prefix(character.size());
    if (respell && character == respelling_.from) {
      if (drop_marks) continue;
      character = respelling_.to;
    }
    const bool strip = progress.stripped >= 0 && progress.stripped < max_stripped_ && character == strip_;
    progress.stripped = strip ? progress.stripped + 1 : -1;
    if (!strip) text += character;
  }
}

}  // namespace sluice::tokenizing
