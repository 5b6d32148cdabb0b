// Turns tokens into text, one at a time.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "job/data/text/tokenizer/steps.h"
#include "job/tokenizer.h"

namespace sluice::tokenizing {

// Both methods append to `text`.
class Decoder {
 public:
  explicit Decoder(const Setting& decoder);

  void Add(std::string_view token, Progress& progress, std::string& text) const;
  // Gives up on the bytes that are held.
  void Flush(Progress& progress, std::string& text) const;

 private:
  enum class Style : uint8_t { kSpaced, kByteLevel, kWordPiece, kSentencePiece };

  void ReadSentencePiece(const std::vector<Setting>& steps);
  void AddWordPiece(std::string_view token, bool first, std::string& text) const;
  void AddSentencePiece(std::string_view token, Progress& progress, std::string& text) const;
  void Emit(std::string_view piece, bool respell, Progress& progress, std::string& text) const;

  Style style_ = Style::kSpaced;
  // For WordPiece.
  std::string prefix_;
  bool cleanup_ = false;
  // For SentencePiece's kind.
  Respelling respelling_;
  bool drop_first_marks_ = false;
  bool byte_fallback_ = false;
  bool respell_bytes_ = false;
  std::string strip_;
  int64_t max_stripped_ = 0;
};

}  // namespace sluice::tokenizing
