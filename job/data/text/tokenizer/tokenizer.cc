#include "job/tokenizer.h"

#include <utility>

#include "absl/strings/str_format.h"
#include "core/base/status.h"
#include "job/data/text/tokenizer/added_tokens.h"
#include "job/data/text/tokenizer/decoder.h"
#include "job/data/text/tokenizer/steps.h"
#include "job/data/text/tokenizer/unicode.h"
#include "job/io/file_system.h"

namespace sluice {
namespace tokenizing {
namespace {

constexpr size_t kMaxTextBytes = size_t{1} << 28;

// Older files do not name their model's type.
bool IsBpe(const Setting& model) {
  const std::string type = model["type"].Text(!model["merges"].IsNull()                     ? "BPE"
                                              : !model["max_input_chars_per_word"].IsNull() ? "WordPiece"
                                                                                            : "");
  if (type != "BPE" && type != "WordPiece") model["type"].Unsupported("BPE or WordPiece");
  return type == "BPE";
}

}  // namespace

struct Parts {
  Parts(const Setting& file, Tables tables, bool is_bpe)
      : vocabulary(file["model"]["vocab"], std::move(tables.tokens), tables.ids),
        model(is_bpe ? ReadBpe(file["model"], vocabulary, tables.merges)
                     : ReadWordPiece(file["model"], vocabulary)),
        normalizer(ReadNormalizer(file["normalizer"])),
        added(file["added_tokens"], vocabulary, normalizer),
        pre_tokenizer(ReadPreTokenizer(file["pre_tokenizer"])),
        frame(ReadPostProcessor(file["post_processor"], added.size() - 1)),
        decoder(file["decoder"]) {}

  void Encode(std::string_view text, std::vector<int32_t>& ids) const {
    added.Cut(AddedTokens::Stage::kRaw, {text, true}, ids, [&](Piece piece) {
      std::string normalized;
      if (normalizer) piece.text = normalized = normalizer(piece.text);
      added.Cut(AddedTokens::Stage::kNormalized, piece, ids,
                [&](Piece words) { pre_tokenizer(words, [&](Piece word) { model(word.text, ids); }); });
    });
  }

  void Decode(int32_t id, bool skip_special_tokens, Progress& progress, std::string& text) const {
    if (const AddedTokens::Token* token = added.TokenOf(id)) {
      if (!skip_special_tokens || !token->special) decoder.Add(token->text, progress, text);
    } else if (const std::optional<std::string_view> plain = vocabulary.Token(id)) {
      decoder.Add(*plain, progress, text);
    }
  }

  Vocabulary vocabulary;
  WordModel model;
  Normalizer normalizer;
  AddedTokens added;
  PreTokenizer pre_tokenizer;
  Frame frame;
  Decoder decoder;
};

}  // namespace tokenizing

Tokenizer::Tokenizer(std::shared_ptr<const tokenizing::Parts> parts) : parts_(std::move(parts)) {}

absl::StatusOr<Tokenizer> Tokenizer::Load(const std::string& path) {
  ASSIGN_OR_RETURN(const std::string json, ReadFile(path, tokenizing::kMaxFileBytes));
  absl::StatusOr<Tokenizer> tokenizer = Parse(json);
  RETURN_IF_ERROR(Annotate(path, tokenizer.status()));
  return tokenizer;
}

absl::StatusOr<Tokenizer> Tokenizer::Parse(std::string_view json) {
  ASSIGN_OR_RETURN(tokenizing::Document document, tokenizing::ReadDocument(json));
  absl::Status fault;
  const tokenizing::Setting file(*document.settings, "", fault);
  file.Knows({"version", "truncation", "padding", "added_tokens", "normalizer", "pre_tokenizer",
              "post_processor", "decoder", "model"});
  file["version"].Requires(R"("1.0")");
  const bool is_bpe = tokenizing::IsBpe(file["model"]);
  auto parts = std::make_shared<const tokenizing::Parts>(file, std::move(document.tables), is_bpe);
  RETURN_IF_ERROR(fault);
  return Tokenizer(std::move(parts));
}

absl::StatusOr<std::vector<int32_t>> Tokenizer::Encode(std::string_view text, bool add_special_tokens) const {
  if (text.size() > tokenizing::kMaxTextBytes)
    return Invalid("the text has ", text.size(), " bytes, and may have ", tokenizing::kMaxTextBytes);
  if (const size_t valid = tokenizing::ValidBytes(text); valid < text.size()) {
    return Invalid(absl::StrFormat("the text is not valid UTF-8 at byte %d (0x%02X)", valid,
                                   static_cast<uint8_t>(text[valid])));
  }
  const tokenizing::Frame& frame = parts_->frame;
  std::vector<int32_t> ids;
  if (add_special_tokens) ids = frame.before;
  parts_->Encode(text, ids);
  if (add_special_tokens) ids.insert(ids.end(), frame.after.begin(), frame.after.end());
  return ids;
}

std::string Tokenizer::Decode(std::span<const int32_t> ids, bool skip_special_tokens) const {
  tokenizing::Progress progress;
  std::string text;
  for (const int32_t id : ids) parts_->Decode(id, skip_special_tokens, progress, text);
  parts_->decoder.Flush(progress, text);
  return text;
}

std::optional<int32_t> Tokenizer::Find(std::string_view token) const {
  int32_t id = parts_->added.Find(token);
  if (id == tokenizing::kNoId) id = parts_->vocabulary.Find(token);
  return id == tokenizing::kNoId ? std::nullopt : std::optional(id);
}

int64_t Tokenizer::size() const { return parts_->added.size(); }

TextStream::TextStream(Tokenizer tokenizer, std::span<const int32_t> context, bool skip_special_tokens)
    : tokenizer_(std::move(tokenizer)), skip_special_tokens_(skip_special_tokens) {
  for (const int32_t id : context) Add(id);
}

std::string TextStream::Add(int32_t id) {
  std::string text;
  tokenizer_.parts_->Decode(id, skip_special_tokens_, progress_, text);
  return text;
}

std::string TextStream::Finish() {
  std::string text;
  tokenizer_.parts_->decoder.Flush(progress_, text);
  return text;
}

}  // namespace sluice
