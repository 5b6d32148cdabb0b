#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "scheduler/lowering/plan_passes.h"

namespace sluice {
namespace {

// Sorted ranges of memory that neither overlap nor touch.
class Ranges {
 public:
  void Add(int64_t begin, int64_t end) {
    const auto first = std::ranges::lower_bound(ranges_, begin, {}, &Span::end);
    const auto stop = std::ranges::upper_bound(first, ranges_.end(), end, {}, &Span::begin);
    if (first == stop) {
      ranges_.insert(first, {begin, end});
      return;
    }
    *first = {std::min(begin, first->begin), std::max(end, (stop - 1)->end)};
    ranges_.erase(first + 1, stop);
  }

  // The lowest offset, from `offset` on, at which `bytes` are free.
  int64_t FirstFit(int64_t offset, int64_t bytes) const {
    auto range = std::ranges::upper_bound(ranges_, offset, {}, &Span::end);
    for (; range != ranges_.end() && range->begin < offset + bytes; ++range) offset = range->end;
    return offset;
  }

 private:
  struct Span {
    int64_t begin = 0;
    int64_t end = 0;
  };
  std::vector<Span> ranges_;
};

// What is taken when: a segment tree over time, so that placing a block does not look at all the others.
class Occupancy {
 public:
  explicit Occupancy(int duration) : leaves_(std::bit_ceil<size_t>(duration)), nodes_(2 * leaves_) {}

  int64_t Place(const Lifetime& block) {
    inside_.clear();
    above_.clear();
    Cover(1, 0, leaves_, block);
    int64_t offset = 0;
    for (int64_t tried = -1; std::exchange(tried, offset) != offset;) {
      for (const TreeNode* node : inside_) offset = node->at_any_time.FirstFit(offset, block.bytes);
      for (const TreeNode* node : above_) offset = node->throughout.FirstFit(offset, block.bytes);
    }
    for (TreeNode* node : inside_) node->throughout.Add(offset, offset + block.bytes);
    for (const auto* nodes : {&inside_, &above_}) {
      for (TreeNode* node : *nodes) node->at_any_time.Add(offset, offset + block.bytes);
    }
    return offset;
  }

 private:
  // Neither has what an ancestor has throughout.
  struct TreeNode {
    Ranges throughout;
    Ranges at_any_time;
  };

  void Cover(size_t index, size_t begin, size_t end, const Lifetime& block) {
    const auto first = static_cast<size_t>(block.first);
    const auto last = static_cast<size_t>(block.last);
    if (last < begin || first >= end) return;
    if (first <= begin && end - 1 <= last) return inside_.push_back(&nodes_[index]);
    above_.push_back(&nodes_[index]);
    Cover(2 * index, begin, std::midpoint(begin, end), block);
    Cover(2 * index + 1, std::midpoint(begin, end), end, block);
  }

  size_t leaves_;
  std::vector<TreeNode> nodes_;
  std::vector<TreeNode*> inside_;
  std::vector<TreeNode*> above_;
};

}  // namespace

std::vector<int64_t> PackLifetimes(const std::vector<Lifetime>& blocks) {
  std::vector<size_t> by_size(blocks.size());
  std::iota(by_size.begin(), by_size.end(), 0);
  std::ranges::stable_sort(by_size, std::greater(), [&](size_t index) { return blocks[index].bytes; });
  Occupancy occupancy(blocks.empty() ? 1 : std::ranges::max(blocks, {}, &Lifetime::last).last + 1);
  std::vector<int64_t> offsets(blocks.size());
  for (const size_t index : by_size) {
    if (blocks[index].bytes > 0) offsets[index] = occupancy.Place(blocks[index]);
  }
  return offsets;
}

}  // namespace sluice
