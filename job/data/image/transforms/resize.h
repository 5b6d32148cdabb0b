// Antialiased resizing, as Pillow's Image.resize: across, then down, with bytes in between.
#pragma once

#include <cstdint>
#include <vector>

#include "job/data/image/recipe.h"
#include "job/data/image/transforms/scratch.h"
#include "job/data/image/transforms/vector/loops.h"

namespace sluice::image {

// How one axis is resized. Pixel i of the result covers the source from origin + i * scale, for `scale`.
struct Sampling {
  double origin = 0;
  double scale = 1;
  // The pixels of the result that are wanted.
  int64_t first = 0;
  int count = 0;
  // The filter sees no source pixel outside [begin, end).
  int begin = 0;
  int end = 0;
  bool reversed = false;
};

class Resizer {
 public:
  Resizer(const PixelLoops& loops, Filter filter) : loops_(loops), filter_(filter) {}

  // Returns the part of the source that Run needs.
  Box Plan(const Sampling& across, const Sampling& down);
  // `part` is that part's top left pixel. kOverread bytes must be readable after each of its rows.
  void Run(uint8_t* part, int64_t stride, const View& to);

 private:
  // The source pixels of each result along one axis.
  struct Taps {
    int begin = 0;
    int end = 0;
    std::vector<int> first;  // From `begin`.
    std::vector<int16_t> values;
    int taps = 0;
    int shift = 0;

    int padded() const { return taps + taps % 2; }
    Weights From(int result) const {
      return {values.data() + int64_t{result} * padded(), taps, shift, 1 << (shift - 1)};
    }
  };

  void PlanAxis(const Sampling& sampling, Taps& axis);

  const PixelLoops& loops_;
  Filter filter_;
  Taps across_;
  Taps down_;
  Scratch<double> exact_;
  Scratch<uint8_t> between_;
};

}  // namespace sluice::image
