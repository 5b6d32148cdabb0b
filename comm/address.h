// TCP sockets, over IPv4 or IPv6. None of them blocks.
#pragma once

#include <sys/socket.h>

#include <chrono>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace sluice {

using Deadline = std::chrono::steady_clock::time_point;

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

struct Address {
  sockaddr_storage storage{};
  socklen_t length = sizeof storage;
};

// Of a name or a numeric address; at least one.
absl::StatusOr<std::vector<Address>> Resolve(const std::string& host, Deadline deadline);

// On `host` if that is loopback by its very spelling, and otherwise on every address of this machine, where a
// name may mean another address than it does elsewhere. An error holds only the system's reason.
absl::StatusOr<Descriptor> Listen(const std::string& host, int port);
// Not valid unless `fd` is bound to the port. The original stays open, so that the port is still ours when
// the ranks meet a second time.
Descriptor ShareListener(int fd, int port);
// Not valid if nobody is waiting.
Descriptor Accept(const Descriptor& listener);
// If the connection fails, this is not valid or its first read fails.
Descriptor StartConnecting(Address address, int port);

}  // namespace sluice
