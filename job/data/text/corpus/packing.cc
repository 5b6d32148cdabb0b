#include "job/data/text/corpus/packing.h"

#include <algorithm>
#include <functional>
#include <set>
#include <utility>

namespace sluice::corpus {
namespace {

// Pieces are packed with those near them, which bounds the work. Each window may waste one row more.
constexpr int64_t kRowsPerWindow = 1024;

}  // namespace

void Rows::Add(const Piece& piece) {
  window_.push_back(piece);
  window_tokens_ += piece.tokens;
  if (!pack_ || window_tokens_ >= kRowsPerWindow * length_) Finish();
}

// From the longest piece down, each goes into the fullest row that has room for it.
void Rows::Finish() {
  std::ranges::stable_sort(window_, std::greater(), &Piece::tokens);
  std::vector<std::vector<Piece>> rows;
  std::set<std::pair<int64_t, size_t>> by_room;
  for (const Piece& piece : window_) {
    auto best = by_room.lower_bound({piece.tokens, 0});
    if (best == by_room.end()) {
      best = by_room.emplace(length_, rows.size()).first;
      rows.emplace_back();
    }
    const auto [room, row] = by_room.extract(best).value();
    rows[row].push_back(piece);
    by_room.emplace(room - piece.tokens, row);
  }
  // As near to the files' order as can be, for a run that does not shuffle.
  for (std::vector<Piece>& row : rows) std::ranges::sort(row, {}, &Piece::first_token);
  std::ranges::sort(rows, {}, [](const std::vector<Piece>& row) { return row.front().first_token; });
  for (const std::vector<Piece>& row : rows) {
    pieces_.insert(pieces_.end(), row.begin(), row.end());
    starts_.push_back(std::ssize(pieces_));
  }
  tokens_ += std::exchange(window_tokens_, 0);
  window_.clear();
}

}  // namespace sluice::corpus
