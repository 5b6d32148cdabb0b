// Pixels as the loader keeps them: 8-bit RGB, row after row.
#pragma once

#include <cstdint>

namespace sluice::image {

inline constexpr int kChannels = 3;

struct Size {
  int width = 0;
  int height = 0;

  int64_t pixels() const { return int64_t{width} * height; }
  bool operator==(const Size&) const = default;
};

struct Box {
  int left = 0;
  int top = 0;
  int width = 0;
  int height = 0;

  bool operator==(const Box&) const = default;
};

// Pixels that somebody else owns.
struct View {
  uint8_t* data = nullptr;
  Size size;
  int64_t stride = 0;  // In bytes, from one row to the next.

  uint8_t* row(int y) const { return data + y * stride; }
};

}  // namespace sluice::image
