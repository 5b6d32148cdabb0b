// Memory that is kept from one image to the next.
#pragma once

#include <cstdint>
#include <vector>

namespace sluice::image {

template <typename T>
class Scratch {
 public:
  // At least `count` elements, of any value. Earlier pointers become invalid.
  T* Get(int64_t count) {
    if (std::ssize(elements_) < count) elements_.resize(count);
    return elements_.data();
  }

 private:
  std::vector<T> elements_;
};

}  // namespace sluice::image
