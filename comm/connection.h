// Framed messages over a loopback TCP socket. Nothing here blocks on the other end.
#pragma once

#include <poll.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/statusor.h"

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

// Shares `inherited_fd` if that already listens on the port.
absl::StatusOr<Descriptor> Listen(int port, int inherited_fd);
// Not valid if nobody is waiting.
Descriptor Accept(const Descriptor& listener);
// Not valid if nobody listens.
Descriptor Connect(int port);

struct Frame {
  enum class Type : uint8_t {
    kHello,    // To rank 0: the protocol, the job's size and its token.
    kStart,    // From rank 0: all have joined.
    kMessage,  // A rank's part of an AllGather.
    kFailure,  // A status code in one byte, then the message.
    kGoodbye,
  };

  Type type;
  int rank;  // Where it came from, also when rank 0 passes it on.
  std::string payload;
};

inline constexpr size_t kMaxPayloadBytes = size_t{256} << 20;

// Not thread-safe.
class Connection {
 public:
  Connection() = default;
  explicit Connection(Descriptor socket) : socket_(std::move(socket)) {}

  bool open() const { return socket_.valid(); }
  // What to wait for before calling Flush and Receive again.
  pollfd interest() const;

  // Queues what the socket will not take now. Does nothing once closed.
  void Send(const Frame& frame);
  void Flush();
  // The next frame, if all of it has arrived. Closes the connection at its end, and at a frame of unknown
  // type or with a longer payload than `max_bytes`.
  std::optional<Frame> Receive(size_t max_bytes);

 private:
  bool ReadUpTo(size_t bytes);

  Descriptor socket_;
  std::string incoming_;
  std::string outgoing_;
  size_t sent_ = 0;
};

}  // namespace sluice
