// Lays documents out in rows of one length. The result depends on their sizes alone.
#pragma once

#include <cstdint>
#include <deque>
#include <ranges>
#include <vector>

namespace sluice::corpus {

// A document, or a row's worth of a long one.
struct Piece {
  int64_t first_token;
  int32_t tokens;
  bool continued;  // The token after it is its last target.
};

class Rows {
 public:
  // Without `pack`, each piece has a row.
  Rows(int64_t length, bool pack) : length_(length), pack_(pack) {}

  void Add(const Piece& piece);
  // After the last piece.
  void Finish();

  int64_t size() const { return std::ssize(starts_) - 1; }
  auto operator[](int64_t row) const {
    return std::ranges::subrange(pieces_.begin() + starts_[row], pieces_.begin() + starts_[row + 1]);
  }
  int64_t tokens() const { return tokens_; }

 private:
  int64_t length_;
  bool pack_;
  std::vector<Piece> window_;
  int64_t window_tokens_ = 0;
  int64_t tokens_ = 0;
  std::deque<Piece> pieces_;
  std::deque<int64_t> starts_{0};
};

}  // namespace sluice::corpus
