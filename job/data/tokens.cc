// Files of token ids, one after another: nanoGPT's, which have nothing else; llm.c's, which have a header;
// and text, whose bytes are its tokens.
#include <algorithm>
#include <cstring>
#include <limits>
#include <set>
#include <string_view>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "core/base/status.h"
#include "job/data/changes.h"
#include "job/data/column.h"
#include "job/io/file_system.h"

namespace sluice {
namespace {

// llm.c's header is 256 int32s: a magic number, a version, the count of tokens, and zeros.
constexpr int64_t kHeaderBytes = 1024;
struct HeaderKind {
  int32_t magic;
  int32_t version;
  int64_t width;
};
constexpr HeaderKind kHeaderKinds[] = {{20240520, 1, 2}, {20240801, 7, 4}};

// Files that are easily taken for tokens, by how they begin.
constexpr std::pair<std::string_view, std::string_view> kOtherFiles[] = {
    {"\x93NUMPY", "a NumPy array"},
    {"\x1f\x8b\x08", "gzip data"},
    {"PK\x03\x04", "a zip archive, as torch.save writes"},
    {"\xc6\xd7\x34\x01", "an llm.c model"},
    {"\xc8\xd7\x34\x01", "an llm.c tokenizer"},
    {"\x8a\xd8\x34\x01", "an llm.c file of multiple-choice questions"}};

struct Encoding {
  int64_t start = 0;
  int64_t width = 0;  // Of a token, in bytes.
  bool guessed_text = false;
};

std::string_view WidthName(int64_t width) { return width == 1 ? "bytes" : width == 2 ? "uint16" : "uint32"; }

template <typename T>
T WordAt(std::string_view bytes, int64_t index) {
  T word = 0;
  const size_t offset = index * sizeof(T);
  if (offset + sizeof(T) <= bytes.size()) std::memcpy(&word, bytes.data() + offset, sizeof(T));
  return word;
}

absl::StatusOr<Encoding> ReadHeader(const InputFile& file, std::string_view head, const HeaderKind& kind) {
  if (file.size() < kHeaderBytes)
    return Invalid(file.path(), " is cut short: it ends inside its llm.c header");
  if (const auto version = WordAt<int32_t>(head, 1); version != kind.version) {
    return Invalid(file.path(), " has an llm.c header of version ", version, ", but only version ",
                   kind.version, " is known");
  }
  const int64_t count = WordAt<uint32_t>(head, 2);
  const int64_t held = file.size() - kHeaderBytes;
  if (held == count * kind.width) return Encoding{kHeaderBytes, kind.width};
  return Invalid(file.path(), held < count * kind.width ? " is cut short" : " is too long",
                 ": its llm.c header promises ", count, " tokens in ", count * kind.width,
                 " bytes, but it holds ", held);
}

bool IsText(std::string_view head) {
  return std::ranges::none_of(
      head, [](unsigned char byte) { return byte < ' ' && byte != '\x1b' && !absl::ascii_isspace(byte); });
}

// Read as uint16, wider ids have varied low halves, with next to nothing between them.
bool HasWiderIds(std::string_view head) {
  constexpr uint16_t kMaxHighHalf = 3;
  constexpr size_t kVaried = 16;
  std::set<uint16_t> low_halves;
  for (int64_t i = 0; i + 1 < std::ssize(head) / 2; i += 2) {
    if (WordAt<uint16_t>(head, i + 1) > kMaxHighHalf) return false;
    low_halves.insert(WordAt<uint16_t>(head, i));
  }
  return low_halves.size() >= kVaried;
}

// Without a header the name decides, provided that the content agrees.
absl::StatusOr<int64_t> GuessWidth(const std::string& path, std::string_view head) {
  for (const auto& [start, what] : kOtherFiles) {
    if (head.starts_with(start)) {
      return Invalid(path, " begins like ", what,
                     ", not like tokens or text; if it does hold plain ids, give their `format`");
    }
  }
  const bool ids = absl::EndsWithIgnoreCase(path, ".bin");
  if (!ids && (absl::EndsWithIgnoreCase(path, ".txt") || IsText(head))) return 1;
  if (ids && !IsText(head) && !HasWiderIds(head)) return 2;
  const std::string_view doubt = !ids ? " is not text, has no llm.c header and is not named *.bin"
                                 : IsText(head)
                                     ? " is named like a file of uint16 ids, but reads as text"
                                     : " is named like a file of uint16 ids, but its ids seem wider";
  return Invalid(path, doubt, "; set `format` to uint16, uint32 or bytes");
}

absl::StatusOr<Encoding> FindEncoding(const InputFile& file, std::optional<int64_t> width) {
  constexpr int64_t kHeadBytes = 1 << 16;
  if (file.size() == 0) return Invalid(file.path(), " is empty");
  ASSIGN_OR_RETURN(const std::string head, file.ReadRange(0, std::min(file.size(), kHeadBytes)));
  for (const HeaderKind& kind : kHeaderKinds) {
    if (WordAt<int32_t>(head, 0) != kind.magic) continue;
    if (width.value_or(kind.width) == kind.width) return ReadHeader(file, head, kind);
    return Invalid(file.path(), " has an llm.c header for ", WidthName(kind.width), ", but `format` is ",
                   WidthName(*width));
  }
  const bool guessed = !width;
  if (guessed) {
    ASSIGN_OR_RETURN(width, GuessWidth(file.path(), head));
  }
  if (file.size() % *width == 0) return Encoding{0, *width, guessed && *width == 1};
  return Invalid(file.path(), " is cut short: its ", file.size(), " bytes are no whole number of ",
                 WidthName(*width), " tokens");
}

absl::Status NotBytes(const std::string& path, std::string_view what_it_has) {
  return Invalid(
      path, " is text, whose tokens would be its bytes, but the model has ", what_it_has,
      "; give the ids that its tokenizer makes of the text, or set `format: bytes` if it does take bytes");
}

template <typename Stored>
absl::Status ReadWidened(const InputFile& file, int64_t offset, std::span<int64_t> tokens) {
  std::vector<Stored> stored(tokens.size());
  RETURN_IF_ERROR(file.Read(offset, std::ssize(stored) * sizeof(Stored), stored.data()));
  std::ranges::copy(stored, tokens.begin());
  return absl::OkStatus();
}

struct TokenFile {
  std::string path;
  FileStamp stamp;
  Encoding encoding;
  int64_t count = 0;
  int64_t first_sample = 0;  // Among all shards.

