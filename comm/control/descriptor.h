#pragma once

#include <utility>

#include "absl/status/status.h"

namespace sluice {

// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int fd = -1) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }

 private:
  int fd_;
};

// Fails unless this process can open so many more. Raises its soft limit where that is needed, and leaves
// room for files besides.
absl::Status RequireFreeDescriptors(int count);

}  // namespace sluice
