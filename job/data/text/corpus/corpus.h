// The tokens of many files, as one sequence. Only an index stays in memory.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "job/data/text/corpus/passage.h"
#include "job/data/thread_team.h"

namespace sluice::corpus {

class Corpus {
 public:
  // Reads and encodes everything once. `on_document` gets each one's range of tokens, in order.
  static absl::StatusOr<Corpus> Scan(const std::vector<std::string>& files, Encoder encoder, ThreadTeam& team,
                                     absl::FunctionRef<void(int64_t begin, int64_t end)> on_document);

  // Reads and encodes these tokens of one document again, or finds that their file has changed. Leaves out
  // `ends`. Any thread may call it.
  absl::StatusOr<Encoded> Read(int64_t begin, int64_t end) const;

  const Encoder& encoder() const { return encoder_; }
  uint32_t digest() const { return digest_; }

  // Places are numbers of tokens, in the passage of the first use.
  struct Survey {
    int32_t greatest_id = -1;
    int64_t greatest_at = 0;
    std::map<Label, int64_t> labels;
  };
  const Survey& survey() const { return survey_; }
  // "PATH:LINE"
  std::string PlaceOf(int64_t token) const;

 private:
  struct File {
    std::string path;
    int64_t bytes;
  };
  struct Block;

  explicit Corpus(Encoder encoder) : encoder_(std::move(encoder)) {}
  absl::StatusOr<std::unique_ptr<InputFile>> OpenFile(uint32_t index) const;
  absl::Status ScanBlock(Block& block) const;
  void Append(const Block& block);
  std::deque<Passage>::const_iterator PassageOf(int64_t token) const;

  Encoder encoder_;
  std::vector<File> files_;  // Each is opened for each read, since there may be more than descriptors.
  std::deque<Passage> passages_;
  int64_t tokens_ = 0;
  uint32_t digest_ = 0;
  Survey survey_;
};

}  // namespace sluice::corpus
