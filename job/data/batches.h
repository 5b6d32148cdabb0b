// Which samples each step gets.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/tensor.h"

namespace sluice {

// Cuts a data set into batches, epoch after epoch. It has no state: the sample at a position depends only on
// the seed, the epoch and the position, so neither the batch size nor the ranks change the order.
struct Batches {
  int64_t samples = 0;
  int64_t batch = 1;
  bool drop_last = false;
  std::optional<uint64_t> shuffle_seed;  // Without it, the samples keep their order.
  int64_t spread_over = 0;               // If they are an evenly spread part of a larger set: its size.

  int64_t per_epoch() const { return (samples + (drop_last ? 0 : batch - 1)) / batch; }

  // Steps count from 0, across epochs.
  int64_t Size(int64_t step) const;
  // The samples in rows [first_row, first_row + rows) of a step's batch.
  std::vector<int64_t> Samples(int64_t step, int64_t first_row, int64_t rows) const;
};

inline Shape WithRows(int64_t rows, Shape sample) {
  sample.insert(sample.begin(), rows);
  return sample;
}

// What all random choices about a sample follow from.
uint64_t AugmentationKey(uint64_t seed, int64_t epoch, int64_t sample);

}  // namespace sluice