  int64_t OffsetOf(int64_t token) const { return encoding.start + token * encoding.width; }
};

absl::StatusOr<TokenFile> InspectTokens(const InputFile& file, std::optional<int64_t> width, int64_t length,
                                        bool has_tokenizer) {
  ASSIGN_OR_RETURN(const Encoding encoding, FindEncoding(file, width));
  if (encoding.guessed_text && has_tokenizer) return NotBytes(file.path(), "a vocabulary of its own");
  const int64_t count = (file.size() - encoding.start) / encoding.width;
  if (count <= length) {
    return Invalid(file.path(), " has ", count, " tokens, but one sequence of ", length,
                   " and its targets take ", length + 1);
  }
  return TokenFile{file.path(), file.stamp(), encoding, count};
}

int64_t SamplesUpTo(const TokenFile& last, int64_t length) {
  return last.first_sample + (last.count - 1) / length;
}

class TokenColumn final : public Column {
 public:
  // A single file may be kept `open`, for the caller to watch.
  TokenColumn(std::vector<TokenFile> files, std::shared_ptr<InputFile> open, int64_t length, bool targets)
      : Column(DType::kI64, {SamplesUpTo(files.back(), length), length}, /*pixels=*/false),
        files_(std::move(files)),
        open_(std::move(open)),
        shift_(targets ? 1 : 0) {}

  absl::Status Load() override {
    constexpr int64_t kLeastDigested = 1 << 12;
    if (open_ != nullptr) return absl::OkStatus();
    for (const TokenFile& shard : files_) {
      ASSIGN_OR_RETURN(const std::shared_ptr<InputFile> file, Open(shard));
      ASSIGN_OR_RETURN(
          const uint32_t digest,
          DigestOfFile(*file, std::max(kMostDigestedBytes / std::ssize(files_), kLeastDigested)));
      absl::StrAppend(&digests_, shard.count, " ", digest, " ");
    }
    return absl::OkStatus();
  }

  std::string_view held() const override { return digests_; }

