#include "job/data/text/corpus/corpus.h"

#include <algorithm>

#include "absl/crc/crc32c.h"
#include "core/base/status.h"
#include "job/data/text/corpus/cuts.h"

namespace sluice::corpus {
namespace {

constexpr int64_t kBlockBytes = 32 * kCellBytes;
constexpr size_t kBlocksAtOnce = 2048;

uint32_t ChecksumOf(std::string_view bytes, uint32_t before = 0) {
  return static_cast<uint32_t>(absl::ExtendCrc32c(absl::crc32c_t{before}, bytes));
}

}  // namespace

// One thread's work. Its tokens are numbered from 0.
struct Corpus::Block {
  uint32_t file;
  int64_t begin;

  std::vector<Passage> passages;
  std::vector<int64_t> document_ends;
  int64_t tokens = 0;
  Survey survey;
};

absl::StatusOr<std::unique_ptr<InputFile>> Corpus::OpenFile(uint32_t index) const {
  ASSIGN_OR_RETURN(std::unique_ptr<InputFile> file, InputFile::Open(files_[index].path));
  if (file->size() != files_[index].bytes) return ChangedInUse(file->path());
  return file;
}

absl::Status Corpus::ScanBlock(Block& block) const {
  const auto take = [&](Passage passage, std::string_view bytes, const Encoded& encoded) {
    passage.file = block.file;
    passage.first_token = block.tokens;
    passage.checksum = ChecksumOf(bytes);
    block.passages.push_back(passage);
    for (const int64_t end : encoded.ends) block.document_ends.push_back(block.tokens + end);
    Survey& survey = block.survey;
    if (const int32_t id = encoded.ids.empty() ? -1 : std::ranges::max(encoded.ids);
        id > survey.greatest_id) {
      survey.greatest_id = id;
      survey.greatest_at = block.tokens;
    }
    if (encoder_.content() == Content::kLabelledTexts) survey.labels.try_emplace(encoded.label, block.tokens);
    block.tokens += std::ssize(encoded.ids);
  };
  ASSIGN_OR_RETURN(const std::unique_ptr<InputFile> file, OpenFile(block.file));
  return ScanPassages(*file, block.begin, block.begin + kBlockBytes, encoder_, take);
}

void Corpus::Append(const Block& block) {
  for (const Passage& passage : block.passages) {
    passages_.emplace_back(passage).first_token += tokens_;
    digest_ = ChecksumOf(absl::StrCat(passage.checksum, " "), digest_);
  }
  if (block.survey.greatest_id > survey_.greatest_id) {
    survey_.greatest_id = block.survey.greatest_id;
    survey_.greatest_at = tokens_ + block.survey.greatest_at;
  }
  for (const auto& [label, token] : block.survey.labels) survey_.labels.try_emplace(label, tokens_ + token);
  tokens_ += block.tokens;
}

absl::StatusOr<Corpus> Corpus::Scan(const std::vector<std::string>& files, Encoder encoder, ThreadTeam& team,
                                    absl::FunctionRef<void(int64_t begin, int64_t end)> on_document) {
  Corpus corpus(std::move(encoder));
  for (const std::string& path : files) {
    ASSIGN_OR_RETURN(const std::unique_ptr<InputFile> file, InputFile::Open(path));
    corpus.files_.push_back({path, file->size()});
  }
  std::vector<Block> blocks;
  int64_t document_begin = 0;
  const auto scan_blocks = [&] {
    RETURN_IF_ERROR(
        team.Run(std::ssize(blocks), [&](int /*member*/, int64_t i) { return corpus.ScanBlock(blocks[i]); }));
    for (const Block& block : std::exchange(blocks, {})) {
      for (const int64_t end : block.document_ends)
        on_document(std::exchange(document_begin, corpus.tokens_ + end), corpus.tokens_ + end);
      corpus.Append(block);
    }
    return absl::OkStatus();
  };
  for (uint32_t file = 0; file < files.size(); ++file) {
    for (int64_t begin = 0; begin < corpus.files_[file].bytes; begin += kBlockBytes) {
      blocks.push_back({file, begin});
      if (blocks.size() == kBlocksAtOnce) RETURN_IF_ERROR(scan_blocks());
    }
  }
  RETURN_IF_ERROR(scan_blocks());
  return corpus;
}

std::deque<Passage>::const_iterator Corpus::PassageOf(int64_t token) const {
  return std::ranges::upper_bound(passages_, token, {}, &Passage::first_token) - 1;
}

std::string Corpus::PlaceOf(int64_t token) const {
  const Passage& passage = *PassageOf(token);
  const std::string& path = files_[passage.file].path;
  // Such a passage has many lines.
  return passage.form == Passage::Form::kPlain ? path : PlaceInFile(path, passage.offset);
}

absl::StatusOr<Encoded> Corpus::Read(int64_t begin, int64_t end) const {
  Encoded range;
  auto passage = PassageOf(begin);
  ASSIGN_OR_RETURN(const std::unique_ptr<InputFile> file, OpenFile(passage->file));
  for (; passage != passages_.end() && passage->first_token < end; ++passage) {
    ASSIGN_OR_RETURN(const std::string bytes,
                     file->ReadRange(passage->offset, passage->offset + passage->bytes));
    if (ChecksumOf(bytes) != passage->checksum) return ChangedInUse(file->path());
    ASSIGN_OR_RETURN(Encoded whole, EncodePassage(*passage, bytes, encoder_));
    const int64_t to = std::min(end - passage->first_token, std::ssize(whole.ids));
    const int64_t from = std::clamp<int64_t>(begin - passage->first_token, 0, to);
    range.ids.insert(range.ids.end(), whole.ids.begin() + from, whole.ids.begin() + to);
    range.trained.insert(range.trained.end(), whole.trained.begin() + from, whole.trained.begin() + to);
    range.label = std::move(whole.label);
  }
  // Two texts may have one checksum.
  if (std::ssize(range.ids) != end - begin) return ChangedInUse(file->path());
  return range;
}

}  // namespace sluice::corpus
