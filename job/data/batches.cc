#include "job/data/batches.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace sluice {
namespace {

// SplitMix64's output function. Our own, since the standard library's shuffles differ between vendors.
uint64_t Mix(uint64_t bits) {
  bits += 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// A keyed permutation of [0, count). A Feistel network permutes a power of four that is at least as large,
// and is applied again until the result is in range.
int64_t Permute(uint64_t key, int64_t count, int64_t position) {
  constexpr int kRounds = 8;
  constexpr int kLeastHalfBits = 3;  // Narrower networks are visibly biased.
  const int half_bits = std::max<int>((std::bit_width<uint64_t>(count - 1) + 1) / 2, kLeastHalfBits);
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  auto value = static_cast<uint64_t>(position);
  do {
    uint64_t left = value >> half_bits;
    uint64_t right = value & mask;
    for (int round = 0; round < kRounds; ++round) {
      left = std::exchange(right, left ^ (Mix(key + right * kRounds + round) & mask));
    }
    value = left << half_bits | right;
  } while (std::cmp_greater_equal(value, count));
  return static_cast<int64_t>(value);
}

}  // namespace

int64_t Batches::Size(int64_t step) const { return std::min(batch, samples - step % per_epoch() * batch); }

std::vector<int64_t> Batches::Samples(int64_t step, int64_t first_row, int64_t rows) const {
  const uint64_t key = Mix(Mix(shuffle_seed.value_or(0)) + step / per_epoch());
  std::vector<int64_t> chosen(rows);
  int64_t position = step % per_epoch() * batch + first_row;
  for (int64_t& sample : chosen) {
    sample = shuffle_seed ? Permute(key, samples, position) : position;
    if (spread_over > 0) sample = static_cast<int64_t>(static_cast<__int128>(sample) * spread_over / samples);
    ++position;
  }
  return chosen;
}

uint64_t AugmentationKey(uint64_t seed, int64_t epoch, int64_t sample) {
  // The complement keeps these keys apart from the shuffle's.
  return Mix(Mix(Mix(~seed) + epoch) + sample);
}

}  // namespace sluice