  // A corpus can take minutes to read, so only beginnings are checked now, and the rest when it is used.
  absl::Status CheckTokens(int64_t vocabulary) override {
    constexpr int64_t kCheckedAhead = 1 << 24;
    constexpr int64_t kAtOnce = 1 << 14;
    vocabulary_ = vocabulary;
    std::vector<int64_t> tokens;
    for (const TokenFile& shard : files_) {
      if (shard.encoding.guessed_text && vocabulary > kByteValues)
        return NotBytes(shard.path, absl::StrCat(vocabulary, " tokens, not ", kByteValues));
      for (int64_t first = 0; first < std::min(shard.count, kCheckedAhead / std::ssize(files_));
           first += kAtOnce) {
        tokens.resize(std::min(kAtOnce, shard.count - first));
        RETURN_IF_ERROR(ReadTokens(shard, first, tokens));
      }
    }
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<std::shared_ptr<InputFile>> Open(const TokenFile& shard) const {
    if (open_ != nullptr) return open_;
    ASSIGN_OR_RETURN(std::shared_ptr<InputFile> file, InputFile::Open(shard.path));
    if (file->size() != shard.stamp.size || file->stamp().modified != shard.stamp.modified)
      return ChangedInUse(shard.path);
    return file;
  }

  absl::Status ReadBytes(int64_t offset, int64_t bytes, void* destination) const override {
    const int64_t length = shape()[1];
    int64_t sample = offset / SizeOf(dtype()) / length;
    for (std::span rest(static_cast<int64_t*>(destination), bytes / SizeOf(dtype())); !rest.empty();) {
      const TokenFile& shard = *(std::ranges::upper_bound(files_, sample, {}, &TokenFile::first_sample) - 1);
      const int64_t end = SamplesUpTo(shard, length);
      const int64_t taken = std::min(std::ssize(rest), (end - sample) * length);
      RETURN_IF_ERROR(ReadTokens(shard, shift_ + (sample - shard.first_sample) * length, rest.first(taken)));
      rest = rest.subspan(taken);
      sample = end;
    }
    return absl::OkStatus();
  }

  absl::Status ReadTokens(const TokenFile& shard, int64_t first, std::span<int64_t> tokens) const {
    const int64_t width = shard.encoding.width;
    const auto read = width == 1   ? ReadWidened<uint8_t>
                      : width == 2 ? ReadWidened<uint16_t>
                                   : ReadWidened<uint32_t>;
    ASSIGN_OR_RETURN(const std::shared_ptr<InputFile> file, Open(shard));
    RETURN_IF_ERROR(read(*file, shard.OffsetOf(first), tokens));
    const auto wrong = std::ranges::find_if(tokens, [&](int64_t token) { return token >= vocabulary_; });
    if (wrong == tokens.end()) return absl::OkStatus();
    const int64_t index = first + (wrong - tokens.begin());
    return Invalid(shard.path, ", read as ", WidthName(width), ": token ", index, " (at byte ",
                   shard.OffsetOf(index), ", in sample ", shard.first_sample + index / shape()[1], ") is ",
                   *wrong, ", but the model's tokens go from 0 to ", vocabulary_ - 1);
  }

  std::vector<TokenFile> files_;
  std::shared_ptr<InputFile> open_;
  int64_t shift_;
  int64_t vocabulary_ = std::numeric_limits<int64_t>::max();
  std::string digests_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Column>> OpenTokenColumn(const std::string& path, std::optional<int64_t> width,
                                                        int64_t length, bool targets, bool has_tokenizer) {
  ASSIGN_OR_RETURN(std::unique_ptr<InputFile> file, InputFile::Open(path));
  ASSIGN_OR_RETURN(const TokenFile about, InspectTokens(*file, width, length, has_tokenizer));
  return std::make_unique<TokenColumn>(std::vector{about}, std::move(file), length, targets);
}

absl::StatusOr<std::unique_ptr<Column>> OpenTokenShards(const std::vector<std::string>& paths,
                                                        std::optional<int64_t> width, int64_t length,
                                                        bool targets, bool has_tokenizer) {
  std::vector<TokenFile> shards;
  for (const std::string& path : paths) {
    ASSIGN_OR_RETURN(const std::unique_ptr<InputFile> file, InputFile::Open(path));
    ASSIGN_OR_RETURN(TokenFile shard, InspectTokens(*file, width, length, has_tokenizer));
    if (!shards.empty()) shard.first_sample = SamplesUpTo(shards.back(), length);
    shards.push_back(std::move(shard));
  }
  return std::make_unique<TokenColumn>(std::move(shards), nullptr, length, targets);
}

}  // namespace sluice
